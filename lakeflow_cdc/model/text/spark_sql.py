"""Writes names and values as Spark SQL text that can mean nothing else."""

import json
import re
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import TYPE_CHECKING

from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.schema.table import element_of

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

# A function that returns the session, and starts it first if need be.
SparkSource = Callable[[], "SparkSession"]


def require_quotable(name: str) -> None:
    """Raise TableError if the name has `${`, which Spark expands even between backticks, where it cannot be escaped."""
    if "${" in name:
        raise TableError(f"Spark SQL would read a variable in the name {name}. Rename it, or exclude it.")


def quote(name: str) -> str:
    require_quotable(name)
    return "`" + name.replace("`", "``") + "`"


def text(value: str) -> str:
    """Return a string literal. `$` is escaped too, because Spark expands ${...} even inside a quoted string."""
    return "'" + re.sub(r"[\\'$\x00-\x1f]", lambda match: f"\\u{ord(match[0]):04x}", value) + "'"


def literal(value: int | str, lake_type: str) -> str:
    """Return the SQL for one end of a column's `Bounds`."""
    if isinstance(value, str):
        return text(value)
    if lake_type == "date":
        return f"DATE_FROM_UNIX_DATE({value})"
    if lake_type == "timestamp":
        return f"TIMESTAMP_MICROS({value})"
    if lake_type == "timestamp_ntz":
        return f"TIMESTAMP_NTZ '{(datetime(1970, 1, 1) + timedelta(microseconds=value)).isoformat(' ')}'"
    return f"CAST({value} AS {lake_type})"


def constant(value: str | None, lake_type: str) -> str:
    """Return the SQL for the value of an `Origin`."""
    if value is None:
        return f"CAST(NULL AS {lake_type})"
    if element := element_of(lake_type):
        return f"CAST(ARRAY({', '.join(constant(item, element) for item in json.loads(value))}) AS {lake_type})"
    if lake_type == "binary":
        return f"UNHEX({text(value)})"
    if lake_type == "float":
        return f"CAST(CAST({text(value)} AS double) AS float)"
    return f"CAST({text(value + 'Z' * (lake_type == 'timestamp'))} AS {lake_type})"
