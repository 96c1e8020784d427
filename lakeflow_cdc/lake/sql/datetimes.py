"""Lets an adopted table store its DATETIME columns as TIMESTAMP, each value as if it were in UTC.

That is how Spark's JDBC reader writes them, and neither format can change the type without a rewrite. The two types
hold the same microseconds, so nothing is lost. The jobs see only `timestamp_ntz`, and the table converts both ways.
"""

import json
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from lakeflow_cdc.model.schema.table import Column, TableSchema
from lakeflow_cdc.model.text.spark_sql import quote

# A table that has this property stores every DATETIME so, also one that it gains later. The value lists the columns.
IN_UTC = "lakeflow-cdc.datetimes-in-utc"
LANDED, STORED = "timestamp_ntz", "timestamp"
_TEXT_OR_NAME = re.compile(r"'(?:[^'\\]|\\.)*'|`(?:[^`]|``)*`")


def names_in(properties: Mapping[str, str]) -> list[str]:
    """Return the DATETIME columns that a table with these properties stores as TIMESTAMP."""
    return list(json.loads(properties.get(IN_UTC, "[]")))


def datetime_names(columns: Iterable[Column]) -> list[str]:
    return [column.name for column in columns if column.lake_type == LANDED]


def listing(names: Iterable[str]) -> dict[str, str]:
    """Return the property that names these columns."""
    return {IN_UTC: json.dumps(sorted(set(names)))}


def as_stored(schema: TableSchema, properties: Mapping[str, str]) -> TableSchema:
    """Return the schema with the types that a table with these properties has in its format."""
    if IN_UTC not in properties:
        return schema
    columns = (replace(column, lake_type=STORED) if column.lake_type == LANDED else column for column in schema.columns)
    return replace(schema, columns=tuple(columns))


def as_landed(columns: Iterable[Column], names: Collection[str]) -> tuple[Column, ...]:
    return tuple(
        replace(column, lake_type=LANDED) if column.name in names and column.lake_type == STORED else column
        for column in columns
    )


def stored_sql(value: str) -> str:
    """Return SQL for a DATETIME as it is stored. A plain cast would go by the session's time zone."""
    return f"CAST(CONCAT(CAST({value} AS STRING), 'Z') AS TIMESTAMP)"


def landed_sql(value: str) -> str:
    """Return SQL for a stored value as a DATETIME, whatever the session's time zone is."""
    return f"(TIMESTAMP_NTZ '1970-01-01 00:00:00' + UNIX_MICROS({value}) * INTERVAL '0.000001' SECOND)"


def selected_to_store(columns: Iterable[Column]) -> list[str]:
    """Return a select list that takes columns of the landed types to the stored types."""
    pairs = ((quote(column.name), column.lake_type) for column in columns)
    return [f"{stored_sql(name)} AS {name}" if lake_type == LANDED else name for name, lake_type in pairs]


def selected_to_land(columns: Iterable[Column], names: Collection[str]) -> list[str]:
    """Return a select list that takes a table's stored columns to the landed types."""
    pairs = ((quote(column.name), column.name in names and column.lake_type == STORED) for column in columns)
    return [f"{landed_sql(name)} AS {name}" if is_datetime else name for name, is_datetime in pairs]


def over_stored(expression: str, names: Iterable[str]) -> str:
    """Return an expression over landed columns, whose names are quoted, as one over the stored columns."""
    quoted = set(map(quote, names))
    return _TEXT_OR_NAME.sub(lambda match: landed_sql(match[0]) if match[0] in quoted else match[0], expression)
