"""Schema changes, on a server whose log has no column names."""

import os
import random
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pymysql
import pytest
from pymysql.constants import ER

from lakeflow_cdc.apply import batch
from lakeflow_cdc.snapshot import plan
from lakeflow_cdc.sources.mysql.schema.definition import MySqlTable
from tests.support.crashes import at, crash_at
from tests.support.database import Database
from tests.support.random_ddl import RandomDdl
from tests.support.scenarios import SharedPipeline, apply, by_target, capture
from tests.support.sinks import FORMATS, both_formats

pytestmark = pytest.mark.usefixtures("no_names")
SEEDS = [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 2 * int(os.environ.get("FUZZ_ROUNDS", "1"))))]
shared = SharedPipeline(sinks=FORMATS)
with_one_reader = SharedPipeline(sinks=FORMATS, snapshot={"chunk_rows": 10, "parallelism": 1})


@pytest.mark.every_sink
@both_formats
@pytest.mark.parametrize("seed", SEEDS)
def test_random_ddl_and_writes_end_equal_when_it_keeps_up_and_when_far_behind(rig, seed, monkeypatch):
    monkeypatch.setattr("lakeflow_cdc.model.state.recopy_policy.RECOPIES_A_DAY", 1000)
    migrator, tables = RandomDdl(rig.db, random.Random(f"{rig.sink} {seed}")), ["t", "u"]

    def migrate():
        for table in tables:
            migrator.alter(table)
            migrator.write(table)

    for table in tables:
        migrator.create(table)
        migrator.write(table, 10)
    with rig.running() as until:
        assert rig.catches_up(until)
        for _ in range(3):
            migrate()
            assert rig.catches_up(until), migrator.done
    for _ in range(6):
        migrate()
    rig.pipeline().run(once=True)
    assert rig.differences() == [], migrator.done


@shared.scenario
def test_tables_come_and_go(rig):
    db, other = rig.db, Database(rig.db.server, f"{rig.db.name}_new")
    for table in ("kept", "followed", "reborn", "moved", "out_in", "leaving", "left", "right"):
        db.fill(f"`{table}`", 2, values=f"n, {len(table)}")
    rig.exclude = ["*.out_*"]
    rig.rules = [{"match": f"re:{db.name}[.](followed|moved)", "on_drop": "drop"}]
    yield
    Database.create(db.server, other.name).sql(f"CREATE TABLE selected AS SELECT * FROM {db.name}.kept")
    db.sql(
        "UPDATE kept SET v = -1; DROP TABLE kept, followed, reborn; CREATE TABLE reborn (name CHAR(1) PRIMARY KEY); "
        "INSERT INTO reborn VALUES ('a'); CREATE TABLE alike LIKE reborn; INSERT INTO alike VALUES ('b'); "
        "RENAME TABLE moved TO arrived, out_in TO entered, leaving TO out_left, "
        "`left` TO x, `right` TO `left`, x TO `right`; UPDATE arrived SET v = 9"
    )
    status = yield
    assert {(table.state, table.copies) for table in status.tables} == {("live", 1)}
    assert rig.differences("reborn", "alike", "arrived", "entered", "left", "right") == []
    assert other.differences("selected", rig.landed("selected", database=other.name)) == []
    assert [table.table for table in status.dropped] == [f"{db.name}.kept", f"{db.name}.leaving"]
    assert rig.landed("kept")["v"].to_pylist() == [-1, -1]
    assert [rig.target(table).exists() for table in ("followed", "moved", "out_left")] == [False] * 3


@with_one_reader.scenario
@pytest.mark.parametrize(
    ("statement", "reads"),
    [
        ("TRUNCATE t; INSERT INTO t VALUES (1, 1), (35, 1), (99, 1)", 1),
        ("ALTER TABLE t ADD INDEX (v)", 1),
        ("ALTER TABLE t ADD x INT DEFAULT 7", 2),
        ("ALTER TABLE t DROP v; ALTER TABLE t ADD v INT DEFAULT 7", 2),  # which leaves the columns alike
    ],
)
def test_ddl_between_two_waves(rig, monkeypatch, statement, reads):
    monkeypatch.setattr(plan, "chunks_per_reader", lambda *_: 3)  # so that no wave holds a whole table
    rig.db.fill("t", 40, "id CHAR(3) PRIMARY KEY, v INT")
    pending = [statement]

    def race(chunks, **_):
        if pending and chunks[0] > 0:
            rig.db.sql(pending.pop())

    with at("snapshot.read", race, rig.owns) as waves:
        yield
    assert not pending
    assert rig.differences() == []
    assert sum(0 in wave["chunks"] for wave in waves) == reads


