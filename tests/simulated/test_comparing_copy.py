"""A copy that compares the source with its target: it heals a mirror after a gap, and adopts another tool's table."""

import logging
from functools import partial

import pytest

from lakeflow_cdc.lake.adoption.mark import adoption_mark
from lakeflow_cdc.model.schema.layout import Layout
from lakeflow_cdc.model.schema.table import OP, POSITION
from lakeflow_cdc.snapshot import plan
from tests.support import racing
from tests.support.crashes import at, crash_at, failing_at
from tests.support.kills import kill_at_each
from tests.support.racing import KEYS, POINTS, RacingSource

GAP = "SET binlog_format = STATEMENT; "
CHANGES = "UPDATE t SET v = 1 WHERE id = 4; DELETE FROM t WHERE id IN (1, 21, 45); INSERT INTO t VALUES (0, 0), (99, 0)"


@pytest.fixture(autouse=True)
def one_reader(rig):
    """The first wave is then one chunk."""
    rig.usual = {"snapshot": {"chunk_rows": 10, "parallelism": 1}}


def operations(rig, since=-1):
    """Those that wrote rows to the target."""
    return [version.operation for version in rig.target("t").history[since + 1 :] if version.changes_rows]


def staged(rig):
    return rig.landed(rig.copy("t").staging.table)


def to_the_gap(rig, changes=CHANGES):
    """Lands `t`, and has apply find a gap. Gives the target's version."""
    pipeline = rig.pipeline()
    pipeline.run(once=True)
    rig.db.sql(GAP + changes)
    catch_up(rig)
    assert rig.status("t").state == "recopying"
    return rig.target("t").version()


def after_first_wave(rig, sql):
    """Writes to the source before the last chunk is read, so that the staging table must catch up."""
    done = []
    return at("snapshot.record", lambda **_: done.append(rig.db.sql(sql)), when=lambda **_: not done)


def catch_up(rig):
    rig.pipeline().capture(once=True)
    rig.pipeline().apply(once=True)


def load(rig, edit=lambda rows: rows):
    """Gives `t` the target that `adopt` leaves: another tool's rows, with NULL in the pipeline's columns."""
    rows, schema = rig.db.read("t")[0], rig.db.task("t").schema
    target, names = rig.target("t"), [column.name for column in schema.landed_columns]
    target.create(schema, adoption_mark(rig.db.name), Layout())
    values = edit([tuple(row.values()) for row in rows.select(names[:-3]).to_pylist()])
    target.append(rig.spark.frame(names, [(*row, None, None, None) for row in values]), None)
    return target.version()


def test_gap_is_healed_by_one_commit_of_the_rows_that_differ(rig, caplog):
    caplog.set_level(logging.INFO, "lakeflow_cdc")
    rig.db.fill("t", 45)
    version = to_the_gap(rig)
    with after_first_wave(rig, "DELETE FROM t WHERE id IN (4, 5); INSERT INTO t VALUES (1, 7)"):
        rig.pipeline().snapshot()
    assert sorted(staged(rig)["id"].to_pylist()) == [0, 1, 4, 21, 45, 99]
    catch_up(rig)
    assert (rig.differences(), rig.status("t").copies) == ([], 2)
    assert operations(rig, version) == ["merge"]
    positions = [{row["id"]: row[POSITION] for row in rig.landed("t", when).to_pylist()} for when in (version, None)]
    assert {key for key, position in positions[1].items() if position != positions[0].get(key)} == {0, 1, 99}
    assert "7 rows differed" in caplog.text


def test_gap_that_changed_nothing_writes_nothing(rig):
    rig.db.fill("t", 15)
    version = to_the_gap(rig, "UPDATE t SET v = 1; UPDATE t SET v = 0")
    rig.pipeline().run(once=True)
    assert (rig.differences(), operations(rig, version)) == ([], [])


