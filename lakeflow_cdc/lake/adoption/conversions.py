"""The SQL by which a rewrite gives a foreign column its landed type.

The comparison corrects whatever these expressions get wrong, but must then write those rows a second time.
"""

from lakeflow_cdc.lake.adoption.foreign import ForeignColumn
from lakeflow_cdc.lake.sql import datetimes
from lakeflow_cdc.model.text.spark_sql import constant, quote

# What Spark's JDBC reader makes of TINYINT(1), YEAR, TIME, DATETIME and FLOAT, by the stored and the landed type.
_KNOWN = {
    ("boolean", "int"): "CAST({} AS int)",
    ("date", "int"): "YEAR({})",
    ("timestamp", "string"): f"SUBSTRING(CAST({datetimes.landed_sql('{}')} AS string), 12)",
    ("timestamp_ntz", "string"): "SUBSTRING(CAST({} AS string), 12)",
    ("timestamp", "timestamp_ntz"): datetimes.landed_sql("{}"),
    ("timestamp_ntz", "timestamp"): datetimes.stored_sql("{}"),
    ("double", "float"): "CAST({} AS float)",
}


def converted(old: ForeignColumn | None, lake_type: str) -> str:
    """Return SQL for the column's values in that type. A value that has no such form becomes NULL."""
    if not old:
        return constant(None, lake_type)
    name = quote(old.name)
    if old.stored_type == lake_type:
        return f"RTRIM({name})" if old.is_padded else f"CAST({name} AS {lake_type})"  # The cast drops its metadata.
    if form := _KNOWN.get((old.stored_type, lake_type)):
        return form.format(name)
    # Spark's JDBC reader gives a BIT column as bytes that need not have all of its bits.
    if "<" in lake_type or (old.stored_type == "binary" and lake_type != "string"):
        return constant(None, lake_type)
    return f"TRY_CAST(CAST({name} AS string) AS {lake_type})"
