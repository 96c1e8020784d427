"""The fast path on Iceberg tables that have partitions, a sort order or a user's properties. pyiceberg reads them."""

import json
import os
import random
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg.table import StaticTable

from lakeflow_cdc.lake.files import upsert
from lakeflow_cdc.lake.files.edits import NeedsSparkError
from lakeflow_cdc.lake.iceberg import deletes, handles, partitioning, statistics
from lakeflow_cdc.model.schema.layout import Layout, Partition
from lakeflow_cdc.model.schema.table import Column, KeyPart, TableSchema
from tests.support import iceberg_partitions as every
from tests.support.aged_iceberg import newest_metadata
from tests.support.changes import SCHEMA
from tests.support.places import open_place

BY_TENS = Layout(partition_by=(Partition.parse("truncate(10, v)"),))


@pytest.fixture
def place(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(upsert, "FOLDED_BYTES", 0)
    return open_place(None, "iceberg", tmp_path)


def opened(place):
    return StaticTable.from_metadata(str(newest_metadata(place.table.location)))


def read(place, **scan):
    rows = opened(place).scan(selected_fields=("k", "v"), **scan).to_arrow()
    return Counter(zip(rows["k"].to_pylist(), rows["v"].to_pylist(), strict=True))


def live_files(place):
    table = opened(place)
    manifests = table.current_snapshot().manifests(table.io)
    return [entry.data_file for manifest in manifests for entry in manifest.fetch_manifest_entry(table.io)]


def commit_as_another_engine(place, change):
    file = newest_metadata(place.table.location)
    change(document := json.loads(file.read_text()))
    file.with_name(f"v{int(file.name[1:].partition('.')[0]) + 1}.metadata.json").write_text(json.dumps(document))


def test_partition_values_are_those_of_pyicebergs_own_transforms(place):
    place.create(every.LAYOUT, every.SCHEMA)
    writes, rows = place.table.direct_writes(), every.rows(range(-1, every.PARTITIONS)).slice(1)
    writes.append(writes.write([rows]), "note")
    table, files = opened(place), live_files(place)
    assert len(files) == every.PARTITIONS
    for file in files:
        [row] = pq.read_table(file.file_path, columns=["k"]).to_pylist()
        for index, field in enumerate(table.spec().fields):
            column = table.schema().find_field(field.source_id)
            value = rows[column.name][row["k"]]
            value = value.value if pa.types.is_temporal(value.type) else value.as_py()
            if str(field.transform) == "truncate[3]" and str(column.field_type) == "decimal(38, 0)" and value:
                expected = int(value) // 3 * 3  # pyiceberg rounds to 28 digits
            else:
                expected = field.transform.transform(column.field_type)(value)
            assert file.partition[index] == expected, (field, value)


def test_partitions_have_the_same_texts_when_their_manifests_are_read_back(place):
    place.create(every.LAYOUT, every.SCHEMA)
    writes = place.table.direct_writes()
    writes.append(written := writes.write([every.rows(range(16))]), "note")
    handles._handles.clear()
    stored = place.table.file_table(every.SCHEMA).files.stored
    assert {file.name: file.partition for file in stored} == {file.name: file.partition for file in written}


def test_rows_move_between_partitions_and_each_filter_finds_its_rows(place, monkeypatch):
    monkeypatch.setattr(deletes, "MAX_RECENT_FILES", 3)
    place.create(BY_TENS)
    dice, values = random.Random(3), [None, -5, 5, 15]
    rows = {key: dice.choice(values) for key in range(200)}
    for start in (0, 100):
        place.add(*((key, rows[key], "r") for key in range(start, start + 100)))
    for step in range(8):
        deleted, *changed = dice.sample(sorted(rows), 16)
        rows |= {key: dice.choice(values) for key in changed}
        place.merge_directly((deleted, rows.pop(deleted), "d"), *((key, rows[key], "u") for key in changed))
        if step % 3 == 0:
            handles._handles.clear()
    for value in values:
        found = read(place, row_filter="v IS NULL" if value is None else f"v = {value}")
        assert found == Counter(row for row in rows.items() if row[1] == value)
    files = live_files(place)
    partitions = {file.file_path: file.partition for file in files}
    for file in (file for file in files if file.content):
        assert {partitions.get(path, file.partition)[0] for path in pq.read_table(file.file_path)[0].to_pylist()} == {
            file.partition[0]
        }
    assert max(Counter(file.partition[0] for file in files if "recent-" in file.file_path).values()) <= 3


def test_steps_that_touch_every_partition_leave_one_delete_file_in_each(place):
    place.create(BY_TENS)
    place.add(*((key, key, "r") for key in range(200)))
    for step in range(4):
        place.merge_directly(*((key, key, "d") for key in range(step, 200, 10)))
    assert Counter(file.content for file in live_files(place)) == {0: 20, 1: 20}
    assert read(place) == Counter((key, key) for key in range(200) if key % 10 > 3)


def test_files_of_earlier_specs_keep_their_spec_and_lose_their_rows(place):
    def partition_by(spec_id, *fields):
        def change(document):
            document["partition-specs"].append({"spec-id": spec_id, "fields": fields})
            document |= {"default-spec-id": spec_id, "last-partition-id": 1001}

        commit_as_another_engine(place, change)

    place.create()
    place.add(*((key, 1, "r") for key in range(3)))
    partition_by(1, {"name": "v", "transform": "identity", "source-id": 2, "field-id": 1000})
    place.add(*((key, 1, "r") for key in range(3, 6)))
    partition_by(2, {"name": "k_bucket", "transform": "bucket[1]", "source-id": 1, "field-id": 1001})
    place.merge_directly((0, 2, "u"), (3, 2, "u"), (6, 1, "c"), (7, 1, "c"))
    commit_as_another_engine(place, lambda document: document.update({"default-spec-id": 0}))
    place.merge_directly((1, 0, "d"), (4, 0, "d"), (6, 3, "u"))
    assert read(place) == Counter([(0, 2), (2, 1), (3, 2), (5, 1), (6, 3), (7, 1)])
    assert Counter((file.spec_id, file.content) for file in live_files(place)) == {
        (0, 0): 2,
        (1, 0): 1,
        (2, 0): 1,
        (0, 1): 2,
        (1, 1): 1,
        (2, 1): 1,
    }


def test_partition_values_are_written_again_in_the_wider_type_of_their_column(place):
    def widen(document):
        wider = json.loads(json.dumps(document["schemas"][0]).replace("decimal(4, 0)", "decimal(20, 0)"))
        document |= {"schemas": [*document["schemas"], wider | {"schema-id": 1}], "current-schema-id": 1}

    def schema_with(lake_type):
        return TableSchema((Column("k", "bigint"), Column("v", lake_type)), (KeyPart("k"),))

    place.create(Layout(partition_by=(Partition("v"),)), schema_with("decimal(4,0)"))
    place.add((1, -7, "r"), (2, -7, "r"))
    commit_as_another_engine(place, widen)
    place.schema = schema_with("decimal(20,0)")
    place.merge_directly((1, 10**19, "u"))
    assert sorted(file.partition[0] for file in live_files(place)) == [-7, -7, 10**19]


def test_sorted_table_has_its_rows_in_that_order_and_their_bounds(place):
    place.create(Layout(cluster_by=("v",)))
    place.merge_directly((1, 9, "c"), (2, None, "c"), (3, 4, "c"))
    [file] = place.table.file_table(SCHEMA).files.stored
    assert pq.read_table(Path(place.table.location, file.name))["k"].to_pylist() == [2, 3, 1]
    assert (file.bounds, str(opened(place).sort_order())) == ({"v": (4, 9), "k": (1, 3)}, "[\n  2 ASC NULLS FIRST\n]")


def test_properties_for_writers_are_honoured(place, tmp_path):
    properties = {
        "team": "ours",
        "write.data.path": str(tmp_path / "elsewhere"),
        "write.parquet.compression-codec": "GZIP",
        "write.delete.parquet.compression-codec": "uncompressed",
        "write.metadata.metrics.default": "none",
        "write.metadata.metrics.column.v": "counts",
        "write.distribution-mode": "hash",
    }
    place.create(Layout(properties))
    place.add((1, 1, "r"), (2, 2, "r"))
    place.merge_directly((1, 1, "d"))
    data, deleted = sorted(live_files(place), key=lambda file: file.content)
    assert {Path(file.file_path).parent for file in (data, deleted)} == {tmp_path / "elsewhere"}
    codecs = [pq.read_metadata(file.file_path).row_group(0).column(0).compression for file in (data, deleted)]
    assert codecs == ["GZIP", "UNCOMPRESSED"]
    assert (set(data.value_counts), set(data.lower_bounds), set(data.upper_bounds)) == ({1, 2}, {1}, {1})
    assert (read(place), place.table.properties()["team"]) == (Counter([(2, 2)]), "ours")


def test_copy_on_write_gets_no_delete_files(place):
    place.create(Layout({"write.merge.mode": "copy-on-write"}, BY_TENS.partition_by))
    place.add((1, 1, "r"), (2, 2, "r"))
    place.merge_directly((1, 1, "d"))
    assert ([file.content for file in live_files(place)], read(place, row_filter="v = 2")) == ([0], Counter([(2, 2)]))


@pytest.mark.parametrize(
    ("lake_type", "bounds", "expected"),
    [
        ("string", ("abc", "ab"), ("ab", "ab")),
        ("string", ("é😀x", "é😀x"), ("é😀", "é😁")),
        ("string", ("a", "b\U0010ffffx"), ("a", "c")),
        ("string", ("a", "b\ud7ffx"), ("a", "b\ue000")),
        ("binary", (b"\0\0\0", b"\1\xff\0"), (b"\0\0", b"\2")),
        ("binary", (b"\0", b"\xff\xff\0"), (None, None)),
        ("int", (b"\1\0\0\0", b"\2\0\0\0"), (b"\1\0\0\0", b"\2\0\0\0")),
    ],
)
def test_truncated_bounds_still_enclose_the_values(lake_type, bounds, expected):
    def encoded(ends):
        return [end.encode() if isinstance(end, str) else end for end in ends]

    described = json.dumps({1: [0, *(end.hex() for end in encoded(bounds))]})
    metrics = statistics.metrics(1, described, {1: statistics.MetricsMode("truncate(2)", lake_type)})
    assert [metrics[side].get(1) for side in ("lower_bounds", "upper_bounds")] == encoded(expected)


@pytest.mark.parametrize(
    ("layout", "reason"),
    [
        (Layout({"format-version": "3"}), "version 3"),
        (Layout({"write.parquet.bloom-filter-enabled.column.k": "true"}), "bloom-filter"),
        (Layout({"write.parquet.compression-codec": "lz4"}), "compression-codec"),
        (Layout({"encryption.key-id": "secret"}), "`encryption.key-id`"),
        (Layout({"write.of-the-future": "x"}), "of-the-future"),
        (Layout(partition_by=(Partition("f"),)), "partitioned by f"),
        (BY_TENS, "pyiceberg-core"),
    ],
)
def test_reason_for_sparks_path_is_known_before_the_table_exists(place, monkeypatch, layout, reason):
    monkeypatch.setattr(partitioning, "find_spec", lambda _: None)
    schema = TableSchema((*SCHEMA.columns, Column("f", "double")), SCHEMA.key)
    assert reason in place.table.why_spark(schema, layout, merges=True)
    assert place.table.why_spark(schema, Layout(partition_by=(Partition("v"),)), merges=True) is None
    assert not Path(place.table.location).parent.exists()


def test_columns_are_read_without_spark_and_a_put_needs_its_partitioning(place):
    place.create()
    assert place.table.columns() == SCHEMA.landed_columns
    with pytest.raises(NeedsSparkError, match="partitions"):
        place.table.writable_files().put(place.rows((1, 1, "r")), "_cdc_op", replace=True)
