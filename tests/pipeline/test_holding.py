"""`pause` and `schema_changes: keep`, where the outcome depends on Spark or on a table format."""

import pytest

from tests.support.scenarios import SharedPipeline, by_target
from tests.support.sinks import FORMATS

shared = SharedPipeline(sinks=(), slow_sinks=FORMATS)


@shared.scenario
def test_child_of_a_paused_table_goes_on_until_a_cascade_passes_through_that_table(rig):
    rig.db.fill("top", 3)
    for table, parent in (("middle", "top"), ("leaf", "middle")):
        key = f"FOREIGN KEY (v) REFERENCES {parent} (id) ON DELETE CASCADE"
        rig.db.fill(table, 3, f"id INT PRIMARY KEY, v INT, {key}", "n, n")
    yield
    rig.pipeline().pause(f"{rig.db.name}.middle")
    rig.db.sql("DELETE FROM middle WHERE id = 1")
    assert by_target((yield), "state") == {"top": "live", "middle": "paused", "leaf": "live"}
    assert rig.differences("leaf") == []
    rig.db.sql("DELETE FROM top WHERE id = 2")
    assert by_target((yield), "state") == {"top": "live", "middle": "paused", "leaf": "paused"}
    assert f"through {rig.db.name}.middle" in rig.status("leaf").reason
    rig.pipeline().resume(f"{rig.db.name}.middle")
    assert set(by_target((yield), "copies").values()) == {1}
    assert rig.differences() == []


@shared.scenario
def test_consistent_query_reads_the_last_cut_before_a_pause(rig):
    for table in ("t", "other"):
        rig.db.fill(table, 1)
    yield
    rig.pipeline().pause(f"{rig.db.name}.t")
    rig.db.sql("BEGIN; UPDATE t SET v = 1; UPDATE other SET v = 1; COMMIT")
    yield
    both = f"SELECT t.v, o.v AS w FROM {rig.db.name}.t t, {rig.db.name}.other o"
    assert rig.pipeline().sql(both, consistent=True).to_pylist() == [{"v": 0, "w": 0}]
    assert rig.pipeline().sql(f"SELECT v FROM {rig.db.name}.other", consistent=True).to_pylist() == [{"v": 1}]
    rig.pipeline().resume(f"{rig.db.name}.t")
    yield
    assert rig.pipeline().sql(both, consistent=True).to_pylist() == [{"v": 1, "w": 1}]


@pytest.mark.parametrize("rule", [{}, {"derive": {"twice": "id * 2"}}], ids=["plain", "derived"])
@shared.scenario
def test_kept_column_outlasts_a_new_copy_and_the_return_of_its_name(rig, rule):
    rig.rules = [{"match": "*.t", "schema_changes": "keep", **rule}]
    rig.db.fill("t", 3, "id INT PRIMARY KEY, x DECIMAL(5, 0), y INT, v INT", "n, n * 10, n, 0")
    yield
    rig.db.sql("ALTER TABLE t DROP x; UPDATE t SET v = 1 WHERE id = 1")
    assert by_target((yield), "copies") == {"t": 1}
    assert rig.rows("t", "id", "x", "v") == [(1, None, 1), (2, 20, 0), (3, 30, 0)]
    if not rule:
        assert rig.pipeline().verify(f"{rig.db.name}.t").ok
    rig.db.sql("ALTER TABLE t MODIFY v VARCHAR(9), DROP y, ADD x TEXT; DELETE FROM t WHERE id = 3")
    assert by_target((yield), "copies") == {"t": 2}
    rig.db.sql("INSERT INTO t VALUES (4, 'v', 'new')")
    status = yield
    assert rig.rows("t", "id", "x", "_cdc_dropped_x", "y") == [
        (1, None, None, 1),
        (2, None, 20, 2),
        (4, "new", None, None),
    ]
    assert by_target(status, "merge_path") == {"t": "fast"}