@shared.scenario
def test_ddl_takes_effect_once_whenever_apply_dies(rig):
    rig.db.fill("t", 2, "id INT PRIMARY KEY, a INT, b INT, c INT", "n, 1, 2, 3")
    yield
    rig.db.sql(
        "ALTER TABLE t RENAME COLUMN a TO b, RENAME COLUMN b TO a; "
        "ALTER TABLE t DROP c, RENAME COLUMN a TO d, ADD e INT; "
        "UPDATE t SET e = d WHERE id = 1"
    )
    yield capture
    with crash_at("lake.replaced", when=rig.owns):
        yield apply
    with crash_at("lake.altered", when=lambda table, clause: rig.owns(table) and "DROP COLUMNS" in clause):
        yield apply
    status = yield
    assert rig.differences() == []
    assert by_target(status, "copies") == {"t": 1}


@shared.scenario
@pytest.mark.needs("silent-cascades")
def test_cascades_go_on_through_ddl_on_parent_and_child(rig):
    rig.db.fill("p", 4)
    rig.db.fill("c", 4, "id INT PRIMARY KEY, p INT", "n, n")
    yield
    rig.db.sql(
        "ALTER TABLE c ADD FOREIGN KEY (p) REFERENCES p (id) ON DELETE CASCADE; DELETE FROM p WHERE id = 1; "
        "ALTER TABLE p RENAME COLUMN id TO pk; ALTER TABLE p ADD x INT FIRST; DELETE FROM p WHERE pk = 2; "
        "ALTER TABLE c ADD y INT DEFAULT 5; DELETE FROM p WHERE pk = 3"
    )
    assert by_target((yield), "copies") == {"c": 1, "p": 1}
    assert rig.differences() == []
    assert len(rig.landed("c")) == 1


@shared.scenario
def test_dropped_partition_is_deleted_once_from_its_shard_alone(rig):
    db, bounds = rig.db, "PARTITION old VALUES LESS THAN ('2024-01-03'), PARTITION new VALUES LESS THAN (MAXVALUE)"
    for table in ("t_1", "t_2"):
        db.fill(table, 4, "id INT, day DATE, PRIMARY KEY (id, day)", "n, 20240100 + n")
        db.sql(f"ALTER TABLE {table} PARTITION BY RANGE COLUMNS (day) ({bounds})")
    targets = [{"target": f"{db.name}.{mode}", "mode": mode} for mode in ("mirror", "soft_delete")]
    rig.rules = [{"match": "*.t_*", "target": targets}]
    yield
    db.sql("ALTER TABLE t_1 DROP PARTITION old; INSERT INTO t_1 VALUES (1, '2024-01-01')")
    yield capture
    with crash_at("lake.deleted", when=rig.owns):
        yield apply
    status = yield
    assert {(table.state, table.copies) for table in status.tables} == {("live", 1)}
    every = [(f"main.{db.name}.{table}", key) for table in ("t_1", "t_2") for key in (1, 2, 3, 4)]
    assert rig.rows("mirror", "_cdc_source", "id") == [row for row in every if row != every[1]]
    assert rig.rows("soft_delete", "_cdc_source", "id", "_cdc_deleted") == [(*row, row == every[1]) for row in every]


@shared.scenario
def test_shadow_that_lacks_rows_costs_a_copy(rig):
    rig.db.fill("t", 4)
    yield
    rig.db.sql(
        "CREATE TABLE _t_gho LIKE t; ALTER TABLE _t_gho ADD x INT; INSERT INTO _t_gho (id, v) SELECT * FROM t LIMIT 3; "
        "RENAME TABLE t TO _t_del, _t_gho TO t"
    )
    assert by_target((yield), "copies") == {"t": 2}
    assert rig.differences("t") == []


def test_long_rewrite_stalls_no_other_table(rig, monkeypatch):
    rig.db.fill("slow", 2)
    rig.db.fill("other", 2)
    may_end = Event()
    monkeypatch.setattr(batch, "LEAVE_AFTER_SECONDS", 0)
    holding = at("apply.write", lambda **_: may_end.wait(), when=lambda kind, **_: kind == "alter")
    with holding as rewrites, rig.running() as until:
        try:
            assert rig.catches_up(until)
            rig.db.sql("ALTER TABLE slow ADD x INT DEFAULT 1; UPDATE slow SET v = 1")
            until(lambda: rewrites)
            rig.db.sql("UPDATE other SET v = 1")
            assert rig.catches_up(until, "other")
        finally:
            may_end.set()
        assert rig.catches_up(until)


