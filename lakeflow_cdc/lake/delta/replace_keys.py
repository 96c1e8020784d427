"""Applies a few changes to a large Delta table with one `replaceWhere` write, whose condition lists their keys.

To find the files that it touches, Delta's MERGE reads the whole key column of each file that the log's statistics do
not rule out, and the log has none for binary keys. A `replaceWhere` hands its condition to Parquet, which skips pages.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

from lakeflow_cdc.lake.sql.key_ranges import KeyRanges, is_listable, listed_keys
from lakeflow_cdc.model.schema.table import TableSchema
from lakeflow_cdc.model.text.spark_sql import quote
from lakeflow_cdc.storage.delta.snapshot import Snapshot

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

# With these properties, a reader could tell an update from a delete and an insert.
_TRACKING = ("delta.enableChangeDataFeed", "delta.enableRowTracking", "delta.appendOnly")


def may_replace_rows(snapshot: Snapshot) -> bool:
    """Return whether `replaceWhere` would write deletion vectors, and mislead no reader of the table's changes."""
    is_tracked = any(snapshot.properties.get(key, "").lower() == "true" for key in _TRACKING)
    return snapshot.takes_vectors and not is_tracked


def condition_for_keys(changes: "DataFrame", schema: TableSchema, ranges: KeyRanges) -> str | None:
    """Return SQL that is true for exactly the keys of `changes`, or None if the keys cannot be listed."""
    columns = schema.key_columns
    if not (keys := listed_keys(changes, columns)):
        return None
    by_column = zip(columns, zip(*keys, strict=True), strict=True)
    values = {column.name: list(dict.fromkeys(parts)) for column, parts in by_column if is_listable(column)}
    conditions = replace(ranges, values=values, with_null=frozenset()).conditions()
    if len(columns) > 1 or not values:
        listed = ", ".join(f"STRUCT({', '.join(key)})" for key in keys)
        conditions.append(f"STRUCT({', '.join(map(quote, schema.key_names))}) IN ({listed})")
    return " AND ".join(conditions)


def replace_where(location: str, condition: str, rows: "DataFrame", **options: str) -> None:
    """Delete the rows that meet `condition` and add `rows`, in one commit. Delta checks that `rows` meet it too."""
    # An optimized write shuffles the rows out of their order.
    options |= {"replaceWhere": condition, "optimizeWrite": "false"}
    rows.write.format("delta").mode("overwrite").options(**options).save(location)
