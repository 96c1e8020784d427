"""Every case of PostgreSQL and every kind of rule, all in one real pipeline."""

import random
from pathlib import Path

import pytest

from tests.support import books
from tests.support.cases import Case
from tests.support.postgres import oracle
from tests.support.postgres.schema import PostgresSchema
from tests.support.scenarios import SharedPipeline, by_target
from tests.support.traces import files_with, topics_have

CASES = [Case.read(path) for path in sorted((Path(__file__).parent.parent / "cases" / "postgres").glob("*.sql"))]
MODES = ("mirror", "soft_delete", "history", "append")
shared = SharedPipeline(server="postgres", slow_sinks=["delta"], hash_key="k", snapshot={"chunk_rows": 500})


def require_equal(rig, status, *readers):
    """Each table that can be replicated is live and equal, and each other is stopped. Gives the live ones."""
    db, by_name = rig.db, {table.table: table for table in status.tables}
    live = []
    for name, can_be_replicated in oracle.tables(db.server, db.name).items():
        table = by_name[f"{db.name}.{name}"]
        assert table.state == ("live" if can_be_replicated else "stopped"), table
        if can_be_replicated:
            live.append(table)
            assert [db.differences(name, read(name)) for read in readers] == [[]] * len(readers)
    assert live, "the case leaves no table to compare"
    return live


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
@shared.scenario
def test_each_table_is_equal_with_no_needless_copy(rig, case):
    rig.db.play(case.before)
    require_equal(rig, (yield), rig.landed)
    rig.db.play(case.after)
    live = require_equal(rig, (yield), rig.landed, rig.landed_without_spark)
    assert max(table.copies for table in live) <= 1 + case.may_recopy, live  # A replaced table counts from 1 again.


@shared.scenario
def test_every_mode_keeps_what_it_should_although_old_images_have_only_the_key(rig):
    db, book = rig.db, books.Book(rig.db, "t", random.Random(1))
    rig.rules = [{"match": "*.t", "target": [{"target": f"{db.name}.{mode}", "mode": mode} for mode in MODES]}]
    yield
    book.write()
    yield
    for mode in MODES:
        assert books.landed(rig.landed(mode).to_pylist(), mode) == book.expected(mode), mode


@shared.scenario
def test_rows_cross_a_filter_both_ways_and_get_derived_columns(rig):
    rig.db.fill("t", 5, values="n, n")
    rig.rules = [{"match": "*.t", "where": "v > 2", "derive": {"twice": "2 * v"}}]
    yield
    rig.db.sql(
        "UPDATE t SET v = 9 WHERE id = 1; UPDATE t SET v = 0 WHERE id = 3; UPDATE t SET id = 7 WHERE id = 4; "
        "DELETE FROM t WHERE id IN (2, 5)"
    )
    assert by_target((yield), "copies") == {"t": 1}
    assert rig.rows("t", "id", "twice") == [(1, 18), (7, 8)]


@shared.scenario
def test_nothing_hidden_reaches_kafka_or_the_lake(rig):
    db, secret = rig.db, "s3cr3t"
    columns = f"id int PRIMARY KEY, mail text DEFAULT '{secret}', card text[], v int"
    for table in ("keyed", "whole"):
        db.fill(table, 3, columns, f"n, '{secret}' || n, ARRAY['{secret}'], 0")
    db.sql(f"ALTER TABLE whole REPLICA IDENTITY FULL; ALTER TABLE keyed ADD pin text DEFAULT '{secret}'")
    rig.rules = [{"match": "*", "columns": {"hash": "mail", "exclude": ["card", "pin"]}}]
    yield
    db.sql(f"ALTER TABLE whole ADD pin text DEFAULT '{secret}'")
    for table in ("keyed", "whole"):
        db.sql(f"UPDATE {table} SET v = 1; DELETE FROM {table} WHERE id = 2; INSERT INTO {table} (id) VALUES (4)")
    assert by_target((yield), "state") == {"keyed": "live", "whole": "live"}
    assert rig.rows("keyed", "id", "v") == [(1, 1), (3, 1), (4, None)]
    assert rig.rows("keyed", "id", "mail", "v") == rig.rows("whole", "id", "mail", "v")
    assert len({mail for (mail,) in rig.rows("keyed", "mail") if len(mail) == 64}) == 3
    assert (files_with(secret, rig.folder), topics_have(secret, rig.topic)) == ([], False)


@shared.scenario
def test_shards_land_in_one_target(rig):
    db = rig.db
    for table in ("t_1", "t_2"):
        db.fill(table, 2)
    rig.rules = [{"match": "*", "target": f"{db.name}.every"}]
    yield
    db.sql("UPDATE t_1 SET v = 1 WHERE id = 1; TRUNCATE t_2; INSERT INTO t_2 VALUES (1, 2)")
    db.sql("ALTER TABLE t_1 ADD w int DEFAULT 5")
    status = yield
    assert {(table.state, table.copies) for table in status.tables} == {("live", 1)}
    rows = [(source[-3:], *rest) for source, *rest in rig.rows("every", "_cdc_source", "id", "v", "w")]
    assert rows == [("t_1", 1, 1, 5), ("t_1", 2, 0, 5), ("t_2", 1, 2, None)]


@shared.scenario
def test_source_that_starts_at_latest_lands_only_what_changes(rig):
    late = PostgresSchema.create(rig.db.server, f"late_{rig.db.name}")
    late.fill("t", 3)
    rig.sources = {"late": late.settings | {"start": "latest"}}
    yield
    late.sql("UPDATE t SET v = 1 WHERE id = 1; DELETE FROM t WHERE id = 2; INSERT INTO t VALUES (4, 4)")
    status = yield
    assert [(table.state, table.partial) for table in status.tables] == [("live", True)]
    assert sorted((row["id"], row["v"]) for row in rig.landed("t", database=late.name).to_pylist()) == [(1, 1), (4, 4)]
