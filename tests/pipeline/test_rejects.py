"""`on_bad_row: reject`: rows on which an expression fails wait in `_cdc_rejects`."""

import json

import pytest

from tests.support.crashes import crash_at
from tests.support.rejects import in_files_of_rejects, rejected, rejects, rule, table, tables_of_rejects
from tests.support.scenarios import SharedPipeline, apply, capture

shared = SharedPipeline(sinks=["iceberg"], slow_sinks=["delta"])


@shared.scenario
def test_mirror_holds_no_stale_row_and_a_later_change_settles_a_reject(rig):
    table(rig, (1, "1"), (2, "two"), (3, "three"), (4, "4"), (5, "five"))
    rig.rules = [rule()]
    assert not (yield).stopped
    assert rig.rows("t", "id", "n") == [(1, 1), (4, 4)]
    assert rejected(rig) == [(2, "two"), (3, "three"), (5, "five")]
    for change in ("s = '2' WHERE id = 2", "s = 'four' WHERE id = 4", "s = 'V', id = 50 WHERE id = 5"):
        rig.db.sql(f"UPDATE t SET {change}")
    rig.db.sql("DELETE FROM t WHERE id = 3")
    rig.db.sql("INSERT INTO t VALUES (6, 'six'), (7, '7')")
    assert not (yield).stopped
    assert rig.rows("t", "id", "n") == [(1, 1), (2, 2), (7, 7)]
    assert rejected(rig) == [(4, "four"), (6, "six"), (50, "V")]
    [row] = [row for row in rejects(rig) if row["row_key"] == '{"id":6}']
    assert (row["source"], row["target"], row["expression"]) == ("main", f"{rig.db.name}.t", "derive.n")


@shared.scenario
def test_nothing_hidden_is_shown(rig):
    columns = "id INT PRIMARY KEY, s VARCHAR(20), region VARCHAR(20), password VARCHAR(20)"
    table(rig, (1, "one", "1", "hunter2"), (2, "secret", "mars", "hunter2"), (3, "left out", "2", ""), columns=columns)
    rig.rules = [rule(where="CAST(region AS INT) = 1", columns={"exclude": ["password"]})]
    assert not (yield).stopped
    rows = {row["expression"]: row for row in rejects(rig)}
    assert json.loads(rows["derive.n"]["row"]) == {"id": 1, "s": "one", "region": "1"}
    assert (rows["where"]["row"], rows["where"]["row_key"], len(rows)) == (None, None, 2)
    assert not any(word in str(rows) for word in ("hunter2", "secret", "mars"))
    assert tables_of_rejects(rig) == []  # They are in the database that analysts cannot read.


@pytest.mark.slow
@shared.scenario
def test_table_that_stopped_goes_on_once_it_may_reject(rig):
    table(rig, (1, "1"))
    rig.rules = [rule(on_bad_row="stop")]
    yield
    rig.db.sql("INSERT INTO t VALUES (2, 'two'), (3, '3')")
    [stopped] = (yield).stopped
    assert "`on_bad_row: reject`" in stopped.reason
    rig.rules = [rule()]
    rig.pipeline().resume(f"{rig.db.name}.t")
    assert not (yield).stopped
    assert (rig.rows("t", "id", "n"), rejected(rig), rig.copy("t").number) == ([(1, 1), (3, 3)], [(2, "two")], 1)


@pytest.mark.slow
@shared.scenario
def test_history_ends_the_version_of_a_rejected_row(rig):
    table(rig, (1, "1"), (2, "two"))
    rig.rules = [rule(mode="history")]
    yield
    rig.db.sql("UPDATE t SET s = IF(id = 1, 'one', '2')")
    assert not (yield).stopped
    assert [(key, n, end is None) for key, n, end in rig.rows("t", "id", "n", "_cdc_valid_to")] == [
        (1, 1, False),
        (2, 2, True),
    ]
    assert rejected(rig) == [(1, "one")]


@pytest.mark.slow
@shared.scenario
def test_repeated_step_neither_doubles_nor_loses_a_row_with_no_key(rig):
    table(rig, (1, "one"), (1, "one"), (2, "2"), columns="id INT, s VARCHAR(20)")
    rig.rules = [rule()]
    yield
    rig.db.sql("INSERT INTO t VALUES (3, 'three')")
    rig.db.sql("UPDATE t SET s = '1' WHERE id = 1 LIMIT 1")
    yield capture
    for point in ("rejects.written", "rejects.recorded"):
        with crash_at(point, when=rig.owns):
            yield apply
    assert not (yield).stopped
    assert (rig.rows("t", "id", "n"), rejected(rig)) == ([(1, 1), (2, 2)], [(1, "one"), (3, "three")])


