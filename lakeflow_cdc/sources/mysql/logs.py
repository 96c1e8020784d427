"""What the server says about its binlog files."""

from dataclasses import dataclass

from lakeflow_cdc.model.errors import SourceError
from lakeflow_cdc.model.position import Position
from lakeflow_cdc.sources.mysql.connection import Connection

FIRST_OFFSET = 4  # after a file's magic number


@dataclass(frozen=True)
class LogStatus:
    position: Position
    only_databases: tuple[str, ...]  # binlog_do_db
    ignored_databases: tuple[str, ...]


def file_number(name: str) -> int:
    return int(name.rpartition(".")[2])


def log_status(connection: Connection) -> LogStatus:
    # The statement was renamed in 8.2, and its old name is gone from 8.4.
    renamed = connection.version >= (8, 2) and not connection.is_mariadb
    rows = connection.query("SHOW BINARY LOG STATUS" if renamed else "SHOW MASTER STATUS")
    if not rows:
        raise SourceError(f"MySQL at {connection.address} keeps no binlog. Start it with `log_bin` set.")
    name, offset, *filters = rows[0][:4]
    only, ignored = (tuple(filter(None, text.split(","))) for text in filters)
    return LogStatus(Position(file_number(name), int(offset)), only, ignored)


def log_files(connection: Connection) -> dict[int, str]:
    return {file_number(row[0]): row[0] for row in connection.query("SHOW BINARY LOGS")}