@pytest.mark.parametrize(
    ("columns", "values", "compares"),
    [
        ("a INT, b INT, v INT, PRIMARY KEY (a DESC, b)", "n MOD 4, n, n", "differences"),
        ("a DATE, b INT, v INT, PRIMARY KEY (a, b DESC)", "'2020-01-01' + INTERVAL n DIV 7 DAY, n, n", "differences"),
        ("a VARCHAR(9), b INT, v INT, PRIMARY KEY (a)", "CONCAT(IF(n MOD 2, 'A', 'a'), n), n, n", "keys"),
    ],
    ids=["descending", "date", "collated"],
)
def test_each_kind_of_key(rig, columns, values, compares):
    rig.db.fill("t", 45, columns, values)
    version = to_the_gap(rig, "DELETE FROM t WHERE v MOD 3 = 0; UPDATE t SET a = UPPER(a), b = -b WHERE v MOD 10 = 4")
    with after_first_wave(rig, "DELETE FROM t WHERE v IN (1, 7, 11); UPDATE t SET v = 0 WHERE v = 2"):
        rig.pipeline().snapshot()
    assert rig.copy("t").recopy_history.compares == compares
    assert set(staged(rig)["v"].to_pylist()) - {None, 0} == {4, 14, 34, 44}
    catch_up(rig)
    assert (rig.differences(), operations(rig, version)) == ([], ["merge"])


def test_impossible_dates_in_keys_and_values(rig):
    rig.db.fill("t", 25, "id INT, day DATE, d DATE, PRIMARY KEY (id, day)", "n, '2020-01-01', '2020-01-01'")
    rig.db.sql("SET sql_mode = ''; UPDATE t SET day = 0 WHERE id IN (2, 22, 23)")
    changes = "SET sql_mode = ''; DELETE FROM t WHERE id = 22; UPDATE t SET d = '1985-00-00' WHERE id = 12"
    version = to_the_gap(rig, changes)
    meanwhile = "SET sql_mode = ''; UPDATE t SET day = 0 WHERE id = 5; DELETE FROM t WHERE id = 2"
    with after_first_wave(rig, meanwhile):
        rig.pipeline().snapshot()
    catch_up(rig)
    assert (rig.differences(), operations(rig, version)) == ([], ["merge"])
    rig.db.sql(GAP + "SET sql_mode = ''; UPDATE t SET d = '1986-00-00' WHERE id = 12")
    rig.pipeline().run(once=True)
    assert (rig.differences(), operations(rig, version)) == ([], ["merge", "merge"])


@pytest.mark.parametrize("backfill", [True, False], ids=["backfill", "no backfill"])
@pytest.mark.parametrize("kind", KEYS)
@pytest.mark.parametrize(
    "point", [pytest.param(point, marks=[pytest.mark.slow] * (point != "before_high")) for point in POINTS]
)
def test_writes_around_the_watermarks(rig, kind, point, backfill):
    racing.create(rig.db, "t", kind)
    version = to_the_gap(rig, "UPDATE t SET v = 0 WHERE v IN (2, 17); DELETE FROM t WHERE v = 29")
    source = RacingSource(rig.db)
    race = {point: lambda: (rig.db.sql("; ".join(racing.writes("t", kind).values())), source.actions.clear())}
    with at("snapshot.task", lambda **_: source.actions.update(race), when=lambda chunk, **_: chunk == 1):
        rig.jobs(source, snapshot={"chunk_rows": 10, "parallelism": 1, "backfill": backfill}).snapshot()
    assert rig.db.sql("SELECT COUNT(*) FROM t WHERE v = -1") == [(3,)]
    catch_up(rig)
    assert (rig.differences(), operations(rig, version)) == ([], ["merge"])


