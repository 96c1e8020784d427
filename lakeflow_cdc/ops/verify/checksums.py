"""The Spark steps of a comparison. Rows are reduced to two checksums each, and only those are shuffled."""

from collections.abc import Sequence

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from lakeflow_cdc.lake.equality import exact
from lakeflow_cdc.model.schema.table import TableSchema, element_of
from lakeflow_cdc.model.text.spark_sql import quote
from lakeflow_cdc.ops.verify.results import Difference
from lakeflow_cdc.ops.verify.source_side import CHUNK

ID, IN_LAKE = "_cdc_id", "_cdc_in_lake"
TALLY = (ID, "_cdc_source_rows", "_cdc_source_sum", "_cdc_lake_rows", "_cdc_lake_sum")
_MAX_EXAMPLES, _MAX_KEY_LENGTH = 20, 300


def checksum(schema: TableSchema, names: Sequence[str]) -> Column:
    """Return a hash of the named columns. Spark's hash skips NULL, so which values and elements are NULL counts too."""
    columns = tuple(column for column in schema.columns if column.name in names)
    values = (part for value in exact(TableSchema(columns, ())) for part in (value.isNull(), value))
    arrays = (quote(column.name) for column in columns if element_of(column.lake_type))
    return F.xxhash64(*values, *(F.transform(name, lambda element: element.isNull()) for name in arrays))


def tallies(both: DataFrame, schema: TableSchema) -> DataFrame:
    """Return, for each key, each side's count of rows and sum of checksums, and the chunk that holds the key."""
    value = checksum(schema, [column.name for column in schema.columns]).cast("decimal(38,0)")
    sides = (~F.col(IN_LAKE), F.col(IN_LAKE))
    sums = [total for side in sides for total in (F.count(F.when(side, 1)), F.sum(F.when(side, value).otherwise(0)))]
    return both.groupBy(ID).agg(
        *(total.alias(name) for total, name in zip(sums, TALLY[1:], strict=True)), F.max(CHUNK).alias(CHUNK)
    )


def differs() -> Column:
    return (F.col(TALLY[1]) != F.col(TALLY[3])) | (F.col(TALLY[2]) != F.col(TALLY[4]))


def examples(both: DataFrame, schema: TableSchema, key_names: Sequence[str]) -> tuple[Difference, ...]:
    """Describe the first few differences. `both` has the two sides' rows of the keys that differ."""
    sides = (~F.col(IN_LAKE), F.col(IN_LAKE))
    changed = [
        F.when(~F.max(F.when(sides[0], value)).eqNullSafe(F.max(F.when(sides[1], value))), F.lit(column.name))
        for column, value in zip(schema.columns, exact(schema), strict=True)
    ]
    by_key = both.groupBy(ID).agg(
        F.substring(
            F.first(F.to_json(F.struct(*map(quote, key_names)), {"ignoreNullFields": "false"})), 1, _MAX_KEY_LENGTH
        ).alias("key"),
        *(F.count(F.when(side, 1)) for side in sides),
        F.array(*changed),
    )
    return tuple(_difference(*row[1:]) for row in by_key.orderBy("key").limit(_MAX_EXAMPLES).collect())


def _difference(key: str, in_source: int, in_lake: int, columns: Sequence[str | None]) -> Difference:
    if in_source == in_lake:
        return Difference(key, "changed", tuple(filter(None, columns)))
    return Difference(key, "missing" if in_source > in_lake else "doubled" if in_source else "extra", ())
