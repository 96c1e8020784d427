"""Queries about the server's binlog files."""

from dataclasses import dataclass

from lakeflow_cdc.model.errors import SourceError
from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.sources.mysql.client.connection import Connection

FIRST_OFFSET = 4  # after a file's magic number


@dataclass(frozen=True)
class LogStatus:
    """The end of the binlog, and the server's filters on which databases it logs."""

    position: Position
    only_databases: tuple[str, ...]  # binlog_do_db
    ignored_databases: tuple[str, ...]

    def leaves_out(self, database: str) -> bool:
        return database not in self.only_databases if self.only_databases else database in self.ignored_databases


def log_status(connection: Connection) -> LogStatus:
    # The statement was renamed in 8.2, and its old name is gone from 8.4.
    renamed = connection.version >= (8, 2) and not connection.is_mariadb
    rows = connection.query("SHOW BINARY LOG STATUS" if renamed else "SHOW MASTER STATUS")
    if not rows:
        raise SourceError(f"MySQL at {connection.address} keeps no binlog. Start it with `log_bin` set.")
    name, offset, *filters = rows[0][:4]
    only, ignored = (tuple(filter(None, text.split(","))) for text in filters)
    return LogStatus(Position(connection.file_number(name), int(offset)), only, ignored)


def log_files(connection: Connection) -> dict[int, str]:
    """Return the names of the binlog files, by major number."""
    return {connection.file_number(row[0]): row[0] for row in connection.query("SHOW BINARY LOGS")}


def log_sizes(connection: Connection) -> dict[int, int]:
    """Return the sizes of the binlog files in bytes, by major number."""
    return {connection.file_number(row[0]): int(row[1]) for row in connection.query("SHOW BINARY LOGS")}


def gtids_before(connection: Connection, file: str) -> str:
    """Return the GTID set of the transactions before the file, which the file's header lists."""
    events = connection.query_loosely("SHOW BINLOG EVENTS IN %s LIMIT 4", file)
    return next((str(event[5]) for event in events if event[2] in ("Previous_gtids", "Gtid_list")), "")


def executed_gtids(connection: Connection) -> str | None:
    """Return the GTID set that the server has executed, or None if GTIDs are off."""
    if connection.is_mariadb:
        return str(connection.value("SELECT @@global.gtid_binlog_state"))
    mode, executed = connection.query("SELECT @@gtid_mode, @@global.gtid_executed")[0]
    return str(executed) if mode == "ON" else None
