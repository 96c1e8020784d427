"""Tables with as many columns as InnoDB allows. The cases have a quicker one, of 400 columns and no key."""

from dataclasses import replace

import pyarrow as pa
import pytest

from lakeflow_cdc.apply.cascades.spark import Cascades, as_changes
from lakeflow_cdc.apply.merge import modes
from lakeflow_cdc.compute.spark_frames import frame_of
from lakeflow_cdc.lake.sql.calendar import has_old_date
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.schema.table import Column, KeyPart, TableSchema, arrow_schema
from lakeflow_cdc.model.schema.target import Shape
from tests.support.changes import TIME, at, copy_of
from tests.support.places import PLAIN
from tests.support.sinks import FORMATS

MOST = 1017
KINDS = {"int": 1, "string": "a", "double": 0.5}
COLUMNS = (Column("k", "int"), *(Column(f"c{n}", list(KINDS)[n % 3]) for n in range(MOST - 2)), Column("v", "int"))


def frame(spark, *rows):
    """Each is `k`, `v`, the operation and the offset of its transaction. One column between them is NULL."""
    usual = {column.name: KINDS[column.lake_type] for column in COLUMNS} | {"c500": None, "_cdc_committed_at": TIME}
    listed = [usual | {"k": k, "v": v, "_cdc_op": op, "_cdc_position": at(n).of_change(1)} for k, v, op, n in rows]
    return frame_of(spark, pa.Table.from_pylist(listed, arrow_schema(TableSchema(COLUMNS, ()).landed_columns)))


@pytest.mark.slow
@pytest.mark.parametrize("place", FORMATS, indirect=True)
def test_table_with_no_key_tells_rows_apart_by_its_last_column(place):
    shape = Shape(COLUMNS, ())
    place.create(schema=shape.stored)
    place.add((1, 1, "r"), (1, 1, "r"), (1, 2, "r"), (1, None, "r"))
    changes = frame_of(place.spark, place.rows((1, 1, "d"), (1, None, "d"), (1, 3, "c")))
    place.table.merge(modes.rows_to_merge(changes, place.table.read(), shape, whole=True), shape.stored, {})
    assert sorted(place.read_without_spark()["v"].to_pylist()) == [1, 2, 3]


@pytest.mark.slow
@pytest.mark.parametrize("place", ["iceberg"], indirect=True)
def test_history_ends_a_version_for_a_change_to_the_last_column(place):
    shape = Shape(COLUMNS, (KeyPart("k"),), "history")
    place.table.create(shape.stored, "copy", PLAIN)
    place.table.append(modes.begun(frame(place.spark, (1, 1, "r", 1)), shape), "note")
    images = frame(place.spark, (1, 2, "u", 2))
    place.table.merge(modes.rows_to_merge(images, place.table.read(), shape, True), shape.stored, {}, deletes=False)
    rows = place.read_without_spark().sort_by("v")
    assert rows["v"].to_pylist() == [1, 2]
    assert rows["_cdc_valid_to"].to_pylist() == [TIME, None]


def test_cascade_reaches_a_table_with_no_key(db, spark):
    db.sql(
        "CREATE TABLE p (k INT PRIMARY KEY); CREATE TABLE t (k INT, FOREIGN KEY (k) REFERENCES p (k) ON DELETE CASCADE)"
    )
    task = db.task("t")
    copy = replace(copy_of((None, 1, 1), schema=replace(task.schema, columns=COLUMNS)), route=task.route)
    removed = spark.sql(
        f"SELECT '{at(5).of_change(1)}' AS _cdc_position, NOW() AS _cdc_committed_at, "
        "STRUCT(1 AS k) AS _cdc_old, CAST(NULL AS STRUCT<k: INT>) AS _cdc_new"
    )
    landed, changes = frame(spark, (1, 7, "r", 1), (2, 8, "r", 1)), frame(spark, (1, 9, "c", 3))
    effects = Cascades(db.source, copy, at(2), at(9), 8).replayed(
        {}, {TableName(db.name, "p"): removed}, changes, landed
    )
    assert sorted(map(tuple, as_changes(effects).select("v", "_cdc_op").collect())) == [(7, "d"), (9, "d")]


def test_old_date_is_found_in_the_last_column(spark):
    schema = TableSchema(tuple(Column(column.name, "date") for column in COLUMNS), ())
    values = (f"IF(id = {n}, DATE '1000-01-01', NULL) AS {column.name}" for n, column in enumerate(COLUMNS))
    rows = spark.range(MOST - 1, MOST + 1).selectExpr("id", *values)
    assert [row.id for row in rows.where(has_old_date(schema)).select("id").collect()] == [MOST - 1]
