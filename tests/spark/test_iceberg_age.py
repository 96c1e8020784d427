"""Iceberg tables with a long history are thinned with their cuts, and Spark compacts in proportion."""

import json
import random
from contextlib import nullcontext
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from pyroaring import BitMap64

from lakeflow_cdc.control.control import open_control
from lakeflow_cdc.control.pins import Pins
from lakeflow_cdc.lake import thinning
from lakeflow_cdc.lake.compaction.plan import Piece
from lakeflow_cdc.lake.files.edits import Edit
from lakeflow_cdc.lake.files.table import Deletion
from lakeflow_cdc.lake.iceberg import deletes, history, rewrites
from lakeflow_cdc.lake.metadata.cut_lookup import UNLISTED_TARGETS
from lakeflow_cdc.lake.metadata.cut_rows import CutListing
from lakeflow_cdc.lake.metadata.tables import CommitRow, MetadataTables, epoch_micros
from lakeflow_cdc.model.schema.layout import Layout, Partition
from lakeflow_cdc.model.schema.table import Column, KeyPart, TableSchema
from lakeflow_cdc.rules.routing import rule_of
from tests.support import aged_iceberg
from tests.support.changes import SCHEMA
from tests.support.places import PLAIN, open_place

on_a_path = pytest.mark.parametrize("place", ["iceberg"], indirect=True)


def metadata_file(place):
    return Path(place.table.stored_files().metadata.removeprefix("file:"))


@pytest.mark.parametrize(
    "place", ["iceberg", pytest.param("iceberg in a catalog", marks=pytest.mark.slow)], indirect=True
)
def test_aged_table_shrinks_and_keeps_its_reach_and_its_pins(place, monkeypatch):
    monkeypatch.setattr(history, "MAX_SNAPSHOTS", 30)
    monkeypatch.setattr(history, "NEWEST_KEPT", 5)
    monkeypatch.setattr(thinning, "_SPANS_PER_AGE", 2)
    place.create()
    place.add((1, 0, "r"))
    aged, name = aged_iceberg.age(metadata_file(place), 60), place.table.name
    place.lake = type(place.lake)(**{key: value for key, value in vars(place.lake).items() if key[0] != "_"})
    place.table = place.lake.table(name)  # one that has not seen the file before it was edited
    metadata_tables, control = (
        MetadataTables(place.config, place.lake),
        open_control(place.config, place.lake.session, rule_of),
    )
    metadata_tables.add_commits(aged_iceberg.cuts_of(name, aged))
    of_cuts = thinning.versions_of_kept_cuts(metadata_tables, [name], datetime.now(UTC))[str(name)]
    pinned, ended = [version for version, _ in aged if version not in of_cuts][:2]
    Pins(control, is_needed=True).add([pinned], timedelta(hours=1))
    Pins(control, is_needed=True).add([ended], timedelta(hours=-1))
    place.merge((1, 1, "u"))

    assert thinning.with_too_many_snapshots(metadata_tables, [name]) == [name]
    thinning.thin(metadata_tables, [name], Pins(control, is_needed=True).versions(), control.locks.table)

    versions = place.table.versions()
    assert place.table.snapshot_count() < 25
    assert (pinned in versions, ended in versions) == (True, False)
    assert len(list(metadata_file(place).parent.glob("*-aged.avro"))) == place.table.snapshot_count() - 2
    for _, time in aged[25::15]:
        [row] = metadata_tables.latest_cut([name], None, time)[str(name)]
        assert time - 2 * (datetime.now(UTC) - time) <= row.complete_through <= time
        assert [(found.k, found.v) for found in place.table.read(row.version).collect()] == [(1, 0)]
    place.merge((2, 2, "c"))
    place.assert_holds((1, 1, "u"), (2, 2, "c"))


def with_gap(spark, folder, sink, writer):
    """Its first snapshot, whose file is still live, lies before the gap."""
    place = open_place(spark, sink, folder, writer=writer)
    place.create()
    for key in range(3):
        place.add((key, 0, "r"))
    first, second, third = (snapshot.id for snapshot in place.table.snapshots())
    place.table.remove_snapshots(lambda _: {second}, nullcontext())
    assert place.table.refs() == {"main": third, history.GAPS_TAG: third}
    return place, first