@pytest.mark.slow
@both_formats
def test_pt_online_schema_change_under_writes_costs_no_copy(rig):
    db, done = rig.db, Event()
    assert shutil.which("pt-online-schema-change"), "On Debian: apt-get install percona-toolkit"
    db.fill("t", 20_000, "id INT PRIMARY KEY, v INT, old VARCHAR(9), gone INT", "n, 0, n, n")
    db.sql("ANALYZE TABLE t")  # or the tool may take it for tiny, and copy it in one statement
    db.server.sql(f"CREATE USER {db.name} IDENTIFIED BY 'pt'; GRANT ALL ON *.* TO {db.name}")

    def write():
        dice, count = random.Random(1), 0
        with db.server.connect(db.name) as connection, connection.cursor() as cursor:
            while not done.wait(0.002):
                low, count = dice.randrange(21_000), count + 1
                writes = [
                    f"UPDATE t SET v = v + 1 WHERE id = {low}",
                    f"DELETE FROM t WHERE id = {low}",
                    f"INSERT INTO t (id, v) VALUES ({30_000 + count}, 1)",
                    f"UPDATE t SET id = -{count} WHERE id = {low}",
                ]
                try:
                    cursor.execute(dice.choice(writes))
                except pymysql.OperationalError as error:  # the tool's triggers can cause one
                    if error.args[0] != ER.LOCK_DEADLOCK:
                        raise
        return count

    alter = "ADD extra INT NOT NULL DEFAULT 7 AFTER id, MODIFY v BIGINT, CHANGE old new VARCHAR(20), DROP gone"
    options = ["--execute", "--no-check-alter", "--no-version-check", "--recursion-method=none", "--sleep=0.1"]
    address = f"h=127.0.0.1,P={db.server.port},u={db.name},p=pt,D={db.name},t=t"
    with rig.running(snapshot={}) as until, ThreadPoolExecutor(1) as pool:
        assert rig.catches_up(until)
        writing = pool.submit(write)
        try:
            command = ["pt-online-schema-change", *options, "--chunk-size=500", f"--alter={alter}", address]
            tool = subprocess.run(command, capture_output=True, text=True)
        finally:
            done.set()
        assert (tool.returncode, writing.result() > 100) == (0, True), tool.stdout + tool.stderr
        assert rig.catches_up(until)
    assert [(table.table, table.copies) for table in rig.pipeline().status().tables] == [(f"{db.name}.t", 1)]
    assert rig.landed("t").column_names[:4] == ["id", "extra", "v", "new"]


@shared.scenario
@pytest.mark.slow
def test_table_with_a_column_named_like_our_own_waits_for_its_rename(rig):
    db = rig.db
    db.fill("t", 3)
    db.fill("child", 3, "id INT PRIMARY KEY, FOREIGN KEY (id) REFERENCES t (id) ON DELETE CASCADE", "n")
    yield
    db.sql("ALTER TABLE t ADD _cdc_file INT; UPDATE t SET _cdc_file = 1; DELETE FROM t WHERE id = 1")
    assert by_target((yield), "state") == {"t": "stopped", "child": "live"}
    assert db.differences("child", rig.landed("child")) == []
    assert "_cdc_file starts with _cdc" in rig.status("t").reason
    db.sql("ALTER TABLE t RENAME COLUMN _cdc_file TO file")
    assert by_target((yield), "copies") == {"t": 2, "child": 1}
    assert rig.differences() == []


@pytest.mark.slow
@pytest.mark.needs("silent-cascades")
def test_foreign_key_that_was_stored_without_its_generated_column_is_corrected(db, rig, monkeypatch):
    db.fill("p", 3)
    db.sql(
        "CREATE TABLE t (id INT PRIMARY KEY, up INT, g TEXT AS (CONCAT('#', up)), "
        "FOREIGN KEY (up) REFERENCES p (id) ON DELETE SET NULL); INSERT INTO t (id, up) VALUES (1, 1), (2, 2)"
    )
    # Spark's tasks would not see the patch, so the table begins with no copy.
    settings = {"sources": {"main": db.settings | {"start": "latest"}}}
    with monkeypatch.context() as earlier:
        earlier.setattr(MySqlTable, "feeds_generated", lambda *_: False)
        rig.pipeline(**settings).run(once=True)
        db.sql("UPDATE t SET id = id + 2")
        rig.pipeline(**settings).run(once=True)
    for key in (1, 2):
        db.sql(f"DELETE FROM p WHERE id = {key}")
        rig.pipeline(**settings).run(once=True)
        assert db.differences("t", rig.landed("t")) == []