@pytest.mark.parametrize("begin", [pytest.param(to_the_gap, marks=pytest.mark.slow), load], ids=["healing", "adoption"])
def test_death_at_every_point(rig, begin):
    def places_of(name, operation=None, table=None, kind=None, **_):
        return [(name, operation or kind, "staging" in str(table))]

    rig.db.fill("t", 45)
    version, pipeline = begin(rig), rig.pipeline()
    rig.db.sql("SET sql_log_bin = 0; UPDATE t SET v = 2 WHERE id MOD 9 = 0; DELETE FROM t WHERE id = 30")
    with after_first_wave(rig, "DELETE FROM t WHERE id IN (8, 9)"):
        places = kill_at_each(pipeline.snapshot, places_of)
    pipeline.capture(once=True)
    places |= kill_at_each(partial(pipeline.apply, once=True), places_of)
    assert {place[0] for place in places} >= {"snapshot.compare", "apply.claimed", "apply.differences_merged"}
    assert places >= {("lake.committed", "append", True), ("lake.committed", "merge", False)}
    assert (rig.differences(), operations(rig, version)) == ([], ["merge"])
    assert rig.status("t").copies == (1 if begin is load else 2)
    assert [name for name in rig.lake.histories if "staging" in name.table] == []


@pytest.mark.parametrize("changes", ["ALTER TABLE t MODIFY v VARCHAR(5)", "ALTER TABLE t DROP PRIMARY KEY"])
def test_changed_table_gets_a_full_copy(rig, changes):
    rig.db.fill("t", 3)
    version = to_the_gap(rig, changes)
    rig.pipeline().run(once=True)
    assert (rig.differences(), operations(rig, version), rig.status("t").copies) == ([], ["overwrite"], 2)


@pytest.mark.parametrize(
    ("on_recopy", "command", "operation"), [("copy", "resnapshot", "overwrite"), ("stop", "resume", "merge")]
)
def test_resnapshot_writes_every_row_and_resume_heals(rig, on_recopy, command, operation):
    rig.db.fill("t", 3)
    rig.rules = [{"match": "*.t", "on_recopy": on_recopy}]
    pipeline = rig.pipeline()
    pipeline.run(once=True)
    rig.db.sql(GAP + "UPDATE t SET v = 1 WHERE id = 1")
    catch_up(rig)
    getattr(pipeline, command)(f"{rig.db.name}.t")
    pipeline.run(once=True)
    assert (rig.differences(), operations(rig)) == ([], ["append", operation])


def test_column_that_the_lake_keeps_is_no_difference(rig):
    rig.db.fill("t", 3, "id INT PRIMARY KEY, v INT, old INT", "n, 0, n")
    rig.rules = [{"match": "*.t", "schema_changes": "keep"}]
    rig.pipeline().run(once=True)
    rig.db.sql("ALTER TABLE t DROP old")
    version = to_the_gap(rig, "UPDATE t SET v = 1 WHERE id = 2")
    rig.pipeline().snapshot()
    assert staged(rig)["id"].to_pylist() == [2]
    catch_up(rig)
    assert (rig.rows("t", "id", "v", "old"), operations(rig, version)) == ([(1, 0, 1), (2, 1, 2), (3, 0, 3)], ["merge"])


def test_waves_grow_so_that_the_target_is_scanned_a_few_times(rig, monkeypatch):
    monkeypatch.setattr(plan, "chunks_per_reader", lambda *_: 1)  # as when each scan is slow
    rig.db.fill("t", 160)
    rig.db.sql("ANALYZE TABLE t")
    load(rig)
    with at("snapshot.compare", lambda **_: None) as scans:
        rig.pipeline().snapshot()
    assert (len(rig.copy("t").chunks), len(scans)) == (16, 3)


def test_target_that_cannot_be_read_gets_a_full_copy(rig):
    rig.db.fill("t", 15)
    version = to_the_gap(rig)
    with failing_at("snapshot.compare", ValueError("not a Parquet file")):
        rig.pipeline().run(once=True)
    assert (rig.differences(), operations(rig, version)) == ([], ["overwrite"])


@pytest.mark.parametrize("begin", [to_the_gap, load], ids=["healing", "adoption"])
@pytest.mark.parametrize("point", ["snapshot.compare", "apply.write", "apply.claimed"])
def test_write_by_someone_else_voids_the_comparison(rig, begin, point):
    rig.db.fill("t", 15)
    version, target = begin(rig), rig.target("t")
    rig.db.sql("SET sql_log_bin = 0; UPDATE t SET v = 9 WHERE id = 9")
    with at(point, lambda **_: target.update({"v": "5"}, "id = 7"), when=lambda **_: not operations(rig, version)):
        rig.pipeline().run(once=True)
    assert rig.differences() == []
    assert ("overwrite" in operations(rig, version)) == (begin is to_the_gap)


