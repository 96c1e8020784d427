"""Names and values as Spark SQL text that can mean nothing else."""

from datetime import datetime, timedelta


def quote(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def literal(value: int | str, lake_type: str) -> str:
    """One end of a column's `Bounds`."""
    if isinstance(value, str):
        # Hex, because Spark expands ${...} even inside a quoted string.
        return f"CAST(X'{value.encode().hex()}' AS STRING)"
    if lake_type == "date":
        return f"DATE_FROM_UNIX_DATE({value})"
    if lake_type == "timestamp":
        return f"TIMESTAMP_MICROS({value})"
    if lake_type == "timestamp_ntz":
        return f"TIMESTAMP_NTZ '{(datetime(1970, 1, 1) + timedelta(microseconds=value)).isoformat(' ')}'"
    return f"CAST({value} AS {lake_type})"
