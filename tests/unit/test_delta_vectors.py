"""Deletion vectors that are written and read with no Spark."""

import base64
import json
import os
import random
import time
from collections import Counter
from contextlib import contextmanager
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from itertools import count
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable
from pyroaring import BitMap64

from lakeflow_cdc.lake.delta import statistics
from lakeflow_cdc.lake.delta.path import DeltaFolderLake
from lakeflow_cdc.lake.files import parquet, upsert
from lakeflow_cdc.lake.files.edits import DataFile, Edit, NeedsSparkError
from lakeflow_cdc.lake.files.parquet import ColumnStats
from lakeflow_cdc.lake.files.table import Deletion
from lakeflow_cdc.lake.protocol import LostRaceError
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.schema.layout import Layout
from lakeflow_cdc.model.schema.table import Column, KeyPart, TableSchema, arrow_schema
from lakeflow_cdc.storage.delta import cleanup, deletion_vectors, snapshot
from lakeflow_cdc.storage.disk import DiskStore
from lakeflow_cdc.storage.file_ids import new_file_id, now_millis
from lakeflow_cdc.storage.folder import Folder
from lakeflow_cdc.storage.s3.access import S3Access
from tests.support import sinks
from tests.support.aws import mock_aws
from tests.support.crashes import at, failing_at
from tests.support.places import open_place
from tests.support.vectors import VECTORS, delete, deleting, pairs

READERS = [sinks.read_with_deltalake, sinks.read_with_duckdb, sinks.read_with_polars]


@pytest.fixture
def empty(tmp_path):
    place = open_place(None, "delta", tmp_path)
    place.table = place.lake.table(TableName("shop", "t"))
    return place


@pytest.fixture
def place(empty):
    empty.create(VECTORS)
    for start in (0, 50):
        empty.add(*((key, 0, "r") for key in range(start, start + 50)))
    return empty


def keys(place):
    return sorted(place.read_without_spark()["k"].to_pylist())


def without(*gone):
    return sorted(set(range(100)) - set(gone))


def vector_files(place):
    return set(Path(place.table.location).rglob("deletion_vector_*.bin"))


def test_every_reader_sees_the_rows_that_are_left_before_and_after_a_checkpoint(place):
    chance, wanted = random.Random(3), dict.fromkeys(range(100), 0)
    for number in range(1, 25):
        gone, changed = chance.sample(sorted(wanted), 2)
        delete(place, gone)
        place.merge_directly((changed, number, "u"))
        del wanted[gone]
        wanted[changed] = number
        if number in (1, 24):
            place.table.log.forget()
            assert [pairs(read(place.table.location)) for read in READERS] == [sorted(wanted.items())] * 3
    assert place.table.log.snapshot().checkpoint.version == 40


@pytest.mark.parametrize(
    ("enabled", "lake_type", "features"),
    [
        ("false", "int", None),
        ("true", "int", ["deletionVectors"]),
        ("false", "timestamp_ntz", ["timestampNtz"]),
        ("true", "timestamp_ntz", ["deletionVectors", "timestampNtz"]),
    ],
)
def test_new_table_asks_of_its_readers_only_what_it_needs(empty, enabled, lake_type, features):
    schema = TableSchema((Column("k", "int"), Column("v", lake_type)), (KeyPart("k"),))
    empty.create(Layout({"delta.enableDeletionVectors": enabled}), schema)
    found = DeltaTable(empty.table.location).protocol()
    assert (found.min_reader_version, found.reader_features) == (3 if features else 1, features)
    assert empty.table.file_table(schema).files.deletes.can_write == (enabled == "true")


def test_file_goes_with_its_last_row(place):
    delete(place, *range(49), 70)
    stored = place.table.file_table(place.schema).files.stored
    assert sorted((file.rows, file.deleted) for file in stored) == [(50, 1), (50, 49)]
    delete(place, 49)
    assert (place.table.stats().files, keys(place)) == (1, without(*range(50), 70))


def test_table_whose_vectors_are_turned_off_rewrites_a_file_without_its_deleted_rows(place):
    delete(place, 1)
    log = place.table.log
    log.commit(log.snapshot(), snapshot.with_properties(log.snapshot(), {"delta.enableDeletionVectors": "false"}))
    place.merge_directly((2, 0, "d"))
    assert (keys(place), any(file.vector for file in log.snapshot().files.values())) == (without(1, 2), False)


def redescribe(place, change):
    log = place.table.log
    [file] = (file for file in log.snapshot().files.values() if file.vector)
    log.commit(log.snapshot(), [file.removal(), {"add": {**file.add, "deletionVector": change(file.vector)}}])


