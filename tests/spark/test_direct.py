"""Files and commits that are made without Spark must mean to Spark, and to other readers, what Spark's own would."""

import random
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from functools import reduce
from operator import and_
from pathlib import Path

import pyarrow as pa
import pytest
from pyspark.sql import functions as F

from lakeflow_cdc.lake.files import parquet, upsert
from lakeflow_cdc.lake.files.edits import NeedsSparkError
from lakeflow_cdc.lake.iceberg import hadoop_commit, snapshot_writer
from lakeflow_cdc.lake.protocol import LostRaceError
from lakeflow_cdc.model.schema.layout import Layout
from lakeflow_cdc.model.schema.table import Column, KeyPart, TableSchema
from tests.support.changes import SCHEMA
from tests.support.places import PLAIN
from tests.support.sinks import FORMATS

both_formats = pytest.mark.parametrize("place", FORMATS, indirect=True)


def pairs(rows):
    return sorted(zip(rows["k"].to_pylist(), rows["v"].to_pylist(), strict=True))


@both_formats
def test_random_merges_between_those_of_spark_and_its_maintenance(place, monkeypatch):
    usual = upsert.FOLDED_BYTES
    monkeypatch.setattr(snapshot_writer, "MIN_FILES", 3)
    dice, wanted = random.Random(0), dict.fromkeys(range(200), -1)
    place.create()
    for start in range(0, 200, 50):
        place.add(*((key, -1, "r") for key in range(start, start + 50)))
    for number in range(110):  # past a Delta checkpoint, and past the versions that Iceberg keeps
        # In turns, what is left of a file stays apart and joins the new rows.
        monkeypatch.setattr(upsert, "FOLDED_BYTES", usual if number % 25 > 12 else 0)
        start = dice.randrange(220)
        changes = [(key, number, dice.choice("uud")) for key in dice.sample(range(start, start + 30), 5)]
        (place.merge if number in (20, 105) else place.merge_directly)(*changes)
        wanted |= {key: value for key, value, _ in changes}
        for key in (key for key, _, op in changes if op == "d"):
            del wanted[key]
        if number == 40:
            place.compact()
            place.table.expire(PLAIN, timedelta(days=1))
        if number == 60:
            earlier, then = place.table.version(), sorted(wanted.items())
        if number % 27 == 1:
            assert pairs(place.read_without_spark()) == sorted(wanted.items())
    assert (pairs(place.table.read().toArrow()), pairs(place.table.read(earlier).toArrow())) == (
        sorted(wanted.items()),
        then,
    )
    assert place.table.read().count() == len(wanted)  # which Spark may answer from the statistics
    if place.sink == "iceberg":
        assert len(list(Path(place.table.location).glob("metadata/v*.json"))) == hadoop_commit.KEPT_VERSIONS + 1
        [live] = place.spark.sql(
            f"SELECT COUNT(*), SUM(file_size_in_bytes) FROM {place.table.sql_name}.files"
        ).collect()
        assert (place.table.stats().files, place.table.stats().bytes) == tuple(live)


@both_formats
@pytest.mark.parametrize("folded_bytes", [0, upsert.FOLDED_BYTES])
def test_hot_key_leaves_no_trail_of_files(place, monkeypatch, folded_bytes):
    monkeypatch.setattr(upsert, "FOLDED_BYTES", folded_bytes)
    place.create()
    place.add((1, 0, "r"), (2, 0, "r"), (2, 0, "r"))  # as a person may have doubled it
    for value in range(5):
        place.merge_directly((2, value, "u"))
    place.assert_holds((1, 0, "r"), (2, 4, "u"))
    assert place.table.stats().files == (1 if folded_bytes else {"delta": 2, "iceberg": 3}[place.sink])


@both_formats
def test_file_that_is_read_in_pieces_and_is_too_large_to_join_the_new_rows(place, monkeypatch):
    monkeypatch.setattr(parquet, "BATCH_BYTES", 100)
    monkeypatch.setattr(upsert, "FILE_BYTES", 200)
    place.create()
    place.add(*((key, 0, "r") for key in range(100)))
    place.merge_directly(*((key, 1, "u") for key in range(0, 100, 3)))
    place.assert_holds(*((key, 0, "r") if key % 3 else (key, 1, "u") for key in range(100)))
    assert len(place.files()) > 2