@pytest.mark.parametrize("begin", [to_the_gap, load], ids=["healing", "adoption"])
def test_truncate_during_the_comparison(rig, begin):
    rig.db.fill("t", 25)
    version = begin(rig)
    with after_first_wave(rig, "TRUNCATE t; INSERT INTO t VALUES (3, 3), (24, 0)"):
        rig.pipeline().run(once=True)
    assert rig.differences() == []
    assert operations(rig, version) == ["merge" if begin is load else "overwrite"]
    assert begin is to_the_gap or rig.status("t").copies == 1


def test_ddl_after_the_comparison_is_followed_in_the_target(rig):
    rig.db.fill("t", 15)
    version = to_the_gap(rig)
    rig.pipeline().snapshot()
    rig.db.sql("ALTER TABLE t ADD w INT")
    catch_up(rig)
    assert (rig.differences(), operations(rig, version), rig.status("t").copies) == ([], ["merge"], 2)


@pytest.mark.parametrize("key", ["INT", "VARCHAR(5)"])
def test_adoption_mends_doubled_and_missing_keys_and_leaves_equal_rows(rig, key):
    rig.db.fill("t", 25, f"id {key} PRIMARY KEY, v DOUBLE, s TEXT", "n, 0, 'a'")
    as_key = int if key == "INT" else str

    def spoilt(rows):
        changed = {5: (-0.0, "a"), 6: (0.0, "A"), 7: (0.0, None), 8: (0.0, "a ")}
        kept = [(row[0], *changed.get(int(row[0]), row[1:])) for row in rows if int(row[0]) != 20]
        return kept + [(as_key(number), 0.0, "a") for number in (2, 5, 77, 77)] + [(None, 0.0, "a")]

    version = load(rig, spoilt)
    rig.pipeline(sources={"main": rig.db.settings | {"start": "latest"}}).run(once=True)
    assert (rig.differences(), operations(rig, version), rig.status("t").copies) == ([], ["merge"], 1)
    assert {int(number) for number, op in rig.rows("t", "id", OP) if op} == {2, 5, 6, 7, 8, 20}
    rig.db.sql("UPDATE t SET v = 1 WHERE id = 1; DELETE FROM t WHERE id = 3")
    catch_up(rig)
    assert rig.differences() == []


def test_table_that_no_longer_fits_is_left_as_it_is(rig):
    rig.db.fill("t", 3)
    version = load(rig)
    rig.db.sql("ALTER TABLE t ADD w INT")
    [stopped] = rig.pipeline().run(once=True).stopped
    assert "Run `adopt` again" in stopped.reason
    rig.rules = [{"match": "*.t", "mode": "history"}]
    [stopped] = rig.pipeline().run(once=True).stopped
    assert "only a mirror" in stopped.reason
    assert rig.target("t").version() == version


def test_adoption_outlives_a_drop_of_its_source(rig):
    rig.db.fill("t", 25)
    rig.rules, version = [{"match": "*.t", "on_drop": "drop"}], load(rig)
    with crash_at("snapshot.recorded"):
        rig.pipeline().snapshot()
    rig.db.sql("DROP TABLE t")
    rig.db.fill("other", 1)
    for _ in range(2):
        rig.pipeline().run(once=True)
    assert rig.target("t").version() == version


def test_stopped_table_is_adopted_once_another_has_taken_its_place(rig):
    rig.db.fill("t", 3)
    rig.pipeline().run(once=True)
    rig.target("t").drop()
    version = load(rig, lambda rows: rows[1:])
    for _ in range(2):
        rig.pipeline().run(once=True)
    assert (rig.differences(), operations(rig, version)) == ([], ["merge"])