@pytest.mark.parametrize("kind", ["inline", "absolute", "prefixed"])
def test_vector_is_read_wherever_another_writer_put_it(place, kind):
    delete(place, 3, 4, 7)
    [file] = vector_files(place)
    data = file.read_bytes()[5:-4]
    (moved := file.parent / "ab" / file.name).parent.mkdir()
    file.rename(moved)
    to_z85 = bytes.maketrans(
        b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~",
        b"0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#",
    )
    inline = base64.b85encode(data, pad=True).translate(to_z85).decode()
    changes = {
        "inline": lambda old: {
            "storageType": "i",
            "pathOrInlineDv": inline,
            "sizeInBytes": len(data),
            "cardinality": 3,
        },
        "absolute": lambda old: {**old, "storageType": "p", "pathOrInlineDv": moved.as_uri()},
        "prefixed": lambda old: {**old, "pathOrInlineDv": "ab" + old["pathOrInlineDv"]},
    }
    redescribe(place, changes[kind])
    assert (keys(place), place.table.damage()) == (without(3, 4, 7), None)
    delete(place, 8)
    assert keys(place) == without(3, 4, 7, 8)


def test_missing_vector_is_damage_and_no_row_comes_back(place):
    delete(place, 1)
    [earlier] = vector_files(place)
    delete(place, 2)
    earlier.unlink()
    assert place.table.damage() is None
    [current] = vector_files(place)
    current.unlink()
    assert place.table.damage() == f"Its file {current} is missing."
    with pytest.raises(NeedsSparkError, match="is missing"):
        place.merge_directly((3, 1, "u"))


@pytest.mark.parametrize("harm", [lambda content: content[:-6], lambda content: content[:-5] + b"\x07" + content[-4:]])
def test_damaged_vector_is_not_believed(place, harm):
    delete(place, 1)
    [file] = vector_files(place)
    file.write_bytes(harm(file.read_bytes()))
    with pytest.raises(NeedsSparkError, match="checksum"):
        delete(place, 2)


def test_file_whose_rows_the_log_does_not_count_is_rewritten(place):
    log = place.table.log
    log.commit(log.snapshot(), [{"add": {**file.add, "stats": None}} for file in log.snapshot().files.values()])
    assert deleting(place.table.file_table(place.schema), {1}).is_empty
    place.merge_directly((1, 0, "d"))
    assert keys(place) == without(1)


def test_compaction_says_that_it_changes_no_row(place):
    delete(place, 1)
    table = place.table.file_table(place.schema)
    joined = table.files.data.write([place.rows(*((key, 0, "r") for key in without(1)))])
    table.commit(Edit([joined], [file.name for file in table.files.stored], changes_rows=False))
    info, *actions = map(json.loads, place.table.log.entries.read_file(f"{4:020}.json").splitlines())
    assert info["commitInfo"]["operation"] == "OPTIMIZE"
    assert [fields["dataChange"] for action in actions for fields in action.values()] == [False] * 3
    assert keys(place) == without(1)


@pytest.mark.parametrize(("point", "gone"), [("delta.commit", [1]), ("delta.committed", [1, 2])])
def test_death_on_either_side_of_a_commit(place, point, gone):
    delete(place, 1)
    with failing_at(point, KeyboardInterrupt()), pytest.raises(KeyboardInterrupt):
        delete(place, 2)
    assert keys(place) == without(*gone)
    place.table.log.forget()
    delete(place, 2, 3)
    assert keys(place) == without(1, 2, 3)


@pytest.mark.parametrize("writes_done", range(5))
def test_death_at_any_write_of_a_step_and_its_checkpoint_shows_all_of_the_step_or_none(place, monkeypatch, writes_done):
    """The writes are the new rows, the vectors, the commit, the checkpoint and its hint."""
    monkeypatch.setattr(upsert, "FOLDED_BYTES", 0)
    log, create, writes = place.table.log, DiskStore.create_file, count()
    log.commit(log.snapshot(), snapshot.with_properties(log.snapshot(), {"delta.checkpointInterval": "1"}))
    before, changes = pairs(place.read_without_spark()), [(1, 7, "u"), (51, 0, "d")]
    after = sorted((dict(before) | {1: 7}).items() - {(51, 0)})

    @contextmanager
    def create_or_die(store, name):
        with create(store, name) as file:
            if next(writes) == writes_done:
                file.write(b"half")
                raise KeyboardInterrupt
            yield file

    monkeypatch.setattr(DiskStore, "create_file", create_or_die)
    with pytest.raises(KeyboardInterrupt):
        place.merge_directly(*changes)
    log.forget()
    assert pairs(place.read_without_spark()) == (after if writes_done > 2 else before)
    place.merge_directly(*changes)
    assert (pairs(place.read_without_spark()), place.table.damage()) == (after, None)


