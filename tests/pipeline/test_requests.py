"""`verify --repair`, `erase` and `remove` beside a running apply with which they share no lock."""

import threading

import pytest

from lakeflow_cdc.config.schema import PipelineConfig
from tests.pipeline.test_command_line import spark_connect  # noqa: F401  A fixture.
from tests.support.crashes import at
from tests.support.pipelines import started, wait_for
from tests.support.product import Product
from tests.support.sinks import both_formats
from tests.support.traces import files_with

pytestmark = pytest.mark.slow


@pytest.fixture
def elsewhere(rig, monkeypatch):
    """The jobs hold leases, as with the state on S3, and the commands come from another machine."""

    def local_folder(_):
        return rig.folder / ("laptop" if threading.current_thread() is threading.main_thread() else "server")

    monkeypatch.setattr(PipelineConfig, "state_is_on_a_disk", False)
    monkeypatch.setattr(PipelineConfig, "local_folder", property(local_folder))
    return rig


@both_formats
def test_repair_and_erase_hold_only_their_table_and_respect_what_lands_before_that(elsewhere):
    rig, db = elsewhere, elsewhere.db
    db.fill("t", 4, "id INT PRIMARY KEY, name VARCHAR(20), v INT", "n, ELT(n, 'Zebedee', 'Back', 'Ann', 'Bo'), 0")
    db.fill("m", 3)
    db.fill("other", 1)
    rig.rules = [{"match": f"{db.name}.t", "mode": "history"}]

    def lands(sql, table):
        def act(**_):
            db.sql(sql)
            position = db.position()
            wait_for(lambda: rig.has_reached(position, table), 120)

        return act

    with rig.running() as until:
        lands("UPDATE other SET v = 1", "t")()
        assert rig.catches_up(until, "m", "other")
        db.sql("SET sql_log_bin = 0; INSERT INTO m VALUES (8, 8), (9, 9)")
        with (
            at("verify.confirmed", lands("DELETE FROM m WHERE id = 9", "m")),
            at("request.held", lands("UPDATE other SET v = v + 1; UPDATE m SET v = 80 WHERE id = 1", "other")),
        ):
            [verified] = rig.pipeline().verify(f"{db.name}.m", repair=True).tables
        assert (verified.outcome, verified.differing, verified.in_flight) == ("repaired", 1, 1)
        assert rig.catches_up(until, "m", "other")

        lands("DELETE FROM t WHERE id < 3", "t")()
        with (
            at("erase.searched", lands("INSERT INTO t VALUES (2, 'Back', 1)", "t")),
            at("request.held", lands("UPDATE other SET v = v + 1; UPDATE t SET v = 5 WHERE id = 3", "other")),
        ):
            [erased] = rig.pipeline().erase(f"{db.name}.t", where="name IN ('Zebedee', 'Back')").tables
        assert (erased.deleted, erased.rows, erased.still_in_source) == (1, 1, 1)
        rows = rig.pipeline().sql(f"SELECT id, v FROM {db.name}.t ORDER BY id, v", consistent=True).to_pylist()
        assert [tuple(row.values()) for row in rows] == [(2, 0), (2, 1), (3, 0), (3, 5), (4, 0)]
    assert files_with("Zebedee", rig.folder) == []
    assert {(table.state, table.copies) for table in rig.pipeline().run(once=True).tables} == {("live", 1)}


@both_formats
def test_last_table_and_its_view_are_removed_by_an_apply_that_gets_no_message(rig):
    db = rig.db
    db.fill("t", 3)
    rig.pipeline(views=[{"target": f"{db.name}.total", "sql": f"SELECT COUNT(*) AS n FROM {db.name}.t"}]).run(once=True)
    rig.usual["sources"] = {"main": db.settings | {"exclude": [f"{db.name}.t"]}}
    with at("apply.batch", lambda **_: None) as batches, started(rig.pipeline(), "apply") as applying:
        wait_for(lambda: batches or applying.done(), 60)
        removed = rig.pipeline().remove(f"{db.name}.*", yes=True)
    applying.result()
    assert [(table.target, table.deletes) for table in removed.tables] == [
        (f"{db.name}.t", "table"),
        (f"{db.name}.total", "table"),
    ]
    assert [rig.target(name).exists() for name in ("t", "total")] == [False, False]
    for table in ("_cdc_status", "_cdc_commits"):
        assert rig.pipeline().sql(f"SELECT target FROM {table} WHERE target <> '*'").to_pylist() == []
    assert not rig.pipeline().status().unfollowed


def test_batches_on_a_spark_connect_server_carry_out_the_requests(db, broker, tmp_path, request):
    db.fill("t", 3, "id INT PRIMARY KEY, name VARCHAR(20)", "n, ELT(n, 'Zebedee', 'Ann', 'Bo')")
    product = Product(db, tmp_path)
    remote = request.getfixturevalue("spark_connect")
    product.write(name=db.name, kafka={"bootstrap_servers": broker}, spark={"remote": remote})
    with product.running("run") as running:
        wait_for(lambda: running.poll() is not None or product.is_equal())
        db.sql("DELETE FROM t WHERE id = 1")
        wait_for(lambda: running.poll() is not None or product.is_equal())
        db.sql("SET sql_log_bin = 0; UPDATE t SET name = 'Anne' WHERE id = 2")
        for command in (["verify", "--repair"], ["erase", f"{db.name}.t", "--where", "name = 'Zebedee'"]):
            done = product.call(*command)
            assert (done.returncode, "Waiting for the running apply" in done.stderr) == (0, True), done.stderr
        assert (running.poll(), product.is_equal()) == (None, True)
        running.terminate()
        running.wait(120)
    assert files_with("Zebedee", tmp_path) == []