VALUES = {
    "boolean": [False, True],
    "int": [-(2**31), 2**31 - 1],
    "bigint": [-(2**63), 2**63 - 1],
    "float": [-1.5, 0.0],
    "double": [-1e308, 1e-300],
    "decimal(3,0)": [Decimal(-129), Decimal(128)],
    "decimal(18,2)": [Decimal("-1.28"), Decimal("9999999999999999.99")],
    "decimal(38,10)": [Decimal(f"{sign}{'9' * 28}.{'9' * 10}") for sign in "-+"],
    "date": [date(1, 1, 1), date(9999, 12, 31)],
    "timestamp": [datetime(1969, 12, 31, 23, 59, 59, 999_999, UTC), datetime(2038, 1, 1, 0, 0, 0, 1, UTC)],
    "timestamp_ntz": [datetime(1000, 1, 1, 0, 0, 0, 1), datetime(9999, 12, 31, 23, 59, 59, 999_999)],
    "string": ["", "🧪" * 5000],
    "binary": [b"\x00", b"\xff\x80"],
}
VALUES |= {f"array<{lake_type}>": [[], [least, None, greatest]] for lake_type, (least, greatest) in VALUES.items()}


NAMES = {f"c.{index}-é": lake_type for index, lake_type in enumerate(VALUES)}
ALL_TYPES = TableSchema(
    (Column("k", "int"), *(Column(*name_and_type) for name_and_type in NAMES.items())), (KeyPart("k"),)
)


@both_formats
def test_spark_reads_every_type_before_and_after_its_dictionary_overflows(place):
    place.create(schema=ALL_TYPES)
    number = "CASE WHEN id < 30000 THEN id % 3 WHEN id % 7 > 0 THEN id END"
    special = {
        "decimal(3,0)": f"{number} % 1000",
        "date": f"DATE_FROM_UNIX_DATE({number})",
        "timestamp_ntz": f"TIMESTAMP_MICROS({number})",
        "binary": f"CAST({number} AS STRING)",
    }
    special |= {f"array<{kind}>": f"IF(id % 1000 < 3, ARRAY({special.get(kind, number)}), NULL)" for kind in VALUES}
    values = [f"CAST({special.get(kind, number)} AS {kind}) AS `{name}`" for name, kind in NAMES.items()]
    rows = place.spark.range(80_000).selectExpr("CAST(id AS INT) AS k", *values).toArrow()
    for cdc_column in place.rows().schema.names[rows.num_columns :]:
        rows = rows.append_column(cdc_column, pa.nulls(rows.num_rows))
    direct = place.table.direct_writes()
    direct.append(direct.write([rows := rows.cast(place.rows().schema)]), "note")
    assert place.table.read().orderBy("k").toArrow().cast(rows.schema).equals(rows)


@both_formats
def test_statistics_hide_no_value_of_any_type(place):
    place.create(schema=ALL_TYPES)
    empty = place.rows()
    for key in (0, 1):
        row = {"k": key, "_cdc_op": "c"} | {name: VALUES[lake_type][key] for name, lake_type in NAMES.items()}
        direct = place.table.direct_merge(place.schema, {})
        direct.commit(direct.edit(empty.from_pylist([row], empty.schema)))
    rows = place.table.read()
    texts = rows.orderBy("k").select(*(F.col(f"`{name}`").cast("string") for name in NAMES)).collect()
    landed = place.read_without_spark().sort_by("k")
    assert {lake_type: landed[name].to_pylist() for name, lake_type in NAMES.items()} == VALUES
    # If the statistics of any one column hid a value, its file would be skipped.
    for key in (0, 1):
        equal = [
            F.col(f"`{name}`") == F.lit(VALUES[kind][key] if kind == "binary" else texts[key][index]).cast(kind)
            for index, (name, kind) in enumerate(NAMES.items())
            if not kind.startswith("array")
        ]
        assert [row.k for row in rows.where(reduce(and_, equal)).select("k").collect()] == [key]


@both_formats
def test_statistics_hide_no_nan_that_a_chunk_brings(place):
    place.create(schema=TableSchema((Column("k", "int"), Column("v", "double")), (KeyPart("k"),)))
    values = [[1.0], [2.0, float("nan")], [3.0]]
    direct = place.table.direct_writes()
    batches = (place.rows(*((key, value, "r") for value in batch)) for key, batch in enumerate(values))
    direct.append(direct.write(batches), "note")
    assert place.table.read().count() == 4
    assert [row.k for row in place.table.read().where("v > 100").collect()] == [1]


@both_formats
@pytest.mark.parametrize(
    ("lake_type", "key"),
    [
        ("timestamp", datetime(2024, 11, 3, 5, 30, 0, 999, UTC)),
        ("timestamp_ntz", datetime(999, 1, 1, 0, 0, 0, 1)),
        ("decimal(20,0)", Decimal(2**64 - 1)),
        ("string", "x" * 32 + "🧪" * 8),
        ("binary", b"\xff"),
    ],
)
def test_key_is_found_in_a_file_that_spark_wrote(place, lake_type, key):
    place.create(schema=TableSchema((Column("k", lake_type), Column("v", "int")), (KeyPart("k"),)))
    place.table.append(place.frame((key, 0, "r")), "note")
    place.merge_directly((key, 1, "u"))
    assert pairs(place.read_without_spark()) == [(key, 1)]


