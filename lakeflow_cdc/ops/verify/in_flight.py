"""Decides what can still be compared of the keys that the log has changed.

An update may leave out large values, which apply then takes from the lake. A wrong one would stay for as long as its
row keeps being updated. So a key that has had only such updates stays a suspect, and lists in UNCHANGED the columns
that none of them wrote. That list is NULL for a key with no change, and the column is there only once it is needed.
"""

from dataclasses import replace

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from lakeflow_cdc.apply.merge import modes
from lakeflow_cdc.model.log.segment import UNCHANGED, UPDATE
from lakeflow_cdc.model.schema.table import OP, TEXT_PREFIX, TableSchema
from lakeflow_cdc.model.schema.target import Shape
from lakeflow_cdc.model.text.spark_sql import quote, text
from lakeflow_cdc.ops.verify.checksums import ID, IN_LAKE
from lakeflow_cdc.ops.verify.source_side import CHUNK

_LEFT_OUT, _NO_NAMES = "_cdc_left_out", "CAST(ARRAY() AS array<string>)"


def unchanged_column(rows: DataFrame) -> list[str]:
    return [UNCHANGED] if UNCHANGED in rows.columns else []


def untouched(suspects: DataFrame, images: DataFrame, shape: Shape) -> tuple[DataFrame, bool]:
    """Return the suspects that the images have not wholly written, and whether they show all the changes."""
    touched = _touched(images, shape).localCheckpoint()
    images_show_all = touched.where(F.col(ID).isNull()).isEmpty()
    if not (images_show_all and _LEFT_OUT in touched.columns):
        kept = (suspects if images_show_all else at_rest(suspects)).join(touched.select(ID), ID, "left_anti")
        return kept.localCheckpoint(), images_show_all
    so_far = UNCHANGED if unchanged_column(suspects) else _LEFT_OUT
    never_written = F.expr(f"COALESCE(ARRAY_INTERSECT({so_far}, {_LEFT_OUT}), {so_far}, {_LEFT_OUT})")
    kept = suspects.join(touched, ID, "left").withColumn(UNCHANGED, never_written).drop(_LEFT_OUT)
    return kept.where(F.col(UNCHANGED).isNull() | (F.size(UNCHANGED) > 0)).localCheckpoint(), True


def at_rest(suspects: DataFrame) -> DataFrame:
    """Keep the suspects that have had no change."""
    return suspects.where(F.col(UNCHANGED).isNull()).drop(UNCHANGED) if unchanged_column(suspects) else suspects


def partly_written(suspects: DataFrame) -> DataFrame | None:
    """Return ID and UNCHANGED of the suspects that have had updates, or None if there are none."""
    if not unchanged_column(suspects):
        return None
    partly = suspects.where(F.col(UNCHANGED).isNotNull()).select(ID, UNCHANGED)
    return None if partly.isEmpty() else partly


def narrowed(suspects: DataFrame, later: DataFrame) -> DataFrame:
    """Keep the suspects that `later` still has, with what it knows of their updates."""
    return suspects.drop(UNCHANGED).join(later.select(ID, *unchanged_column(later)).dropDuplicates([ID]), ID)


def corrected(both: DataFrame, schema: TableSchema) -> DataFrame:
    """Return the lake's row of each key that both sides have, with the source's values in the UNCHANGED columns."""
    lake, source = both.where(F.col(IN_LAKE)).dropDuplicates([ID]), both.where(~F.col(IN_LAKE))

    def value(name: str) -> str:
        is_listed = f"EXISTS(l.{UNCHANGED}, name -> LOWER(name) = LOWER({text(name.removeprefix(TEXT_PREFIX))}))"
        return f"IF({is_listed}, s.{quote(name)}, l.{quote(name)}) AS {quote(name)}"

    pairs = lake.alias("l").join(source.alias("s"), ID)
    return pairs.selectExpr(ID, f"s.{CHUNK}", *(value(column.name) for column in schema.columns))


def _touched(images: DataFrame, shape: Shape) -> DataFrame:
    """Return the ID of each key that has changed, and NULL for a change that no image shows.

    If the images list what they leave out, each key comes with the columns that all of its changes left out.
    """
    key = F.when(F.col(OP).isNotNull(), F.col(ID)).alias(ID)
    if not (unchanged_column(images) and shape.key):
        return images.select(key).distinct()
    # In `append` mode an update is one row, unless it changes the key. It is then a delete and an insert.
    changes = modes.rows_to_merge(images.where(F.col(OP).isNotNull()), None, replace(shape, mode="append"), whole=True)
    left_out = F.coalesce(F.when(F.col(OP) == UPDATE, F.col(UNCHANGED)), F.expr(_NO_NAMES))
    lists = changes.union(images.where(F.col(OP).isNull())).groupBy(key).agg(F.collect_set(left_out).alias("lists"))
    return lists.select(ID, F.expr("AGGREGATE(lists, lists[0], (a, b) -> ARRAY_INTERSECT(a, b))").alias(_LEFT_OUT))