@pytest.mark.slow
@pytest.mark.parametrize(("sink", "writer"), [("iceberg", "spark"), ("iceberg in a catalog", "auto")])
def test_spark_moves_the_tag_of_a_table_with_gaps_and_drops_it_with_the_last_gap(spark, tmp_path, sink, writer):
    place, first = with_gap(spark, tmp_path, sink, writer)
    place.add((3, 0, "r"))
    place.table.remove_snapshots(lambda known: known.expired(datetime.now(UTC)) - {first}, nullcontext())
    current = place.table.version()
    assert (place.table.snapshot_count(), place.table.refs()) == (2, {"main": current, history.GAPS_TAG: current})
    [(age,)] = place.table.run(f"SELECT max_reference_age_in_ms FROM {place.table.sql_name}.refs WHERE type = 'TAG'")
    assert (timedelta(milliseconds=age), place.table.purge_limits()) == (history.GAPS_TAG_AGE, [])
    place.table.remove_snapshots(lambda known: known.expired(datetime.now(UTC)), nullcontext())
    assert (place.table.snapshot_count(), place.table.refs()) == (1, {"main": current})
    place.assert_holds(*((key, 0, "r") for key in range(4)))


@pytest.mark.parametrize(
    "sink", ["iceberg", pytest.param("iceberg in a catalog", marks=pytest.mark.slow)], ids=["path", "catalog"]
)
def test_purge_is_not_delayed_by_the_tag_of_a_table_with_gaps(spark, tmp_path, sink):
    place, _ = with_gap(spark, tmp_path, sink, "auto")
    erased = place.files()[0][0]
    place.table.delete("k = 0")
    assert place.table.purge() == []
    assert (place.table.snapshot_count(), list(place.table.refs()), erased.exists()) == (1, ["main"], False)
    place.assert_holds((1, 0, "r"), (2, 0, "r"))


@pytest.mark.slow
def test_spark_without_icebergs_extensions_leaves_no_gap(spark, tmp_path, monkeypatch):
    def run(table, statement):
        if " TAG " in statement:  # the parser that Spark has without them
            spark._jvm.org.apache.spark.sql.execution.SparkSqlParser().parsePlan(statement)
        return table.session().sql(statement).collect()

    place = open_place(spark, "iceberg", tmp_path, writer="spark")
    place.create()
    for key in range(4):
        place.add((key, 0, "r"))
    ids = [snapshot.id for snapshot in place.table.snapshots()]
    monkeypatch.setattr(type(place.table), "run", run)
    place.table.remove_snapshots(lambda _: {ids[0], ids[2]}, nullcontext())
    assert ([snapshot.id for snapshot in place.table.snapshots()], list(place.table.refs())) == (ids[1:], ["main"])


@on_a_path
def test_cuts_that_are_kept_are_few_close_together_shared_and_kept_again_later(place):
    now, metadata_tables = datetime.now(UTC), MetadataTables(place.config, place.lake)
    times = [now - timedelta(days=7) * number / 20_000 for number in range(20_000)]
    # Most cuts are short. `slow` is in every other, and `stopped` never changes and is only in those of the first days.
    listing, rows = CutListing(), []
    for number, time in reversed(list(enumerate(times))):
        versions = {"s.busy": number} | dict.fromkeys((f"s.idle{at}" for at in range(25)), 0)
        versions |= ({"s.slow": number} if number % 2 else {}) | ({"s.stopped": 0} if number >= 9001 else {})
        held = [
            CommitRow(epoch_micros(time), name, version, "main", "", time, "") for name, version in versions.items()
        ]
        listing, new = listing.add(epoch_micros(time), held, {"main": ("", time)})
        rows += new
    assert sum(row.target == UNLISTED_TARGETS for row in rows) > 19_000
    metadata_tables.add_commits(rows)
    targets = ["s.busy", "s.slow", "s.stopped"]
    kept, later = (
        thinning.versions_of_kept_cuts(metadata_tables, targets, now + timedelta(hours=hours)) for hours in (0, 5)
    )
    shared = sorted(kept["s.busy"] & kept["s.slow"])
    assert len(kept["s.busy"]) < 310
    assert all(older - newer <= max(older / 16, 4) for newer, older in zip(shared, [*shared[1:], 20_000], strict=True))
    assert 9001 in shared  # the last cut that has all three
    # Only the span that the edge between two lengths passes through may ask for a cut that is gone.
    assert len(later["s.busy"] - kept["s.busy"]) <= 9


