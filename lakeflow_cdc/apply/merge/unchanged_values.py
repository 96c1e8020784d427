"""Fills in, with Spark, the values that the log left out of an image, from what the same row held before.

The omitted values are the large ones, and a step's budget does not count them. So they stay in Spark's operators, which
can spill. The tasks that follow each row from key to key see only the keys.
"""

import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import partial

import pyarrow as pa
from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

from lakeflow_cdc.apply.merge.tracing import BEGAN, FIRST, LANDED, MOVED_AT, NEXT, Trace, origin_names
from lakeflow_cdc.apply.read.decode import spark_schema
from lakeflow_cdc.compute.spark_frames import mapped_in_arrow
from lakeflow_cdc.lake.equality import as_struct, having
from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.log.position import SEQUENCE_DIGITS, TRANSACTION_LENGTH
from lakeflow_cdc.model.log.segment import BEFORE, REMOVALS, UNCHANGED, UPDATE
from lakeflow_cdc.model.schema.table import OP, POSITION, TEXT_PREFIX, TableSchema, arrow_schema
from lakeflow_cdc.model.text.spark_sql import quote

# The columns that filling adds to an image.
UNFILLED = "_cdc_unfilled"  # the columns for which the row had no earlier value
FROM_LAKE = "_cdc_from_lake"  # the columns whose values are those of a landed row
LANDED_AT = "_cdc_landed_at"  # the position of that row

IMAGES_PER_TASK = 500_000  # Following a million takes about 300 MB.
_GROUP = "_cdc_group"

Omitted = Mapping[str, list[str]]  # each omitted column, together with its text column if it has one


def omitted_among(listed: Iterable[str], schema: TableSchema) -> Omitted:
    names, wanted = [column.name for column in schema.columns], set(listed)
    return {
        name: [column for column in (name, TEXT_PREFIX + name) if column in names] for name in names if name in wanted
    }


def omitted_in(changes: DataFrame, schema: TableSchema, of_old_images: bool) -> Omitted:
    """Return the columns that some new image lacks, or with `of_old_images` any image."""
    images = changes if of_old_images else changes.where(~is_removal())
    listed = images.where(F.col(UNCHANGED).isNotNull()).select(F.explode(F.col(UNCHANGED))).distinct().collect()
    return omitted_among((name for (name,) in listed), schema)


def filled_forward(
    changes: DataFrame, landed: DataFrame | None, schema: TableSchema, omitted: Omitted, image_count: int
) -> DataFrame:
    """Give each image the last value that its row was given, and add the columns of its trace and of the filling."""
    images = traced(changes, schema, image_count).withColumn(LANDED_AT, F.lit(None).cast("string"))
    origins = _origins(schema)
    if landed is not None:
        earlier = having(landed, changes, schema.key_names).select(
            *(quote(name) for columns in omitted.values() for name in columns),
            *(F.col(quote(name)).alias(origin) for name, origin in zip(schema.key_names, origins, strict=True)),
            F.coalesce(POSITION, F.lit(LANDED)).alias(LANDED_AT),  # An adopted row has no position.
            *(F.lit(LANDED).alias(name) for name in (POSITION, BEGAN)),
        )
        images = images.unionByName(earlier, allowMissingColumns=True)
    so_far = Window.partitionBy(BEGAN, *origins).orderBy(POSITION).rowsBetween(-sys.maxsize, 0)
    last = {name: f"_cdc_given_{number}" for number, name in enumerate(omitted)}
    given, values = {}, dict[str, Column]()
    for name, columns in omitted.items():
        fields = as_struct([F.col(quote(column)) for column in (LANDED_AT, *columns)])  # so that NULL counts as given
        given[last[name]] = F.last(F.when(~lists(UNCHANGED, name), fields), True).over(so_far)
        values |= {column: F.col(last[name]).getField(f"c{index}") for index, column in enumerate(columns, 1)}
    landed_at = {name: F.col(last[name]).getField("c0") for name in omitted}
    values |= {
        UNFILLED: names_where({name: F.col(last[name]).isNull() for name in omitted}),
        FROM_LAKE: names_where({name: position.isNotNull() for name, position in landed_at.items()}),
        LANDED_AT: F.coalesce(*landed_at.values(), F.lit(None).cast("string")),
    }
    return images.withColumns(given).where(F.col(POSITION) != LANDED).withColumns(values).drop(*last.values())


