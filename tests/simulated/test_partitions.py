"""A dropped or truncated partition in each mode, during a copy, and where the landed rows do not tell it."""

from dataclasses import replace

import pytest

from lakeflow_cdc.snapshot import plan
from tests.support.crashes import at, crash_at

MODES = ("mirror", "soft_delete", "history", "append")
BY_ID = "PARTITION BY RANGE (id) (PARTITION a VALUES LESS THAN ({}), PARTITION b VALUES LESS THAN MAXVALUE)"


def copies(rig):
    return {table.target.partition(".")[2]: table.copies for table in rig.pipeline().status().tables}


def test_each_mode_takes_it_once_as_deletes(rig):
    db = rig.db
    db.fill("t", 3)
    db.sql(f"ALTER TABLE t {BY_ID.format(3)}")
    rig.rules = [{"match": "*.t", "target": [{"target": f"{db.name}.{mode}", "mode": mode} for mode in MODES]}]
    rig.pipeline().run(once=True)
    db.sql("ALTER TABLE t TRUNCATE PARTITION a; INSERT INTO t VALUES (1, 7)")
    rig.pipeline().capture(once=True)
    with crash_at("apply.written", when=lambda table, kind: kind == "alter" and table.target.table == "history"):
        rig.pipeline().apply(once=True)
    rig.pipeline().run(once=True)
    assert copies(rig) == dict.fromkeys(MODES, 1)
    assert rig.rows("mirror", "id", "v") == [(1, 7), (3, 0)]
    assert rig.rows("soft_delete", "id", "_cdc_deleted") == [(1, False), (2, True), (3, False)]
    versions = [(key, value, end is None) for key, value, end in rig.rows("history", "id", "v", "_cdc_valid_to")]
    assert versions == [(1, 0, False), (1, 7, True), (2, 0, False), (3, 0, True)]
    assert rig.rows("append", "id", "_cdc_op") == [(1, "c"), (1, "d"), (1, "r"), (2, "d"), (2, "r"), (3, "r")]


@pytest.mark.parametrize("key", ["id", "name, id"], ids=["ordered key", "collated key"])
def test_copy_goes_on_and_keeps_the_rows_that_came_after_it(rig, monkeypatch, key):
    monkeypatch.setattr(plan, "chunks_per_reader", lambda *_: 1)
    db = rig.db
    db.fill("t", 40, f"id INT, name CHAR(2), v INT, PRIMARY KEY ({key})", "n, LPAD(n, 2, 0), 0")
    db.sql(f"ALTER TABLE t {BY_ID.format(36)}; ANALYZE TABLE t")
    pending = [
        "UPDATE t SET v = 1; ALTER TABLE t TRUNCATE PARTITION a; INSERT INTO t VALUES (2, '02', 2), (35, '35', 2)"
    ]
    with at("snapshot.read", lambda **_: pending and db.sql(pending.pop())) as waves:
        rig.pipeline(snapshot={"chunk_rows": 10, "parallelism": 1}).run(once=True)
    assert len(waves) > 1
    assert sum(0 in wave["chunks"] for wave in waves) == 1
    assert rig.differences() == []


def test_target_that_hides_the_column_is_copied_and_the_others_are_not(rig):
    db = rig.db
    db.fill("t", 3, "v INT, id INT", "n, n")
    db.sql(f"ALTER TABLE t {BY_ID.format(3)}")
    targets = [{"target": f"{db.name}.hiding", "columns": {"exclude": ["id"]}}, {"target": f"{db.name}.showing"}]
    rig.rules = [{"match": "*.t", "target": targets}]
    rig.pipeline().run(once=True)
    db.sql("ALTER TABLE t DROP PARTITION a")
    rig.pipeline().run(once=True)
    assert copies(rig) == {"hiding": 2, "showing": 1}
    assert rig.rows("hiding", "v") == rig.rows("showing", "v") == [(3,)]


def test_row_in_doubt_costs_a_copy(rig):
    db = rig.db
    db.fill("t", 2, "id INT, c CHAR(2) COLLATE utf8mb4_general_ci", "n, ELT(n, 'DE', 'fr')")
    db.sql("ALTER TABLE t PARTITION BY LIST COLUMNS (c) (PARTITION a VALUES IN ('de'), PARTITION b VALUES IN ('fr'))")
    rig.pipeline().run(once=True)
    db.sql("ALTER TABLE t DROP PARTITION a")
    rig.pipeline().run(once=True)
    assert (copies(rig), rig.differences()) == ({"t": 2}, [])


@pytest.mark.parametrize("is_old", [False, True], ids=["with texts", "copied by 0.1.0"])
def test_null_is_in_doubt_where_it_may_be_an_impossible_date_with_no_text(rig, is_old):
    db = rig.db
    db.fill("t", 2, "id INT, day DATE", "n, ELT(n, NULL, '2024-01-01')")
    db.sql(f"ALTER TABLE t {BY_ID.format(2000).replace('(id)', '(YEAR(day))')}")
    rig.pipeline().snapshot()
    if is_old:
        copy = rig.copy("t")
        old = replace(copy, schema=replace(copy.schema, generated=None))
        rig.control.copies.record(begun=[old], chunks=[(old, chunk) for chunk in copy.chunks])
    db.sql("ALTER TABLE t ADD v INT; ALTER TABLE t DROP PARTITION a")
    rig.pipeline().run(once=True)
    assert copies(rig) == {"t": 1 + is_old}
    assert rig.differences() == []
