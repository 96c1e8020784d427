"""A TRUNCATE that shares its transaction with rows. tests/pipeline has what only Spark and the formats can show."""

import logging

import pytest

from tests.support.crashes import at, crash_at
from tests.support.kills import kill_at_each

REFRESH = "TRUNCATE t; INSERT INTO t VALUES (2, 0), (3, 1), (4, 1)"
TWICE = (
    "UPDATE t SET v = 7 WHERE id = 1; INSERT INTO t VALUES (8, 8); TRUNCATE t; INSERT INTO t VALUES (1, 9), (9, 9); "
    f"DELETE FROM t WHERE id = 9; TRUNCATE t; {REFRESH}"
)
BEFORE, AFTER = [(1, 0), (2, 0), (3, 0)], [(2, 0), (3, 1), (4, 1)]


def start(rig, **rule):
    rig.rules = [{"match": "*.t", **rule}] if rule else []
    rig.db.fill("t", 3)
    if "mode" in rule:  # Only the real Spark can fill in the old images.
        rig.db.sql("ALTER TABLE t REPLICA IDENTITY FULL")
    rig.pipeline().run(once=True)


def after(rig, script):
    rig.db.sql(script)
    rig.pipeline().run(once=True)


def shown(rig, table="t", columns=("id", "v")):
    """The rows of each version."""
    versions = (rig.landed(table, version).select(columns).to_pylist() for version in rig.versions(table))
    return [sorted(tuple(row.values()) for row in rows) for rows in versions]


@pytest.mark.parametrize("script", [REFRESH, TWICE], ids=["once", "twice"])
def test_mirror_goes_from_the_old_rows_to_the_new_in_one_commit(rig, script, caplog):
    start(rig)
    caplog.set_level(logging.INFO, "lakeflow_cdc")
    after(rig, script)
    assert shown(rig) == [BEFORE, AFTER]
    assert len([message for message in caplog.messages if message.endswith("emptied it.")]) == 1


def test_rows_that_the_transaction_deletes_again_leave_it_empty(rig):
    start(rig)
    after(rig, f"{REFRESH}; DELETE FROM t")
    assert shown(rig) == [BEFORE, []]


def test_table_with_no_key(rig):
    rig.db.sql("CREATE TABLE t (id int, v int); ALTER TABLE t REPLICA IDENTITY FULL")
    rig.db.sql("INSERT INTO t VALUES (1, 0), (1, 0), (2, 0)")
    rig.pipeline().run(once=True)
    after(rig, "TRUNCATE t; INSERT INTO t VALUES (1, 0), (2, 0), (2, 0), (3, 0); DELETE FROM t WHERE id = 3")
    assert shown(rig) == [[(1, 0), (1, 0), (2, 0)], [(1, 0), (2, 0), (2, 0)]]


def test_history_has_a_version_only_for_what_the_transaction_changed(rig):
    start(rig, mode="history")
    after(rig, TWICE)
    rows = rig.rows("t", "id", "v", "_cdc_valid_from", "_cdc_valid_to")
    assert [(*row[:2], row[3] is None) for row in rows] == [
        *((1, 0, False), (2, 0, True), (3, 0, False), (3, 1, True), (4, 1, True))
    ]
    assert len({rows[0][3], rows[2][3], rows[3][2], rows[4][2]}) == 1


def test_soft_delete_keeps_the_last_values_of_each_truncated_row(rig):
    start(rig, mode="soft_delete")
    after(rig, TWICE)
    deleted = [(1, 9, True), (8, 8, True), (9, 9, True)]
    assert rig.rows("t", "id", "v", "_cdc_deleted") == sorted([*deleted, *((*row, False) for row in AFTER)])


@pytest.mark.parametrize("last", ["", pytest.param("; TRUNCATE t", marks=pytest.mark.slow)])
def test_append_has_every_change_once_whatever_crashes(rig, last):
    start(rig, mode="append")
    rig.db.sql(TWICE + last)
    rig.pipeline().capture(once=True)
    assert len(kill_at_each(lambda: rig.pipeline().apply(once=True), lambda name, **_: [name])) > 4
    rows = sorted(rig.rows("t", "_cdc_position", "id", "_cdc_op", "v"))
    expected = "r1=0 r2=0 r3=0 u1=7 c8=8 d1=7 d2=0 d3=0 d8=8 c1=9 c9=9 d9=9 d1=9 c2=0 c3=1 c4=1"
    assert " ".join(f"{op}{key}={v}" for _, key, op, v in rows) == expected + " d2=0 d3=1 d4=1" * bool(last)


