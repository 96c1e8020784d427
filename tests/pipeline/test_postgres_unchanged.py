"""The large values that PostgreSQL leaves out of an update, in whole pipelines, under the rules that need Spark."""

import pytest

from lakeflow_cdc.telemetry.failpoints import armed
from tests.support.crashes import at
from tests.support.postgres.large_values import large, table_of_documents
from tests.support.scenarios import SharedPipeline, apply_and_die, capture

pytestmark = pytest.mark.slow
shared = SharedPipeline(sinks=["iceberg", "delta"], server="postgres")

SWAP = "UPDATE t SET id = 99 WHERE id = 1; UPDATE t SET id = 1 WHERE id = 2; UPDATE t SET id = 2 WHERE id = 99"


def source_rows(rig, where="true"):
    return sorted(rig.db.sql(f"SELECT id, v, a, b FROM t WHERE {where}"), key=repr)


@shared.scenario
def test_partitioned_mirror_is_filled_and_a_repeat_reads_the_earlier_version(rig):
    table_of_documents(rig.db, 3)
    rig.rules = [{"match": "*.t", "partition_by": "v"}]
    yield
    rig.db.play("ALTER TABLE t RENAME b TO c; ALTER TABLE t ADD d text; ALTER TABLE t ALTER d SET STORAGE EXTERNAL")
    rig.db.play(f"UPDATE t SET d = {large()} WHERE id = 1")
    yield
    rig.db.play(f"{SWAP}; UPDATE t SET v = id")
    yield
    assert rig.differences() == []
    rig.db.play(SWAP)
    yield capture
    yield apply_and_die
    yield
    assert rig.differences() == []


@shared.scenario
def test_rows_enter_and_leave_a_where(rig):
    table_of_documents(rig.db, 4)
    rig.db.sql("UPDATE t SET v = 1 WHERE id < 3")
    rig.rules = [{"match": "*.t", "where": "v = 1", "derive": {"size": "length(a)"}}]
    yield
    rig.db.play(f"{SWAP}; UPDATE t SET v = 0 WHERE id = 2; UPDATE t SET v = id - 2 WHERE id > 2")
    with at("apply.reread", lambda **_: rig.db.sql("UPDATE t SET v = v"), when=rig.owns):
        yield
    assert rig.rows("t", "id", "v", "a", "b") == source_rows(rig, "v = 1")
    assert rig.rows("t", "id", "size") == [(1, 2240), (3, 2240)]


@shared.scenario
def test_delete_that_has_only_its_key_passes_a_where(rig):
    rig.db.fill("t", 2)
    rig.rules = [{"match": "*.t", "where": "v = 0"}]
    yield
    rig.db.sql("DELETE FROM t WHERE id = 1")
    yield
    assert rig.rows("t", "id") == [(2,)]


@shared.scenario
def test_row_outside_a_where_is_neither_read_nor_kept(rig):
    table_of_documents(rig.db, 2)
    rig.rules = [{"match": "*.t", "mode": "soft_delete", "where": "v IS NULL"}]
    yield
    rig.db.play("UPDATE t SET v = 1; DELETE FROM t WHERE id = 1")
    reads = []
    with armed("apply.reread", lambda table: reads.append(str(table))):
        yield
    assert not any(rig.db.name in name for name in reads)
    assert rig.rows("t", "id") == []


@shared.scenario
def test_rejected_row_keeps_its_values(rig):
    table_of_documents(rig.db, 2)
    rig.rules = [{"match": "*.t", "derive": {"share": "assert_true(v > 0) IS NULL"}, "on_bad_row": "reject"}]
    yield
    rig.db.play("UPDATE t SET v = 1, id = 5 WHERE id = 1; DELETE FROM t WHERE id = 2")
    yield
    assert rig.rows("t", "id", "v", "a", "b") == source_rows(rig)
    assert rig.status("t").rejected_rows == 0


@shared.scenario
def test_row_that_moves_during_its_copy_is_read_again(rig):
    table_of_documents(rig.db, 3)
    script = f"{SWAP}; UPDATE t SET id = 7 WHERE id = 3; INSERT INTO t VALUES (3, 0, {large()}, NULL)"
    with at("snapshot.read", lambda **_: rig.db.sql(script), when=lambda table, **_: rig.db.name in str(table)):
        yield
    assert rig.differences() == []