def test_vector_is_not_committed_over_one_that_got_in_first(place):
    rivals = iter([2])
    with at("delta.commit", lambda **_: [delete(place, key) for key in rivals]), pytest.raises(LostRaceError):
        delete(place, 1)
    assert keys(place) == without(2)


def test_earlier_vectors_outlast_a_vacuum_with_one_tombstone_for_each_file_of_them(place, monkeypatch):
    monkeypatch.setattr(snapshot, "now_millis", lambda: now_millis() + 3_600_000)
    log = place.table.log
    for doomed in ((1, 51), (2, 52), (3,), (53,)):
        delete(place, *doomed)
        log.checkpoint(log.snapshot())
    checkpoint = pq.read_table(Path(log.entries.location, log.snapshot().checkpoint.names[0]))
    assert len(checkpoint["remove"].drop_null()) == 2
    for path in vector_files(place):
        os.utime(path, (time.time() - 30 * 86400,) * 2)
    cleanup.vacuum(log)
    assert len(vector_files(place)) == 4


@pytest.mark.parametrize(
    ("lake_type", "ends", "bounds"),
    [
        ("binary", (b"\x00\xff", b"\xfe" * 16), (b"\x00\xff", b"\xfe" * 16)),
        ("string", ("a" * 36, "🧪" * 200), ("a" * 36, "🧪" * 200)),
        ("string", ("a" * 700, "a" * 700 + "b"), ("a" * 700, "a" * 700 + "b")),
        ("decimal(20,0)", (Decimal(1), Decimal(2**64 - 1)), (1, 2**64 - 1)),
        ("date", (date(1969, 12, 31), date(1970, 1, 3)), (-1, 2)),
        ("timestamp", tuple(datetime(1970, 1, 1, 0, 0, 0, micros, UTC) for micros in (1500, 3000)), (1000, 3999)),
    ],
)
def test_bounds_of_the_key_outlast_a_vector_and_a_checkpoint(empty, lake_type, ends, bounds):
    empty.create(VECTORS, TableSchema((Column("k", lake_type), Column("v", "int")), (KeyPart("k"),)))
    empty.merge_directly(*((key, 0, "c") for key in ends))
    delete(empty, ends[0])
    empty.table.log.checkpoint(empty.table.log.snapshot())
    empty.table.log.forget()
    assert [file.bounds for file in empty.table.file_table(empty.schema).files.stored] == [{"k": bounds}]


@pytest.mark.parametrize(
    ("lake_type", "least", "greatest", "key"),
    [
        ("string", "a" * 32, "a" * 32 + "\ufffd", "a" * 32 + "🧪"),
        ("string", "a" * 31 + "?", "a" * 31 + "?\ufffd", "a" * 31 + "🧪"),
        ("string", "a" * 32, "a" * 32 + "\x7f", "a" * 32 + "z"),
        ("timestamp", *["1970-12-31T23:15:30.000-00:44"] * 2, 365 * 86400 * 10**6 + 999),
        ("timestamp_ntz", *["1969-12-31T23:59:59.999"] * 2, -1),
    ],
)
def test_limits_that_spark_has_cut_still_hold_the_key(lake_type, least, greatest, key):
    add = {"stats": json.dumps({"minValues": {"k": least}, "maxValues": {"k": greatest}})}
    low, high = statistics.rows_and_bounds(add, [Column("k", lake_type)])[1]["k"]
    assert low <= key <= high


def test_statistics_beside_a_vector_keep_their_digits_and_lose_what_is_long():
    exact, long = "0.10000000000000000001", "x" * 99
    limits = f'{{"k":"{long}","d":{exact},"text":"{long}","late":1}}'
    add = {"stats": f'{{"numRecords":2,"minValues":{limits},"maxValues":{limits},"tightBounds":true}}'}
    kept = f'{{"k":"{long}","d":{exact}}}'
    wanted = f'{{"numRecords":2,"minValues":{kept},"maxValues":{kept},"tightBounds":false}}'
    assert statistics.with_vector(add, ["k"], ["d", "text"]) == wanted