@both_formats
def test_file_from_before_a_new_column(place):
    place.create(schema=TableSchema(SCHEMA.columns[:1], SCHEMA.key))
    place.add((1, None, "r"), (2, None, "r"))
    place.spark.sql(f"ALTER TABLE {place.table.sql_name} ADD COLUMN v INT AFTER k")
    place.schema = SCHEMA
    place.merge_directly((2, 2, "u"))
    place.assert_holds((1, None, "r"), (2, 2, "u"))


@pytest.mark.parametrize("place", ["iceberg"], indirect=True)
def test_iceberg_column_is_known_by_its_id(place):
    place.create()
    place.add((1, 1, "r"), (2, 2, "r"))
    for clause in ("DROP COLUMN v", "ADD COLUMN v INT AFTER k", "ALTER COLUMN k TYPE BIGINT"):
        place.spark.sql(f"ALTER TABLE {place.table.sql_name} {clause}")
    place.schema = TableSchema((Column("k", "bigint"), Column("v", "int")), SCHEMA.key)
    place.merge_directly((2, 5, "u"))
    place.assert_holds((1, None, "r"), (2, 5, "u"))


@both_formats
def test_commit_on_top_of_another_version_does_not_happen(place):
    place.create()
    place.add((1, 0, "r"))
    for others in (1, hadoop_commit.KEPT_VERSIONS + 2):  # after which the next version's name is free again
        late = place.table.direct_merge(SCHEMA, {})
        edit = late.edit(place.rows((2, -1, "c")))
        for value in range(others):
            place.merge_directly((2, value, "u"))
        with pytest.raises(LostRaceError):
            late.commit(edit)
        place.assert_holds((1, 0, "r"), (2, others - 1, "u"))


@pytest.mark.parametrize(
    ("place", "layout"),
    [
        ("delta", Layout({"delta.enableChangeDataFeed": "true"})),
        ("delta", Layout({"delta.appendOnly": "true"})),
        ("iceberg", Layout({"write.parquet.bloom-filter-enabled.column.k": "true"})),
        ("iceberg", Layout({"write.format.default": "orc"})),
        ("iceberg", Layout({"format-version": "3"})),
    ],
    indirect=["place"],
)
def test_table_that_asks_more_of_a_writer_is_left_to_spark(place, layout):
    place.create(layout)
    with pytest.raises(NeedsSparkError):
        place.table.direct_merge(SCHEMA, {})


@both_formats
def test_other_columns_a_float_key_and_a_lost_file_are_left_to_spark(place):
    place.create(schema=TableSchema((Column("k", "int"), Column("v", "double")), SCHEMA.key))
    place.add((1, 0, "r"))
    with pytest.raises(NeedsSparkError):
        place.table.direct_merge(SCHEMA, {})
    with pytest.raises(NeedsSparkError):
        place.table.direct_merge(TableSchema(place.schema.columns, (KeyPart("v"),)), {})
    place.written().pop().unlink()
    with pytest.raises(NeedsSparkError):
        place.table.direct_merge(place.schema, {}).edit(place.rows((1, 1, "u")))


@pytest.mark.parametrize("place", ["delta"], indirect=True)
@pytest.mark.parametrize("calendar", ["CORRECTED", "LEGACY"])
def test_times_that_spark_wrote_in_its_old_ways(place, calendar):
    place.create(schema=TableSchema((Column("k", "int"), Column("v", "timestamp")), SCHEMA.key))
    old, conf = datetime(1000, 1, 1, 0, 0, 0, 1, UTC), place.spark.conf
    settings = {"spark.sql.parquet.outputTimestampType": "INT96", "spark.sql.parquet.int96RebaseModeInWrite": calendar}
    usual = {key: conf.get(key) for key in settings}
    try:
        for key, value in settings.items():
            conf.set(key, value)
        place.frame((1, old, "r"), (2, old, "r")).write.insertInto(place.table.sql_name)  # as another job would
    finally:
        for key, value in usual.items():
            conf.set(key, value)
    if calendar == "LEGACY":
        with pytest.raises(NeedsSparkError):
            place.table.direct_merge(place.schema, {}).edit(place.rows((2, None, "d")))
    else:
        place.merge_directly((2, None, "d"))
        assert pairs(place.table.read().toArrow()) == [(1, old)]


@pytest.mark.parametrize("place", ["iceberg"], indirect=True)
def test_iceberg_folder_with_no_hard_links_is_left_to_spark(place, monkeypatch):
    def refused(*_):
        raise PermissionError

    monkeypatch.setattr("os.link", refused)
    place.create()
    assert place.table.direct_writes() is None
    with pytest.raises(NeedsSparkError):
        place.table.direct_merge(SCHEMA, {})
    place.add((1, 1, "r"))
    place.assert_holds((1, 1, "r"))