def require_filled(images: DataFrame) -> None:
    """Raise TableError if a feed's new image has found no earlier value."""
    if found := images.where(~is_removal() & lacks_values()).select(UNFILLED).limit(1).collect():
        raise TableError(
            f"The feed left {found[0][0][0]} out of a row, and the lake has no earlier value of that row. "
            "Have the source log whole rows, and land a new snapshot of the connector's as a new source."
        )


def traced(changes: DataFrame, schema: TableSchema, image_count: int) -> DataFrame:
    """Return the changes, of which there are at most `image_count`, with the columns of their trace."""
    key = arrow_schema(schema.key_columns)
    given = pa.schema([(POSITION, pa.string()), (OP, pa.string()), *key])
    positions = [(name, pa.string()) for name in (POSITION, FIRST, BEGAN, MOVED_AT, NEXT)]
    shape = pa.schema([*positions, *zip(_origins(schema), key.types, strict=True)])
    keys = _in_tasks(changes.select(*map(quote, given.names)), schema, image_count // IMAGES_PER_TASK + 1)
    # Spark cannot tell how large either side is, and must not collect one for a broadcast.
    return changes.join(
        mapped_in_arrow(keys, partial(_task, given, shape), spark_schema(shape)).hint("merge"), POSITION
    )


def is_removal() -> Column:
    return F.col(OP).isin(*REMOVALS)


def lacks_values() -> Column:
    return F.size(UNFILLED) > 0


def lists(column: str, name: str) -> Column:
    """Return whether a column of names, which may be NULL, has that name."""
    return F.coalesce(F.array_contains(column, name), F.lit(False))


def names_where(conditions: Mapping[str, Column]) -> Column:
    """Return an array of the names whose conditions hold."""
    chosen = (F.when(condition, F.lit(name)) for name, condition in conditions.items())
    return F.array_compact(F.array(*chosen, F.lit(None).cast("string")))


def _in_tasks(images: DataFrame, schema: TableSchema, tasks: int) -> DataFrame:
    """Spread the images by their keys. All keys that some row moves from or to go to one task."""
    if tasks == 1:
        return images.repartition(1)
    key = [quote(name) for name in schema.key_names]
    at_key, transaction = Window.partitionBy(*key), F.substring(POSITION, 1, TRANSACTION_LENGTH)
    number = F.substring(POSITION, TRANSACTION_LENGTH + 1, SEQUENCE_DIGITS).cast("long")

    def has_other_image(offset: int, op: str) -> Column:
        beside = F.lead(as_struct([F.col(OP), transaction, number]), offset).over(at_key.orderBy(POSITION))
        return beside.eqNullSafe(as_struct([F.lit(op), transaction, number + offset]))

    op = F.col(OP)
    moves = ((op == BEFORE) & ~has_other_image(1, UPDATE)) | ((op == UPDATE) & ~has_other_image(-1, BEFORE))
    group = F.when(~F.max(_GROUP).over(at_key), F.xxhash64(*key))
    return images.withColumn(_GROUP, moves).withColumn(_GROUP, group).repartition(tasks, _GROUP).drop(_GROUP)


def _origins(schema: TableSchema) -> list[str]:
    return origin_names(schema.key_names)


def _task(given: pa.Schema, shape: pa.Schema, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    if parts := [batch for batch in batches if batch.num_rows]:
        images = pa.Table.from_batches(parts).cast(given).sort_by(POSITION)
        columns = Trace(images, given.names[2:]).columns()
        yield from pa.table({POSITION: images[POSITION], **columns}, shape).to_batches()
