"""Healing a mirror after a gap, on Spark and in both formats: only the rows that differ are written."""

from contextlib import nullcontext

import pytest

from lakeflow_cdc.model.schema.table import POSITION
from lakeflow_cdc.snapshot import plan
from tests.support.crashes import at
from tests.support.scenarios import SharedPipeline, apply, capture, snapshot

GAP = "SET binlog_format = STATEMENT, sql_mode = ''; "
shared = SharedPipeline(slow_sinks=["delta"], snapshot={"chunk_rows": 10, "parallelism": 1})


@pytest.fixture(autouse=True)
def short_first_waves(monkeypatch):
    monkeypatch.setattr(plan, "chunks_per_reader", lambda *_: 1)


def positions(rig, table, name):
    return dict(rig.rows(table, name, POSITION))


def healed(rig, table, name, changes, meanwhile=None):
    """Makes a gap, and writes after the first wave of `t`. Gives `name` of the rows that were written."""
    yield
    before = positions(rig, table, name)
    rig.db.sql(GAP + changes)
    yield capture
    yield apply
    done = []

    def is_second_chunk(table, chunks, **_):
        return rig.owns(table) and table.target.table == "t" and chunks[0] > 0 and not done

    with (
        at("snapshot.read", lambda **_: done.append(rig.db.sql(meanwhile)), is_second_chunk)
        if meanwhile
        else nullcontext()
    ):
        yield snapshot
    assert rig.copy(table).recopy_history.compares
    yield capture
    [status] = [status for status in (yield apply).tables if status.table.endswith(f".{table}")]
    assert (status.state, status.copies) == ("live", 2), status.reason
    return {key for key, position in positions(rig, table, name).items() if position != before.get(key)}


@shared.scenario
def test_values_are_compared_exactly(rig):
    columns = "id BIGINT UNSIGNED PRIMARY KEY, f DOUBLE, `s.s` VARCHAR(5), b VARBINARY(5), d DATE, t DATETIME(6)"
    rig.db.fill("t", 25, columns, "n, 0, 'a', X'00', NULL, '1500-01-01'")
    changes = {1: "f = -0e0", 2: "`s.s` = 'A'", 3: "`s.s` = 'a '", 11: "`s.s` = NULL", 12: "b = X'0000'"}
    changes |= {13: "d = '1985-00-00'", 21: "t = '1500-01-01 00:00:00.000001'", 22: "id = 99"}
    updates = "; ".join(f"UPDATE t SET {change} WHERE id = {key}" for key, change in changes.items())
    written = yield from healed(rig, "t", "id", updates, "DELETE FROM t WHERE id IN (3, 4)")
    assert written == {1, 2, 11, 12, 13, 21, 99}
    assert rig.differences() == []


@shared.scenario
def test_key_of_bytes_and_old_days_in_both_directions(rig):
    columns = "d DATE, b VARBINARY(2), v INT, PRIMARY KEY (d, b DESC)"
    rig.db.fill("t", 48, columns, "'1582-10-06' + INTERVAL n DIV 4 DAY, CHAR(125 + n MOD 4), n")
    changes = "DELETE FROM t WHERE v MOD 2; UPDATE t SET v = -v WHERE v = 2; INSERT INTO t VALUES (0, '', 50)"
    written = yield from healed(rig, "t", "v", changes, "SET sql_mode = ''; INSERT INTO t VALUES (0, 'x', 51)")
    assert written == {-2, 50, 51}
    assert rig.differences() == []


@shared.scenario
def test_cascade_during_the_comparison_reaches_rows_that_were_not_staged(rig):
    rig.db.fill("parent", 3)
    refers = "p INT, v INT, FOREIGN KEY (p) REFERENCES parent (id) ON DELETE CASCADE ON UPDATE CASCADE"
    rig.db.fill("t", 24, f"id INT PRIMARY KEY, {refers}", "n, n MOD 3 + 1, n")
    rig.db.fill("u", 9, f"id VARCHAR(5) PRIMARY KEY, {refers}", "n, n MOD 3 + 1, n")
    changes = "; ".join(
        f"DELETE FROM {table} WHERE v IN (1, 2); UPDATE {table} SET v = 0 WHERE v = 3" for table in "tu"
    )
    cascades = "DELETE FROM parent WHERE id = 1; UPDATE parent SET id = 7 WHERE id = 2"
    written = yield from healed(rig, "t", "id", changes, cascades)
    assert written == set(range(4, 25, 3))
    assert rig.copy("u").recopy_history.compares == "keys"
    assert rig.differences() == []


@shared.scenario
def test_rules_apply_to_the_rows_that_differ(rig):
    rig.db.fill("t", 6, "id INT PRIMARY KEY, v INT, secret TEXT", "n, n, 'x'")
    rig.rules = [{"match": "*.t", "where": "v < 6", "derive": {"twice": "v * 2"}, "columns": {"exclude": ["secret"]}}]
    changes = "UPDATE t SET v = 7 - v WHERE id IN (1, 3, 6); UPDATE t SET secret = 'y'"
    assert (yield from healed(rig, "t", "id", changes)) == {3, 6}
    assert rig.rows("t", "id", "twice") == [(2, 4), (3, 8), (4, 8), (5, 10), (6, 2)]


@shared.scenario
def test_row_that_someone_doubled_ends_up_once(rig):
    rig.db.fill("t", 5)
    yield
    target = rig.target("t")
    rig.spark.sql(f"INSERT INTO {target.sql_name} SELECT * FROM {target.sql_name} WHERE id = 2")
    rig.spark.sql(f"INSERT INTO {target.sql_name} VALUES (NULL, 1, NULL, NULL, NULL)")
    versions = rig.versions("t")
    rig.db.sql(GAP + "UPDATE t SET v = 1 WHERE id = 3")
    yield capture
    yield apply
    yield snapshot
    yield capture
    yield apply
    assert rig.differences() == []
    assert len(rig.versions("t")) == len(versions) + 1
