"""A TRUNCATE that shares its transaction with rows, on the real formats."""

import logging
import re
from collections import Counter

import pytest

from tests.support.scenarios import apply_and_die
from tests.support.sinks import FORMATS

MIRRORS = ("plain", "gone", "keyless", "checked", "sharded")
HISTORIES = {"log": "append", "past": "history", "soft": "soft_delete"}
KEYED = ("plain", "gone", "checked", "shard_a", "shard_b")


@pytest.fixture
def db(pg):
    return pg


@pytest.mark.slow
@pytest.mark.parametrize("rig", FORMATS, indirect=True)
def test_each_target_is_refreshed_in_one_commit_that_can_be_repeated(rig, caplog):
    db = rig.db
    log, past, soft = ({"target": f"{db.name}.{name}", "mode": mode} for name, mode in HISTORIES.items())
    rig.rules = [
        {"match": "*.plain", "target": [f"{db.name}.plain", past, soft]},
        {"match": "*.keyless", "target": [f"{db.name}.keyless", log]},
        {"match": "*.checked", "derive": {"share": "12 div v"}, "on_bad_row": "reject"},
        {"match": "*.shard_*", "target": f"{db.name}.sharded"},
    ]
    for table in KEYED:
        db.fill(table, 3, values="n, n - 1")
    db.sql("CREATE TABLE keyless AS SELECT 1 id, 0 v UNION ALL SELECT 1, 0; ALTER TABLE keyless REPLICA IDENTITY FULL")
    pipeline = rig.pipeline()
    pipeline.run(once=True)
    before = {table: len(rig.versions(table)) for table in (*MIRRORS, *HISTORIES)}
    refreshed = ("plain", "gone", "checked", "shard_a", "keyless")
    inserts = "; ".join(f"INSERT INTO {table} VALUES (2, 1), (3, 0), (4, 4)" for table in refreshed)
    earlier = "INSERT INTO keyless VALUES (7, 7); UPDATE plain SET v = 6 WHERE id = 1"
    db.sql(f"{earlier}; TRUNCATE {', '.join(refreshed)}; {inserts}; DELETE FROM gone")
    pipeline.capture(once=True)
    caplog.set_level(logging.DEBUG, "lakeflow_cdc")
    apply_and_die(pipeline)
    by_spark = set(re.findall(r"(\w+) takes Spark's MERGE", "\n".join(caplog.messages)))
    assert by_spark == before.keys() - {"plain", "gone"}
    commits = {table: rig.versions(table)[count:] for table, count in before.items()}
    assert {table: len(versions) for table, versions in commits.items()} == dict.fromkeys(before, 1)
    first = {table: rig.rows(table, "id", "v") for table in before}
    status = pipeline.apply(once=True)

    new = [(2, 1), (3, 0), (4, 4)]
    assert first == {table: rig.rows(table, "id", "v") for table in before}
    assert {table: first[table] for table in MIRRORS} == {
        "plain": new,
        "gone": [],
        "keyless": new,
        "checked": [(2, 1), (4, 4)],
        "sharded": sorted([*new, (1, 0), (2, 1), (3, 2)]),
    }
    versions = [(key, v, end is None) for key, v, end in rig.rows("past", "id", "v", "_cdc_valid_to")]
    assert versions == [(1, 0, False), (2, 1, True), (3, 0, True), (3, 2, False), (4, 4, True)]
    assert rig.rows("soft", "id", "v", "_cdc_deleted") == [(1, 6, True), *((*row, False) for row in new)]
    assert Counter(rig.rows("log", "_cdc_op", "id")) == {("r", 1): 2, ("d", 1): 2} | dict.fromkeys(
        [("c", 7), ("d", 7), ("c", 2), ("c", 3), ("c", 4)], 1
    )
    assert {table.state for table in status.tables} == {"live"}
    assert [table.rejected_rows for table in status.tables if table.rejected_rows] == [1]
