"""The metadata tables in an Iceberg folder are written with no Spark."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest
from pyiceberg.table import StaticTable

from lakeflow_cdc.lake.formats import open_lake
from lakeflow_cdc.lake.metadata.tables import COMMITS, STATUS, CommitRow, MetadataTables, StatusRow
from lakeflow_cdc.pipeline_file import load

NOW = datetime(2026, 3, 1, tzinfo=UTC)


def metadata_tables(folder, name):
    source = {"type": "mysql", "host": "127.0.0.1", "user": "u", "include": "*"}
    sink = {"format": "iceberg", "path": str(folder)}
    config = load({"version": 1, "name": name, "sources": {"main": source}, "sink": sink})
    return MetadataTables(config, open_lake(config, lambda: pytest.fail("Spark was asked for")))


def read(table, *columns, **scan):
    rows = StaticTable.from_metadata(table.location).scan(**scan).to_arrow().select(columns)
    return sorted(tuple(row.values()) for row in rows.to_pylist())


def test_status_replaces_only_the_rows_of_its_pipeline(tmp_path):
    for name, state in (("a", "copying"), ("b", "stopped"), ("a", "live")):
        (metadata := metadata_tables(tmp_path, name)).write_status([StatusRow("shop.t", state, None, None, NOW)])
    table = metadata.table(STATUS)
    assert read(table, "pipeline", "state", "updated_at") == [("a", "live", NOW), ("b", "stopped", NOW)]
    assert read(table, "state", row_filter="pipeline = 'b'") == [("stopped",)]


def test_pipelines_that_add_commits_at_once_lose_none(tmp_path):
    def add(name):
        for cut in range(2):
            metadata_tables(tmp_path, name).add_commits([CommitRow(cut, "shop.t", 7, "main", "p", NOW, "c")])

    with ThreadPoolExecutor() as pool:
        list(pool.map(add, "abc"))
    table = metadata_tables(tmp_path, "a").table(COMMITS)
    assert read(table, "pipeline", "cut") == [(name, cut) for name in "abc" for cut in range(2)]
    assert len(list(tmp_path.rglob("*.parquet"))) == 6