def test_merge_on_s3_lists_nothing_and_maintenance_needs_no_spark(empty, monkeypatch):
    with mock_aws(monkeypatch) as aws:
        folder = Folder(f"s3a://{aws.bucket}/lake", S3Access.of(aws.conf(), aws.bucket))
        table = empty.table = DeltaFolderLake(folder, None).table(TableName("shop", "t"))
        empty.create(VECTORS)
        empty.add(*((key, 0, "r") for key in range(100)))
        aws.requests.clear()
        for key in (1, 2):
            assert (table.exists(), table.owner()) == (True, "copy")
            delete(empty, key)
        assert [request.path for request in aws.requests if "list-type" in request.query] == []
        table.log.checkpoint(table.log.snapshot())
        table.expire(Layout({snapshot.LOG_KEPT: "interval 0 seconds"}), timedelta())
        assert sum(name.startswith("deletion_vector_") for name in table.folder.names()) == 1
        assert sum(name.endswith(".json") for name in table.log.entries.names()) == 2
        landed = sinks.read_with_deltalake(table.location, folder.delta_options)
        assert (sorted(landed["k"].to_pylist()), table.damage()) == (without(1, 2), None)


def test_requests_of_a_step_on_s3_follow_its_row_groups_and_not_its_columns(empty, monkeypatch):
    with mock_aws(monkeypatch) as aws:
        folder = Folder(f"s3a://{aws.bucket}/lake", S3Access.of(aws.conf(), aws.bucket))
        table = empty.table = DeltaFolderLake(folder, None).table(TableName("shop", "t"))

        def requests_of(work):
            aws.requests.clear()
            work()
            return Counter((request.method, "_delta_log" in request.path) for request in aws.requests)

        empty.create(VECTORS)
        empty.add(*((key, 0, "r") for key in range(100)))
        assert requests_of(table.owner) == {("GET", True): 2}
        small = requests_of(lambda: empty.merge_directly((1, 1, "u")))
        assert small == {("GET", True): 4, ("GET", False): 1, ("PUT", False): 1, ("PUT", True): 1}

        monkeypatch.setattr(parquet, "SMALL_BYTES", 0)
        files, rows = table.file_table(empty.schema).files, empty.rows(*((key, 0, "r") for key in range(10)))
        file, read = files.data.write([rows] * 3), []
        in_groups = requests_of(lambda: read.extend(files.data.read(file.name, files.landed, file.size)))
        assert (in_groups, sum(map(len, read))) == ({("GET", False): 1 + 3}, 30)
        table.folder.delete_files([file.name])
        for _ in ("with its footer cached", "without"):
            with pytest.raises(NeedsSparkError, match="is missing"):
                list(files.data.read(file.name, files.landed, file.size))
            parquet.FOOTERS.clear()


def test_vectors_of_any_shape_come_back_from_one_file(place):
    vectors = [BitMap64([0]), BitMap64(range(200_000)), BitMap64(range(0, 200_000, 3)), BitMap64([5, 2**32 + 1])]
    folder = place.table.folder
    written = deletion_vectors.write_vectors(folder, vectors)
    assert [
        deletion_vectors.read_vector(folder, deletion_vectors.file_of(found), found) for found in written
    ] == vectors
    assert len(vector_files(place)) == 1


def test_vectors_and_log_of_200_keys_in_10_million_worn_rows_take_under_700_kb(empty):
    """The other 300 kB of a batch's 1 MB are for its new rows. Only the log knows of these files."""
    columns = (Column("k", "string"), *(Column(f"c{number}", "string") for number in range(10)))
    empty.create(VECTORS, schema := TableSchema(columns, (KeyPart("k"),)))
    spreads = [ColumnStats(column, 0, ("a" * 36, "z" * 36)) for column in arrow_schema(schema.landed_columns)]
    described, chance, log = statistics.describe(100_000, spreads), random.Random(1), empty.table.log
    files = [DataFile(f"part-{new_file_id()}.snappy.parquet", 1, 100_000, described) for _ in range(100)]
    empty.table.direct_writes().append(files, "note")
    for each in (2000, 2):
        before = set(Path(empty.table.location).rglob("*"))
        table = empty.table.file_table(schema)
        deletes = table.files.deletes
        deletions = [
            Deletion(file, deletes.read(file), BitMap64(chance.sample(range(100_000), each)))
            for file in table.files.stored
        ]
        table.commit(Edit(delete_files=deletes.write(deletions)))
    log.checkpoint(log.snapshot())
    assert sum(path.stat().st_size for path in set(Path(empty.table.location).rglob("*")) - before) < 700_000