@pytest.mark.slow
@shared.scenario
def test_rejected_rows_follow_cascades_and_ddl(rig):
    table(rig, (1, "a"), (2, "b"), name="parent")
    columns = "id INT PRIMARY KEY, s VARCHAR(20), p INT, FOREIGN KEY (p) REFERENCES parent (id) ON DELETE CASCADE"
    table(rig, (1, "one", 1), (2, "two", 2), (3, "3", 1), columns=columns)
    rig.rules = [rule("*.t")]
    yield
    rig.db.sql("DELETE FROM parent WHERE id = 1")
    rig.db.sql("ALTER TABLE t ADD COLUMN extra INT NOT NULL DEFAULT 9")
    assert not (yield).stopped
    assert (rig.rows("t", "id"), rejected(rig)) == ([], [(2, "two", 2, 9)])
    rig.db.sql("TRUNCATE t")
    assert not (yield).stopped
    assert (rejected(rig), tables_of_rejects(rig), rig.copy("t").number) == ([], [], 1)


@pytest.mark.slow
@shared.scenario
def test_each_shard_has_its_own_rejected_rows(rig):
    table(rig, (1, "1"), (2, "two"), name="t_1")
    table(rig, (1, "1"), (2, "2"), name="t_2")
    rig.rules = [rule("*.t_*", target=f"{rig.db.name}.t", mode="soft_delete")]
    yield
    rig.db.sql("UPDATE t_2 SET s = 'one' WHERE id = 1")
    rig.db.sql("INSERT INTO t_1 VALUES (3, '3')")
    assert not (yield).stopped
    assert sorted((row["table"][-3:], row["row_key"]) for row in rejects(rig)) == [
        ("t_1", '{"id":2}'),
        ("t_2", '{"id":1}'),
    ]
    assert rig.rows("t", "id", "n", "_cdc_deleted") == [(1, 1, False), (1, 1, True), (2, 2, False), (3, 3, False)]


@pytest.mark.slow
@shared.scenario
def test_verify_counts_rejected_rows_and_repairs_them(rig):
    table(rig, (1, "1"), (2, "two"), (3, "three"), (4, "4"))
    rig.rules = [rule()]
    yield
    [equal] = rig.pipeline().verify(f"{rig.db.name}.t").tables
    assert (equal.outcome, equal.rows, equal.rejected) == ("equal", 4, 2)
    rig.db.sql("SET sql_log_bin = 0; UPDATE t SET s = IF(id = 1, 'one', '2') WHERE id < 3; DELETE FROM t WHERE id = 3")
    [repaired] = rig.pipeline().verify(f"{rig.db.name}.t", repair=True).tables
    assert (repaired.outcome, repaired.differing, repaired.rejected) == ("repaired", 3, 1)
    assert (rig.rows("t", "id", "n"), rejected(rig)) == ([(2, 2), (4, 4)], [(1, "one")])


@pytest.mark.slow
@shared.scenario
def test_erase_leaves_no_trace_of_a_deleted_reject(rig):
    table(rig, (1, "1"), (2, "Zebedee"), (3, "three"))
    rig.rules = [rule()]
    yield
    rig.db.sql("DELETE FROM t WHERE id = 2")
    yield
    assert "Zebedee" in in_files_of_rejects(rig, "s")
    [erased] = rig.pipeline().erase(f"{rig.db.name}.t", where="id = 2").tables
    assert (in_files_of_rejects(rig, "s"), rejected(rig)) == ({"three"}, [(3, "three")])
    assert any("_cdc_rejects: 1." in note for note in erased.left)


@pytest.mark.slow
@shared.scenario
def test_append_records_a_rejected_row_as_deleted_until_it_lands_again(rig):
    table(rig, (1, "1"))
    rig.rules = [rule(mode="append")]
    yield
    for value in ("one", "uno", "11"):
        rig.db.sql(f"UPDATE t SET s = '{value}'")
    assert not (yield).stopped
    assert [row[1:] for row in rig.rows("t", "_cdc_position", "_cdc_op", "n")] == [("r", 1), ("d", 1), ("c", 11)]
    assert rejected(rig) == []
