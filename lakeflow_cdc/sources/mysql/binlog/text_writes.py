"""Finds the tables that a write logged as text may have changed.

The log does not tell what its triggers and functions did, and the catalog hides those from a user who may only read.
But performance_schema lists each one that the server has loaded since it started.
"""

from contextlib import closing
from dataclasses import dataclass

from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.sources.mysql.binlog.log_search import History
from lakeflow_cdc.sources.mysql.checks import table
from lakeflow_cdc.sources.mysql.client.connection import Connect, Connection
from lakeflow_cdc.sources.mysql.ddl.statements import Reach, Statement
from lakeflow_cdc.sources.mysql.ddl.writes import StoredCode, Write
from lakeflow_cdc.sources.mysql.position.binlog_files import log_status
from lakeflow_cdc.sources.mysql.schema import catalog

_PROGRAMS = "performance_schema.events_statements_summary_by_program"


@dataclass(frozen=True)
class _Look:
    earliest: Position  # it was taken between these two
    latest: Position
    started: int  # the server, in seconds
    code: StoredCode | None  # None if the server does not tell


class TextWrites:
    def __init__(self, connect: Connect, history: History) -> None:
        self._connect, self._history = connect, history
        self._looks: dict[TableName, _Look] = {}  # by the table that was written

    def reach(self, statement: Statement, position: Position) -> tuple[Reach, ...]:
        write = statement.write
        if write and self._is_direct(write, statement.query.seconds, position):
            return ((write.table.database, write.table.table),)
        return statement.reach

    def _is_direct(self, write: Write, seconds: int, position: Position) -> bool:
        look = self._looks.get(write.table)
        if look is None or look.earliest <= position:
            self._looks = {name: one for name, one in self._looks.items() if one.earliest > position}
            with closing(self._connect()) as connection:
                look = self._looks[write.table] = _look(connection, write.table)
        if look.code is None or look.started > seconds or look.code.may_run_in(write):
            return False
        later = self._history.ddl_between(position, look.latest)
        removed = (one.removed_code for one in later if one.removed_code)
        return not any(one.redefines(write.table) for one in later) and not any(
            code.may_run_in(write) for code in removed
        )


def _look(connection: Connection, name: TableName) -> _Look:
    earliest = log_status(connection).position
    status = dict(
        connection.query("SHOW GLOBAL STATUS WHERE variable_name IN ('Uptime', 'Performance_schema_program_lost')")
    )
    now, lists = connection.query("SELECT UNIX_TIMESTAMP(), @@performance_schema")[0]
    tells = lists == "1" and status.get("Performance_schema_program_lost") == "0"
    # A view, and some engines, pass a write on to other tables.
    code = _stored_code(connection) if tells and catalog.engine(connection, name) in table.ENGINES else None
    return _Look(earliest, log_status(connection).position, int(now) - int(status["Uptime"]), code)


def _stored_code(connection: Connection) -> StoredCode | None:
    try:
        found = connection.query(f"SELECT object_type, object_schema, object_name FROM {_PROGRAMS}")
    except TableError:
        return None
    found += connection.query("SELECT 'VIEW', table_schema, table_name FROM information_schema.views")
    named = [(kind, TableName(database.lower(), name.lower())) for kind, database, name in found]
    return StoredCode(
        frozenset(name.database for kind, name in named if kind == "TRIGGER"),
        frozenset(name for kind, name in named if kind in ("VIEW", "FUNCTION")),
    )
