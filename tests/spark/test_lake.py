"""What every `LakeTable` must do."""

from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest
from chispa import assert_df_equality

from lakeflow_cdc.apply.steps import spark_schema
from lakeflow_cdc.lake.delta import DeltaLake
from lakeflow_cdc.lake.protocol import FOREIGN
from lakeflow_cdc.model.bounds import bounds_of
from lakeflow_cdc.model.schema import Column, KeyPart, TableSchema, arrow_schema
from lakeflow_cdc.model.tables import TableName
from tests.support.changes import SCHEMA


@pytest.fixture
def table(tmp_path):
    return DeltaLake(tmp_path / "a lake`").table(TableName("..", "a/b"))


def landed(schema, *rows):
    """Each row is `k`, `v` and the operation."""
    listed = [{"k": k, "v": v, "_cdc_op": op, "_cdc_position": "p"} for k, v, op in rows]
    return pa.Table.from_pylist(listed, arrow_schema(schema.landed_columns))


def frame(spark, schema, *rows):
    return spark.createDataFrame(landed(schema, *rows), spark_schema(schema))


def test_owner_and_notes(spark, table, tmp_path):
    assert (table.exists(), table.owner()) == (False, None)
    table.create(SCHEMA, "copy")
    assert (table.owner(), table.last_note(), table.write([landed(SCHEMA)])) == ("copy", None, None)
    assert table.path.resolve().is_relative_to(tmp_path / "a lake`")
    table.write([landed(SCHEMA, (1, 1, "r"))])  # by a task that failed
    table.append([table.write([landed(SCHEMA, (2, 2, "r"))])], '["wave"]')
    assert table.last_note() == '["wave"]'
    assert_df_equality(spark.table(table.sql_name), frame(spark, SCHEMA, (2, 2, "r")))


def test_table_that_we_did_not_make_is_foreign(spark, table):
    spark.range(1).write.format("delta").save(table.location)
    assert table.owner() == FOREIGN


def test_merge_inserts_updates_and_deletes_and_may_be_repeated(spark, table):
    table.create(SCHEMA, "copy")
    table.append([table.write([landed(SCHEMA, (1, 1, "r"), (2, 2, "r"), (3, 3, "r"))])], "")
    for _ in range(2):
        table.merge(frame(spark, SCHEMA, (1, 9, "u"), (2, 2, "d"), (4, 4, "c"), (5, 5, "d")), SCHEMA, {"k": (1, 5)})
        wanted = frame(spark, SCHEMA, (1, 9, "u"), (3, 3, "r"), (4, 4, "c"))
        assert_df_equality(spark.table(table.sql_name), wanted, ignore_row_order=True)


@pytest.mark.parametrize(
    ("lake_type", "keys"),
    [
        ("bigint", [-(2**63), 2**63 - 1]),
        ("decimal(20,0)", [Decimal(2**64 - 2), Decimal(2**64 - 1)]),
        ("date", [date(1, 1, 1), date(1582, 10, 10)]),
        ("timestamp", [datetime(2024, 11, 3, hour, 30, 0, 999, UTC) for hour in (4, 5)]),
        ("timestamp_ntz", [datetime(999, 1, 1, 0, 0, 0, 1), datetime(2025, 3, 9, 2, 30, 0, 999_999)]),
        ("string", ["${env:HOME}'\\\uffff", "🧪"]),
    ],
)
def test_merge_finds_a_key_at_the_edge_of_its_file_and_opens_no_other(spark, table, lake_type, keys):
    schema = TableSchema((Column("k", lake_type), Column("v", "int")), (KeyPart("k"),))
    table.create(schema, "copy")
    files = [table.write([landed(schema, (key, 0, "r"))]) for key in keys]
    table.append(files, "")
    change = (keys[1], 1, "u")
    # The other file is hidden during the MERGE, which therefore fails unless it skips that file.
    hidden = (table.path / files[0].name).rename(table.path / "hidden")
    table.merge(frame(spark, schema, change), schema, bounds_of(landed(schema, change), ["k"]))
    hidden.rename(table.path / files[0].name)
    assert spark.table(table.sql_name).orderBy("k").toArrow().select(["k", "v"]).to_pydict() == {"k": keys, "v": [0, 1]}
