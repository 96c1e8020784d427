"""Checks that the server keeps its binlog long enough for capture to be down for a while."""

from collections.abc import Iterator

from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.problems import Problem
from lakeflow_cdc.sources.mysql.client.connection import Connection

_DAY_HOURS, _WEEK_HOURS = 24, 168


def retention_seconds(connection: Connection) -> float:
    return _hours_and_fix(connection)[0] * 3600


def warnings(connection: Connection) -> Iterator[Problem]:
    hours, fix = _hours_and_fix(connection)
    if hours < _DAY_HOURS:
        cause = (
            f"MySQL at {connection.address} keeps its binlog for {hours:g} hours, which is less than a day. "
            "If capture is down for longer, every table must be copied again."
        )
        yield Problem("warning", cause, fix)


def _hours_and_fix(connection: Connection) -> tuple[float, str]:
    return _on_rds(connection) or _by_settings(connection)


def _on_rds(connection: Connection) -> tuple[float, str] | None:
    """Return the retention on RDS or Aurora, which purge by a separate setting that is NULL by default."""
    try:
        rows = connection.query("SELECT value FROM mysql.rds_configuration WHERE name = 'binlog retention hours'")
    except TableError:
        return None
    fix = f"CALL mysql.rds_set_configuration('binlog retention hours', {_WEEK_HOURS});"
    return (float(rows[0][0] or 0), fix) if rows else None


def _by_settings(connection: Connection) -> tuple[float, str]:
    names = ("binlog_expire_logs_seconds", "expire_logs_days", "binlog_expire_logs_auto_purge")
    seconds, days, purges = map(
        dict(connection.query("SHOW GLOBAL VARIABLES WHERE variable_name IN %s", names)).get, names
    )
    hours = float(seconds or 0) / 3600 or float(days or 0) * _DAY_HOURS
    scope = "GLOBAL" if connection.is_mariadb else "PERSIST"
    fix = f"SET {scope} binlog_expire_logs_seconds = {_WEEK_HOURS * 3600}; or set that in your provider's console."
    return hours if hours and purges != "OFF" else float("inf"), fix
