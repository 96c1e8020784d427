"""The Spark transformations for a table that has no key, or whose key the source does not enforce.

They start from the table's version before the step, so a second run after a crash gives the same result.
"""

from pyspark.sql import Column, DataFrame, Window, WindowSpec
from pyspark.sql import functions as F

from lakeflow_cdc.lake.equality import exact, having
from lakeflow_cdc.model.errors import OutdatedError, TableError
from lakeflow_cdc.model.log.segment import DELETE, READ, REMOVALS
from lakeflow_cdc.model.schema.table import COMMITTED_AT, OP, POSITION, TEXT_PREFIX, TableSchema
from lakeflow_cdc.model.spark_errors import as_text
from lakeflow_cdc.model.text.spark_sql import quote

_LACKS_A_ROW = "The source removed a row that its table in the lake does not have, so the two already differed."


def multiset_changes(changes: DataFrame, landed: DataFrame, schema: TableSchema, whole: bool) -> DataFrame:
    """Return the MERGE's source for a table with no key.

    A MERGE cannot remove one of two equal rows. So all equal rows are removed, and those that remain are inserted
    again. A table that is not `whole` began empty, and may lack a row that the source removes.
    """
    names = [column.name for column in schema.columns]
    if texts := [name for name in names if name.startswith(TEXT_PREFIX)]:
        changes = _without_unlanded_texts(changes, landed, schema, texts)
    values = changes.select(*map(quote, names)).distinct()
    equal_rows, removes = Window.partitionBy(*exact(schema)), F.col(OP).isin(*REMOVALS)
    counted = (
        having(landed, values, names)
        .union(changes)
        .withColumn("_cdc_held", F.sum(F.when(removes, -1).otherwise(1)).over(equal_rows.orderBy(POSITION)))
        .withColumns(
            {
                "_cdc_removed": F.sum(removes.cast("long")).over(equal_rows)
                - (0 if whole else _unmatched_removals(equal_rows)),
                "_cdc_rank": F.row_number().over(equal_rows.orderBy(removes, POSITION)),
            }
        )
    )
    # The arrivals come first. So a removal whose rank is as low as the number removed has no arrival of its own.
    unmatched = F.lit(whole) & removes & (F.col("_cdc_rank") <= F.col("_cdc_removed"))
    keeps = ~removes & (F.col("_cdc_rank") > F.col("_cdc_removed"))
    remaining = counted.where(
        F.when(unmatched, F.raise_error(F.lit(as_text(OutdatedError(_LACKS_A_ROW))))).otherwise(keeps)
    )
    as_delete = {POSITION: F.lit(""), OP: F.lit(DELETE), COMMITTED_AT: F.lit(None).cast("timestamp")}
    return remaining.drop("_cdc_held", "_cdc_removed", "_cdc_rank").union(values.withColumns(as_delete))


def _without_unlanded_texts(changes: DataFrame, landed: DataFrame, schema: TableSchema, texts: list[str]) -> DataFrame:
    """Clear the texts of a removal that finds no row with them, since a row may have landed without its texts."""
    matching = having(landed, changes, [column.name for column in schema.columns])
    rows = matching.withColumn("_cdc_changes", F.lit(False)).union(changes.withColumn("_cdc_changes", F.lit(True)))
    equal_rows, removes = Window.partitionBy(*exact(schema)), F.col(OP).isin(*REMOVALS)
    rank = F.row_number().over(equal_rows.orderBy(removes, POSITION))
    rows = rows.withColumn("_cdc_held", rank <= 2 * F.sum((~removes).cast("long")).over(equal_rows))
    kept = {name: F.when(F.col("_cdc_held"), F.col(quote(name))).alias(name) for name in texts}
    return rows.where("_cdc_changes").select(
        *(kept.get(column.name, quote(column.name)) for column in schema.landed_columns)
    )


def uncancelled(changes: DataFrame, schema: TableSchema) -> DataFrame:
    """Return what is left when each delete has cancelled an arrival that equals it."""
    equal_rows, deletes = Window.partitionBy(*exact(schema)), F.col(OP) == DELETE
    surplus = F.sum(F.when(deletes, -1).otherwise(1)).over(equal_rows) * F.when(deletes, -1).otherwise(1)
    rank = F.row_number().over(Window.partitionBy(*exact(schema), deletes).orderBy(F.desc(POSITION)))
    return changes.withColumn("_cdc_left", rank <= surplus).where("_cdc_left").drop("_cdc_left")


def _unmatched_removals(equal_rows: WindowSpec) -> Column:
    """Count the removals that came while there was no such row to remove."""
    return -F.least(F.min("_cdc_held").over(equal_rows), F.lit(0))


def require_distinct_keys(changes: DataFrame, landed: DataFrame, schema: TableSchema, live: bool) -> None:
    """Raise if a key arrives twice in a row. A copy that is catching up may hold the key already."""
    # An adopted row has no position and no operation, or those of another pipeline.
    as_read = {POSITION: F.lit(""), OP: F.lit(READ), "_cdc_apart": F.lit(not live)}
    rows = having(landed, changes, schema.key_names).withColumns(as_read)
    each_key = Window.partitionBy(*map(quote, schema.key_names), "_cdc_apart").orderBy(POSITION)
    doubled = ~F.col(OP).isin(*REMOVALS) & ~F.lag(OP).over(each_key).isin(*REMOVALS)
    if (
        not rows.union(changes.withColumn("_cdc_apart", F.lit(False)))
        .select(doubled.alias("two"))
        .where("two")
        .isEmpty()
    ):
        raise doubled_key(schema.key_names)


def require_copied_twins(changes: DataFrame, landed: DataFrame, schema: TableSchema, high: str) -> None:
    """Check changes that reach from a copy to past its high watermark for a second row with a copied key.

    If a key arrives that the copy has, the copy was read later. So its row is one of those that have arrived by then.
    """
    arrives, names = ~F.col(OP).isin(*REMOVALS), schema.key_names
    first = F.row_number().over(Window.partitionBy(*map(quote, names)).orderBy(POSITION)) == 1
    new_keys = changes.withColumn("_cdc_first", first).where(F.col("_cdc_first") & arrives)
    arrived = changes.where(arrives & (F.col(POSITION) < high))
    if not having(landed, new_keys, names).select(*exact(schema)).subtract(arrived.select(*exact(schema))).isEmpty():
        raise doubled_key(names)


def doubled_key(names: list[str]) -> TableError:
    return TableError(
        f"Two of its rows have had the same {', '.join(names)} at one time, as they land (a zero date is NULL), "
        "so that cannot be its key. Give it a rule with another `key`, or with `key: []`, and run `resnapshot`."
    )