@pytest.mark.slow
def test_mirror_is_never_empty_whatever_crashes(rig):
    start(rig)
    rig.db.sql(TWICE)
    rig.pipeline().capture(once=True)
    assert len(kill_at_each(lambda: rig.pipeline().apply(once=True), lambda name, **_: [name])) > 4
    first, *later = shown(rig)
    assert (first, {*map(tuple, later)}) == (BEFORE, {tuple(AFTER)})


def test_shard_replaces_only_its_own_rows(rig):
    rig.rules = [{"match": "*.*", "target": f"{rig.db.name}.all"}]
    for table in "tuw":
        rig.db.fill(table, 3)
    rig.pipeline().run(once=True)
    earlier = len(shown(rig, "all"))
    after(rig, f"{REFRESH}; UPDATE u SET v = 5 WHERE id = 1")
    assert shown(rig, "all")[earlier:] == [sorted([*AFTER, (1, 5), *BEFORE[1:], *BEFORE])]


@pytest.mark.slow
def test_shard_that_is_refreshed_in_a_shared_staging_table(rig):
    rig.rules = [{"match": "*.*", "target": f"{rig.db.name}.all"}]
    for table in "tu":
        rig.db.fill(table, 25)
    writes = [REFRESH]
    with at("snapshot.record", lambda **_: writes and rig.db.sql(writes.pop())):
        rig.pipeline(snapshot={"chunk_rows": 10, "parallelism": 1}).run(once=True)
    rig.pipeline().run(once=True)
    assert rig.rows("all", "id", "v") == sorted([*AFTER, *((key, 0) for key in range(1, 26))], key=repr)


def test_refresh_waits_whole_for_its_approval(rig):
    start(rig, schema_changes="approve")
    after(rig, TWICE)
    assert (shown(rig), "emptied it" in rig.status("t").reason) == ([BEFORE], True)
    rig.pipeline().resume("*.t")
    rig.pipeline().run(once=True)
    assert (shown(rig), rig.differences()) == ([BEFORE, AFTER], [])


def test_kept_column_stays_and_is_null_in_the_new_rows(rig):
    start(rig, schema_changes="keep")
    after(rig, "ALTER TABLE t DROP v")
    after(rig, "TRUNCATE t; INSERT INTO t VALUES (1), (5)")
    assert rig.rows("t", "id", "v") == [(1, None), (5, None)]


@pytest.mark.parametrize("is_compared", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_copy_goes_on_through_a_refresh(rig, is_compared):
    rig.db.fill("t", 35)
    if is_compared:
        rig.pipeline().run(once=True)
        rig.db.sql("ALTER TABLE t ALTER v TYPE int USING id % 2")
    writes = ["TRUNCATE t; INSERT INTO t SELECT n, 1 FROM generate_series(5, 45) n; DELETE FROM t WHERE id = 30"]
    with at("snapshot.record", lambda **_: writes and rig.db.sql(writes.pop())):
        rig.pipeline(snapshot={"chunk_rows": 10, "parallelism": 1}).run(once=True)
    assert rig.control.applied.read()[rig.copy("t").route].emptied_at
    assert (rig.differences(), rig.copy("t").number) == ([], 1 + is_compared)
    assert bool(rig.copy("t").recopy_history.compares) == is_compared


def test_no_cut_shows_one_table_refreshed_without_the_other(rig):
    rig.db.fill("u", 3)
    start(rig)
    after(rig, f"TRUNCATE u; {REFRESH}; INSERT INTO u SELECT * FROM t")
    cuts = {}
    for row in rig.cuts():
        table = row["target"].rpartition(".")[2]
        cuts.setdefault(row["position"], []).append(sorted(rig.landed(table, row["version"])["id"].to_pylist()))
    assert [rows for _, rows in sorted(cuts.items())] == [[[1, 2, 3]] * 2, [[2, 3, 4]] * 2]


@pytest.mark.slow
def test_transaction_of_many_parts_with_a_crash_between_them(rig):
    rig.db.fill("t", 3, "id int PRIMARY KEY, v text")
    rig.pipeline().run(once=True)
    load = "INSERT INTO t SELECT n, repeat('{}', 1500) FROM generate_series({}, 14000) n"
    rig.db.sql(f"{load.format('x', 4)}; TRUNCATE t; {load.format('y', 2)}; DELETE FROM t WHERE id > 9")
    with crash_at("kafka.commit", call=3):
        rig.pipeline().capture(once=True)
    rig.pipeline().run(once=True)
    assert ([len(rows) for rows in shown(rig)], rig.differences()) == ([3, 8], [])
