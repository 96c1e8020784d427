"""What the Spark steps for cascades read of a child, and what they remember from step to step."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote, urlparse

import pyarrow as pa
import pytest
from pyspark.sql import functions as F

from lakeflow_cdc.apply.cascades.spark import Cascades, as_changes, row_change_schema
from lakeflow_cdc.apply.read.decode import spark_schema
from lakeflow_cdc.model.errors import OutdatedError
from lakeflow_cdc.model.log.cascades import Comparison, ForeignKey
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.schema.table import COMMITTED_AT, OP, POSITION, Column
from lakeflow_cdc.model.spark_errors import table_errors
from tests.support.changes import NAME, SCHEMA, at, copy_of
from tests.support.reads import bytes_read

PARENT, OTHER = TableName("shop", "parent"), TableName("shop", "other")
TO_PARENT = ForeignKey(NAME, ("v",), PARENT, ("k",), "cascade", "cascade", (Comparison(),))


def cascaded_changes(landed, start, moves, keys=(TO_PARENT,), earlier=None, schema=SCHEMA):
    """Of the step from `start` on, in which each move is a parent's old and new key. The copy ended at 100."""
    shape = row_change_schema([Column("k", schema.lake_type("v"))])
    listed = [(at(start).of_change(n), None, {"k": old}, new and {"k": new}) for n, (old, new) in enumerate(moves, 1)]
    moved = pa.Table.from_pylist([dict(zip(shape.names, move, strict=True)) for move in listed], shape)
    of_parents = {PARENT: landed.sparkSession.createDataFrame(moved, spark_schema(shape))}
    copy = copy_of((None, 0, 100), schema=replace(schema, foreign_keys=keys))
    cascades = Cascades(SimpleNamespace(), copy, at(start), at(start + 1), max_ranges=8)
    return cascades.replayed({}, of_parents, landed.limit(0), landed, earlier).localCheckpoint()


def as_landed(rows):
    never = F.lit(None).cast("timestamp").alias(COMMITTED_AT)
    return rows.select("k", "v", F.lit(at(0).sortable).alias(POSITION), F.lit("r").alias(OP), never)


@pytest.mark.parametrize("place", ["delta"], indirect=True)
def test_files_that_hold_no_child_of_the_changed_parents_are_not_opened(place):
    place.create()
    files = []
    for parent in (10, 20, 30, 40):
        place.add((parent + 1, parent, "r"), (parent + 2, parent + 5, "r"))
        files.append(set(place.table.read().inputFiles()).difference(*files))
    for [file] in (files[1], files[3]):
        Path(unquote(urlparse(file).path)).write_bytes(b"")
    unchanged = ForeignKey(NAME, ("k",), OTHER, ("k",), "cascade", None, (Comparison(),))
    found = cascaded_changes(
        as_landed(place.table.read()), 200, [(10, None), (35, 36), (None, None)], (TO_PARENT, unchanged)
    )
    assert sorted(map(tuple, as_changes(found).select("k", "v").collect())) == [(11, 10), (32, 35), (32, 36)]


@pytest.mark.slow
@pytest.mark.parametrize("place", ["delta"], indirect=True)
def test_child_whose_foreign_key_is_scattered_is_read_whole_only_around_the_children(place):
    place.create(schema=replace(SCHEMA, columns=(*SCHEMA.columns, Column("wide", "string"))))
    rows = place.spark.range(200_000, numPartitions=2).selectExpr("INT(id) k", "INT(id * 7919 % 50000) v")
    landed = as_landed(rows).selectExpr("k", "v", "SHA2(STRING(k), 512) wide", POSITION, OP, COMMITTED_AT)
    place.table.append(landed, "note")
    for parent, children in ((25_000, 4), (-1, 0)):
        with bytes_read(place.spark) as read:
            found = cascaded_changes(place.table.read(), 200, [(parent, None)], schema=place.schema)
        assert (found.count(), read() < place.table.size() / 4) == (children, True)


def test_text_that_equals_its_parent_only_with_padding_is_found(spark):
    padded = replace(TO_PARENT, comparisons=(Comparison(pads=True, collation="utf8mb4_bin"),))
    schema = replace(SCHEMA, columns=(Column("k", "int"), Column("v", "string")))
    landed = as_landed(spark.createDataFrame([(1, "a  "), (2, "b")], "k int, v string"))
    assert [
        row.k for row in as_changes(cascaded_changes(landed, 200, [("a", None)], (padded,), schema=schema)).collect()
    ] == [1]


def test_value_that_an_earlier_step_of_the_copy_took_rows_from_cannot_be_used_again(spark):
    """The row may have been read only after both moves, and then the first should have left it alone."""
    landed = as_landed(spark.createDataFrame([(1, 1)], "k int, v int"))
    first = cascaded_changes(landed, 10, [(1, 2)])
    landed = as_landed(spark.createDataFrame([(1, 2)], "k int, v int"))
    assert cascaded_changes(landed, 20, [(2, 4)], earlier=first).count() == 1
    with pytest.raises(OutdatedError, match="while it was being copied"), table_errors():
        cascaded_changes(landed, 20, [(3, 1)], earlier=first)
