"""Spark reads and maintains the metadata tables's tables, whoever wrote them."""

from datetime import UTC, datetime, timedelta
from itertools import pairwise

import pytest

from lakeflow_cdc.lake.formats import open_lake
from lakeflow_cdc.lake.metadata.cut_lookup import UNLISTED_TARGETS
from lakeflow_cdc.lake.metadata.cut_rows import CutListing
from lakeflow_cdc.lake.metadata.tables import COMMITS, STATUS, Gone, MetadataTables, StatusRow, epoch_micros
from lakeflow_cdc.lake.sql.table import SqlTable
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.pipeline_file import load
from tests.support.cuts import OF_ALL_CUTS, WATCHED, ends_at, random_history, rows_of
from tests.support.sinks import FORMATS, sink_settings


def open_metadata_tables(spark, sink, folder, name="shop"):
    source = {"type": "mysql", "host": "127.0.0.1", "user": "u", "include": "*"}
    config = load({"version": 1, "name": name, "sources": {"main": source}} | sink_settings(sink, folder))
    return MetadataTables(config, open_lake(config, lambda: spark))


def in_order(cut):
    return cut and {target: sorted(rows, key=lambda row: row.source) for target, rows in cut.items()}


@pytest.mark.parametrize("format", FORMATS)
def test_latest_cut_is_the_same_as_if_all_were_full_also_after_maintenance(spark, format, tmp_path):
    history = random_history(1, start=datetime.now(UTC).replace(microsecond=0) - timedelta(hours=1))
    metadata_tables = open_metadata_tables(spark, format, tmp_path)
    metadata_tables.add_commits(history.rows)
    short = {row.cut for row in history.rows if row.target == UNLISTED_TARGETS}
    ended = {row.cut - 1 for row in history.rows if isinstance(row, Gone)}
    times = list(history.cuts)
    whole = [time for time in times if epoch_micros(time) in short and history.cuts[time].keys() >= set(WATCHED)]
    lacking = [later for time, later in pairwise(times) if epoch_micros(time) in ended]
    targets = [*WATCHED, "shop.idle0"]
    names = [TableName(*target.split(".")) for target in targets]
    for time in (times[0] - timedelta(seconds=1), times[2], whole[0], lacking[0], lacking[-1], times[-1]):
        assert in_order(metadata_tables.latest_cut(names, None, time)) == history.expected(targets, time)
    assert metadata_tables.latest_cut(names, times[-1] + timedelta(seconds=1)) is None

    table = metadata_tables.table(COMMITS)
    documented = dict(spark.sql(OF_ALL_CUTS.replace("_cdc_commits", table.sql_name)).collect())
    assert documented == {target: rows[0].version for target, rows in history.expected(WATCHED[:2], times[-1]).items()}

    metadata_tables.maintain(datetime.now(UTC) - whole[-1] - timedelta(milliseconds=1))
    assert in_order(metadata_tables.latest_cut(names, None, whole[-1])) == history.expected(targets, whole[-1])
    assert metadata_tables.latest_cut(names[-1:], None, times[2]) is None


@pytest.mark.parametrize("format", FORMATS)
def test_cut_is_found_without_reading_the_rows_of_other_days(spark, format, tmp_path):
    metadata_tables, now = open_metadata_tables(spark, format, tmp_path), datetime.now(UTC).replace(microsecond=0)
    times, files, listing = [now - timedelta(hours=hours) for hours in (120, 72, 2, 1, 0)], [], CutListing()
    for version, time in enumerate(times):
        rows = [*rows_of("shop.orders", version, time), *rows_of("shop.idle", 0, time)]
        listing, rows = listing.add(epoch_micros(time), rows, ends_at(time), in_full=version < 3)
        metadata_tables.add_commits(rows)
        files.append(set(tmp_path.rglob("*.parquet")).difference(*files))
    for file in files[0]:
        file.write_bytes(b"")  # so that a query which opens it fails

    def versions(as_of):
        cut = metadata_tables.latest_cut([TableName("shop", "orders"), TableName("shop", "idle")], None, as_of)
        return {target: (row.version, row.complete_through) for target, [row] in cut.items()}

    assert files[0]
    assert versions(None) == {"shop.orders": (4, now), "shop.idle": (0, now)}
    for file in files[-1]:
        file.write_bytes(b"")
    assert versions(times[1] + timedelta(hours=1)) == {"shop.orders": (1, times[1]), "shop.idle": (0, times[1])}


def test_iceberg_status_that_spark_made_and_edited_is_replaced_without_it(spark, tmp_path, monkeypatch):
    def write(name, state):
        metadata_tables = open_metadata_tables(spark, "iceberg", tmp_path, name)
        metadata_tables.write_status(
            [StatusRow(target, state, None, None, datetime.now(UTC)) for target in ("s.t", "s.u")]
        )
        return metadata_tables.table(STATUS)

    kind = type(open_metadata_tables(spark, "iceberg", tmp_path).table(STATUS))
    with monkeypatch.context() as patch:
        patch.setattr(kind, "put", SqlTable.put)  # as the first release wrote it
        write("a", "copying")
        table = write("b", "copying")
    table.update({"state": "'stopped'"}, "target = 's.t'")
    monkeypatch.setattr(SqlTable, "put", lambda *_: pytest.fail("Spark wrote it"))
    write("a", "live")
    assert sorted(map(tuple, table.read().select("pipeline", "target", "state").collect())) == [
        ("a", "s.t", "live"),
        ("a", "s.u", "live"),
        ("b", "s.t", "stopped"),
        ("b", "s.u", "copying"),
    ]
