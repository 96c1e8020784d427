"""The commands that steer and mend a pipeline, on PostgreSQL."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from lakeflow_cdc import Pipeline
from lakeflow_cdc.apply.cuts import writer as cut_writer
from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.publish.query_reader import NoCutError
from tests.support import books
from tests.support.database import Database
from tests.support.foreign import write_delta
from tests.support.pipelines import drop_databases, started, wait_for
from tests.support.rejects import rejected, rule, table
from tests.support.scenarios import SharedPipeline, by_target, maintain
from tests.support.sinks import both_formats, on_iceberg
from tests.support.traces import files_with

pytestmark = pytest.mark.slow
shared = SharedPipeline(server="postgres", sinks=["delta"], snapshot={"chunk_rows": 500})
# Each column's type and value, and what Spark 4.1's JDBC reader makes of it in UTC.
BY_JDBC = {
    "id": ("int PRIMARY KEY", "n", "CAST(n AS int)"),
    "small": ("smallint", "n", "CAST(n AS smallint)"),
    "free": ("numeric", "trim_scale((n - 1) / 4.0)", "CAST((n - 1) / 4 AS decimal(38,18))"),
    "code": ("char(3)", "n", "RPAD(n, 3)"),
    "wall": ("timestamp", "'2024-03-10 02:30:00.5'", "TIMESTAMP '2024-03-10 02:30:00.5Z'"),
    "seen": ("timestamptz", "'2024-03-10 02:30+01'", "TIMESTAMP '2024-03-10 01:30:00Z'"),
    "clock": ("time", "'02:30:00.5'", "TIMESTAMP '1970-01-01 02:30:00.5Z'"),
    "flag": ("bit(1)", "B'1'", "TRUE"),
    "tags": ("text[]", "ARRAY['a', NULL]", "ARRAY('a', NULL)"),
    "sizes": ("smallint[]", "ARRAY[n, NULL]", "ARRAY(CAST(n AS smallint), NULL)"),
    "parts": ("numeric[]", "ARRAY[1.5, 100]", "CAST(ARRAY(1.5, 100) AS array<decimal(38,18)>)"),
    "walls": ("timestamp[]", "ARRAY[timestamp '2024-03-10 02:30']", "ARRAY(TIMESTAMP '2024-03-10 02:30:00Z')"),
}


@pytest.fixture
def db(pg):
    return pg


@pytest.mark.parametrize(
    ("names", "allow"),
    [
        (["id", "small", "code", "wall", "seen", "tags"], ["type-widening"]),
        (list(BY_JDBC), ["rewrite", "timestamp-ntz"]),
    ],
    ids=["in place", "rewritten"],
)
@shared.scenario
def test_table_that_jdbc_loaded_is_adopted_with_only_its_differences_written(rig, names, allow):
    db, padded = rig.db, {"__CHAR_VARCHAR_TYPE_STRING": "char(3)"}
    columns = ", ".join(f"{name} {BY_JDBC[name][0]}" for name in names)
    db.fill("t", 8, columns, ", ".join(BY_JDBC[name][1] for name in names))
    loaded = rig.spark.range(1, 9).toDF("n").selectExpr(*(f"{BY_JDBC[name][2]} AS {name}" for name in names))
    write_delta(loaded.withMetadata("code", padded), rig.target("t"))
    db.sql("UPDATE t SET tags = '{}' WHERE id = 3; DELETE FROM t WHERE id = 5; INSERT INTO t (id) VALUES (9)")
    [adopted] = rig.pipeline().adopt(f"{db.name}.t", allow=[*allow, "deletion-vectors"]).tables
    assert (adopted.outcome, [text for text in adopted.warnings if "padded" in text]) == ("ready", []), adopted
    assert by_target((yield), "state") == {"t": "live"}
    assert [key for key, position in rig.rows("t", "id", "_cdc_position") if position] == [3, 9]
    db.sql("UPDATE t SET wall = '1000-01-01', code = 'x' WHERE id = 1")
    yield
    assert db.differences("t", rig.target("t").read().toArrow()) == []


@shared.scenario
def test_erase_follows_the_foreign_keys_although_their_cascades_are_logged(rig):
    db = rig.db
    db.sql(
        """CREATE TABLE customers ("Id" int PRIMARY KEY, name text);
        CREATE TABLE addresses (id int PRIMARY KEY, customer int REFERENCES customers ON DELETE CASCADE, street text)
            PARTITION BY RANGE (id);
        CREATE TABLE all_addresses PARTITION OF addresses DEFAULT;
        CREATE TABLE parcels (id int PRIMARY KEY, address int REFERENCES addresses ON DELETE SET NULL);
        INSERT INTO customers VALUES (1, 'Ann'), (2, 'Zebedee');
        INSERT INTO addresses VALUES (1, 1, 'Ann St'), (2, 2, 'Zebedee St');
        INSERT INTO parcels VALUES (1, 1), (2, 2)"""
    )
    rig.rules = [{"match": f"*.{name}", "mode": "history"} for name in ("addresses", "parcels")]
    yield
    db.sql("DELETE FROM customers WHERE name = 'Zebedee'")
    yield
    erasure = rig.pipeline().erase(f"{db.name}.customers", where="name = 'Zebedee'")
    counts = {erased.target.partition(".")[2]: (erased.deleted, erased.detached) for erased in erasure.tables}
    assert counts == {"customers": (1, 0), "addresses": (1, 0), "parcels": (0, 1)}
    assert rig.rows("parcels", "id", "address") == [(1, 1), (2, None), (2, None)]
    assert files_with("Zebedee", rig.folder / "lake") == []
    assert [note for note in erasure.left if f"slot lakeflow_{rig.name}_main" in note]


@shared.scenario
def test_tables_are_copied_again_paused_removed_and_maintained(rig):
    db = rig.db
    for name in ("again", "held", "gone"):
        db.fill(name, 3)
    yield
    rig.pipeline().resnapshot(f"{db.name}.again")
    rig.pipeline().pause(f"{db.name}.held")
    db.sql("UPDATE again SET v = 1; UPDATE held SET v = 1; DROP TABLE gone")
    assert by_target((yield), "state") == {"again": "live", "held": "paused"}
    assert rig.rows("held", "v") == [(0,)] * 3
    rig.pipeline().resume(f"{db.name}.held")
    assert rig.pipeline().remove(f"{db.name}.gone", yes=True).deleted
    assert by_target((yield), "copies") == {"again": 2, "held": 1}
    yield maintain
    assert (rig.differences(), rig.target("gone").exists()) == ([], False)


@shared.scenario
def test_mended_rule_lands_the_rejected_rows(rig):
    table(rig, (1, "1"), (2, "two"), (3, "three"))
    rig.rules = [rule()]
    yield
    rig.db.sql("DELETE FROM t WHERE id = 3")
    yield
    assert rejected(rig) == [(2, "two")]
    rig.rules = [rule(derive={"n": "CAST(REPLACE(s, 'two', '2') AS INT)"})]
    assert [retried.ok for retried in rig.pipeline().retry(f"{rig.db.name}.t")] == [True]
    assert (rig.rows("t", "id", "n"), rig.status("t").copies) == ([(1, 1), (2, 2)], 1)


@shared.scenario
def test_tables_of_mysql_and_postgres_land_in_one_target(rig, mysql):
    other = Database.create(mysql, f"my_{rig.db.name}")
    try:
        for db in (rig.db, other):
            db.fill("t", 2)
        rig.sources = {"my": other.settings}
        rig.rules = [{"match": f"{db.name}.t", "target": f"{rig.db.name}.every"} for db in (rig.db, other)]
        yield
        rig.db.sql("UPDATE t SET v = 1 WHERE id = 1")
        other.sql("DELETE FROM t WHERE id = 1; UPDATE t SET v = 2")
        yield
        assert rig.rows("every", "id", "v") == [(1, 1), (2, 0), (2, 2)]
        other.sql("UPDATE t SET v = 3")
        verified = rig.pipeline().verify(f"{rig.db.name}.every").tables
        assert sorted((table.outcome, table.in_flight) for table in verified) == [("equal", 0), ("equal", 1)]
        yield  # No scenario needs a later run, which would miss this source's database.
        assert rig.rows("every", "id", "v") == [(1, 1), (2, 0), (2, 3)]
    finally:
        drop_databases(mysql, other.name)


@both_formats
def test_spark_writes_arrays_large_values_and_history(rig):
    db, book = rig.db, books.Book(rig.db, "book", random.Random(1))
    large = "(SELECT string_agg(md5(i::text), '') FROM generate_series(1, 400) i)"
    db.fill(
        "t", 4, "id uuid PRIMARY KEY, v int, body text, at timestamp[]", f"md5(n::text)::uuid, n, {large}, '{{NULL}}'"
    )
    rig.rules = [{"match": "*.book", "mode": "history"}]
    pipeline = rig.pipeline(sink=rig.settings()["sink"] | {"writer": "spark"}, snapshot={})
    pipeline.run(once=True)
    book.write()
    db.sql("UPDATE t SET at = '{0001-01-01}' WHERE v = 1; UPDATE t SET id = md5('')::uuid WHERE v = 2")
    status = pipeline.run(once=True)
    assert {(table.copies, table.merge_path) for table in status.tables} == {(1, "spark")}
    assert rig.differences("t") == []
    assert books.landed(rig.landed("book").to_pylist(), "history") == book.expected("history")


@on_iceberg
def test_running_pipeline_balances_under_transfers_takes_a_reload_and_serves_another_run(rig, monkeypatch):
    db, file, done, seen = rig.db, rig.folder / "pipeline.yaml", Event(), set()
    monkeypatch.setattr(cut_writer, "MIN_PAUSE_SECONDS", 0)
    for name in ("checking", "savings", "later"):
        db.fill(name, 5)
    file.write_text(json.dumps(rig.settings(sources={"main": db.settings | {"exclude": f"{db.name}.later"}})))
    total = f"SELECT (SELECT SUM(v) FROM {db.name}.checking) AS c, (SELECT SUM(v) FROM {db.name}.savings) AS s"

    def trade():
        dice = random.Random(1)
        with db.connect() as connection:
            while not done.wait(0.02):
                amount, first, second = dice.randint(1, 99), dice.randint(1, 5), dice.randint(1, 5)
                connection.execute(
                    f"UPDATE checking SET v = v - {amount} WHERE id = {first}; "
                    f"UPDATE savings SET v = v + {amount} WHERE id = {second}"
                )

    def has_seen_enough():
        try:
            seen.add(tuple(rig.pipeline().sql(total, consistent=True).to_pylist()[0].values()))
        except NoCutError:
            assert not seen
        return len(seen) >= 3

    def until(condition):
        wait_for(lambda: run.done() or condition())
        assert not run.done(), run.result()

    with ThreadPoolExecutor(1) as pool, started(Pipeline(file, rig.spark), "run") as run:
        trading = pool.submit(trade)
        try:
            until(lambda: rig.has_reached(Position(0, 0), "checking", "savings"))
            until(has_seen_enough)
            file.write_text(json.dumps(rig.settings()))
            assert Pipeline(file, rig.spark).reload().ok
        finally:
            done.set()
        trading.result()
        db.sql("UPDATE later SET v = 1")
        Pipeline(file, rig.spark).run(once=True)
        assert (rig.differences(), run.done()) == ([], False)
    assert {checking + savings for checking, savings in seen} == {0}
