"""Moves the start of the first versions in a target of the `history` mode, after `history_from` has changed."""

from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

from lakeflow_cdc.apply.merge.modes import BEGINNING, timestamp
from lakeflow_cdc.model.log.segment import READ
from lakeflow_cdc.model.schema.table import COMMITTED_AT, OP, POSITION
from lakeflow_cdc.model.schema.target import SOURCE, VALID_FROM, VALID_TO, Shape
from lakeflow_cdc.model.text.spark_sql import quote

_FIRST_POSITION = "_cdc_first_position"


def from_copy(rows: DataFrame, chosen: Column) -> DataFrame:
    """Let each chosen version that stands for all earlier time start when it was read."""
    is_early = chosen & (F.col(VALID_FROM) == timestamp(BEGINNING))
    return rows.withColumn(VALID_FROM, F.when(is_early, F.least(COMMITTED_AT, VALID_TO)).otherwise(F.col(VALID_FROM)))


def from_beginning(rows: DataFrame, shape: Shape, chosen: Column, of_feed: Column, of_no_route: Column) -> DataFrame:
    """Let each chosen first version that an initial snapshot has brought stand for all earlier time.

    The rows of a route's first copy have the least of its positions. A feed's snapshot has a position for each row.
    A renamed shard's rows took over from versions that no route has any more, and so are not the first.
    """
    key = [quote(part.name) for part in shape.key]
    first_position = F.min(POSITION).alias(_FIRST_POSITION)
    if shape.merged:
        known = rows.join(F.broadcast(rows.groupBy(SOURCE).agg(first_position)), SOURCE)
        ends = F.collect_set(F.when(of_no_route, F.col(VALID_TO))).over(Window.partitionBy(*key))
        took_over = F.array_contains(ends, F.col(COMMITTED_AT))
    else:
        known, took_over = rows.crossJoin(F.broadcast(rows.agg(first_position))), F.lit(False)
    is_first = F.col(POSITION) == F.min(POSITION).over(Window.partitionBy(*map(quote, shape.rows.key_names)))
    is_initial = (F.col(OP) == READ) & (of_feed | (F.col(POSITION) == F.col(_FIRST_POSITION))) & ~took_over
    valid_from = F.when(chosen & is_first & is_initial, timestamp(BEGINNING)).otherwise(F.col(VALID_FROM))
    return known.withColumn(VALID_FROM, valid_from).select(*map(quote, rows.columns))
