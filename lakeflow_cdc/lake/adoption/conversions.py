"""The SQL by which a rewrite gives a foreign column its landed type.

The comparison corrects whatever these expressions get wrong, but must then write those rows a second time.
"""

from lakeflow_cdc.lake.adoption.foreign import ForeignColumn
from lakeflow_cdc.lake.sql import datetimes
from lakeflow_cdc.model.schema.table import element_of
from lakeflow_cdc.model.text.spark_sql import constant, quote

# By the stored and the landed type, what Spark's JDBC reader makes of TINYINT(1), YEAR, TIME, DATETIME and FLOAT, of a
# single bit, and of a NUMERIC with no bounds. That one has lost its own scale, so the shortest form is a guess.
_KNOWN = {
    ("boolean", "int"): "CAST({} AS int)",
    ("date", "int"): "YEAR({})",
    ("timestamp", "string"): f"SUBSTRING(CAST({datetimes.landed_sql('{}')} AS string), 12)",
    ("timestamp_ntz", "string"): "SUBSTRING(CAST({} AS string), 12)",
    ("timestamp", "timestamp_ntz"): datetimes.landed_sql("{}"),
    ("timestamp_ntz", "timestamp"): datetimes.stored_sql("{}"),
    ("double", "float"): "CAST({} AS float)",
    ("boolean", "string"): "CAST(CAST({} AS int) AS string)",
    ("decimal(38,18)", "string"): f"FORMAT_NUMBER({{}}, '0.{'#' * 18}')",
}
_ELEMENT = "element"


def converted(old: ForeignColumn | None, lake_type: str) -> str:
    """Return SQL for the column's values in that type. A value that has no such form becomes NULL."""
    if not old:
        return constant(None, lake_type)
    name = quote(old.name)
    if old.stored_type == lake_type:
        return f"RTRIM({name})" if old.is_padded else f"CAST({name} AS {lake_type})"  # The cast drops its metadata.
    return _retyped(name, old.stored_type, lake_type)


def _retyped(value: str, stored_type: str, lake_type: str) -> str:
    if form := _KNOWN.get((stored_type, lake_type)):
        return form.format(value)
    if (stored_element := element_of(stored_type)) and (element := element_of(lake_type)):
        return f"TRANSFORM({value}, {_ELEMENT} -> {_retyped(_ELEMENT, stored_element, element)})"
    # Spark's JDBC reader gives a BIT column as bytes that need not have all of its bits.
    if "<" in stored_type + lake_type or (stored_type == "binary" and lake_type != "string"):
        return constant(None, lake_type)
    if stored_type == "string" and lake_type.startswith("decimal"):  # as it gives money
        value = f"TRANSLATE({value}, '$,', '')"
    return f"TRY_CAST(CAST({value} AS string) AS {lake_type})"