@on_a_path
def test_spark_reads_merges_and_purges_recent_and_full_lists_of_deletes(place, monkeypatch):
    monkeypatch.setattr(deletes, "MIN_ROWS_FOR_FULL_LIST", 20)
    place.create()
    for start in range(0, 400, 100):
        place.add(*((key, 0, "r") for key in range(start, start + 100)))
    keys = random.Random(0).sample(range(400), 130)
    for step in range(13):
        if step == 9:
            place.merge(*((key, 0, "d") for key in keys[90:100]))
            continue
        table, listed = place.table.file_table(SCHEMA), []
        for file in table.files.stored:
            start = file.bounds["k"][0]
            if rows := BitMap64(key - start for key in keys[step * 10 :][:10] if start <= key < start + 100):
                listed.append(Deletion(file, table.files.deletes.read(file), rows))
        table.commit(Edit(delete_files=table.files.deletes.write(listed)))
    left, files = [(key, 0, "r") for key in range(400) if key not in keys], place.table.file_table(SCHEMA).files
    assert {name.partition("-")[0] for file in files.stored for name in file.delete_files} >= {
        "data/full",
        "data/recent",
    }
    assert sum(len(files.deletes.read(file)) for file in files.stored) == len(keys)
    place.assert_holds(*left)
    place.add((1000, 0, "r"))
    assert place.table.purge() == []
    place.assert_holds(*left, (1000, 0, "r"))
    assert json.loads(metadata_file(place).read_text())["snapshots"][-1]["summary"]["total-delete-files"] == "0"


@on_a_path
@pytest.mark.parametrize(
    ("lake_type", "key", "layout"),
    [
        ("binary", "UNHEX(LPAD(HEX(id), 32, '0'))", PLAIN),
        pytest.param(
            "string",
            "CONCAT('it''s ', LPAD(id, 31, '0'))",
            Layout(partition_by=(Partition("v", "truncate", 1000),)),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_spark_rewrites_only_the_recent_files_of_the_range_and_the_worn_ones(
    place, monkeypatch, lake_type, key, layout
):
    def rows(keys, day="NULL"):
        time = f"TIMESTAMP_SECONDS({day} * 86400) _cdc_committed_at"
        found = place.spark.range(keys.start, keys.stop, keys.step, 1)
        return found.selectExpr(f"{key} k", "INT(id) v", "'p' _cdc_position", "'r' _cdc_op", time)

    def files():
        [found] = place.table.data_files(schema, layout).values()
        return found

    monkeypatch.setattr(rewrites, "_FREE_BYTES", 0)
    place.create(layout, schema := TableSchema((Column("k", lake_type), Column("v", "int")), (KeyPart("k"),)))
    for keys, day in (range(0, 400, 4), "NULL"), (range(400, 800, 4), 9), (range(1, 400, 4), 1), (range(2, 400, 4), 2):
        place.table.append(rows(keys, day), "note")
    copied, first, second, far = sorted(files(), key=lambda file: file.bounds["k"])
    place.table.rewrite([Piece((first, second), "sort")], schema, layout)
    assert sorted(file.rows for file in files()) == [100, 100, 200]
    assert {copied.name, far.name} < {file.name for file in files()}

    place.table.delete("v >= 780 OR v = 8")
    [worn] = (file for file in files() if file.deleted == 5)
    place.table.delete("v >= 740")
    place.table.rewrite([Piece((worn,), "purge")], schema, layout)
    assert sorted((file.rows, file.deleted) for file in files()) == [(85, 0), (100, 1), (200, 0)]
    assert (place.table.stats().files, place.table.read().count()) == (4, 384)


@pytest.mark.slow
@pytest.mark.parametrize("writer", ["auto", "spark"])
def test_expiry_leaves_the_snapshots_that_a_branch_retains(spark, tmp_path, writer):
    place = open_place(spark, "iceberg", tmp_path, writer=writer)
    place.create()
    for key in range(5):
        place.add((key, 0, "r"))
    ids = [snapshot.id for snapshot in place.table.snapshots()]
    branch = f"CREATE BRANCH audit AS OF VERSION {ids[2]} WITH SNAPSHOT RETENTION 2 SNAPSHOTS"
    place.table.run(f"ALTER TABLE {place.table.sql_name} {branch}")
    place.table.remove_snapshots(lambda known: known.expired(datetime.now(UTC)), nullcontext())
    assert [snapshot.id for snapshot in place.table.snapshots()] == [ids[1], ids[2], ids[4]]
    assert place.table.read(ids[1]).count() == 2
