"""Keeps an error in one table's part of the log from ending the reader."""

from lakeflow_cdc.model.error_policy import blame, cause_of
from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.telemetry.logs import log


def cause_for_table(error: Exception) -> str:
    """Return the cause to report for one table. Raise the error again if it concerns more than that table."""
    if blame(error) != "table":
        raise error
    if isinstance(error, TableError):
        return str(error)
    log.debug("Reading a table's part of the binlog failed.", exc_info=error)
    return f"Capture failed on it with {cause_of(error)}"
