"""Finds the tables that a write may have changed, if a session logged it as text.

The log does not show what the write's triggers and functions did, and the catalog hides those from a user who may only
read. But performance_schema lists each trigger and function that the server has loaded since it started.
"""

from contextlib import closing
from dataclasses import dataclass

from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.sources.mysql.binlog.log_search import LogSearch
from lakeflow_cdc.sources.mysql.checks import table
from lakeflow_cdc.sources.mysql.client.connection import Connect, Connection
from lakeflow_cdc.sources.mysql.ddl.statements import Reach, Statement
from lakeflow_cdc.sources.mysql.ddl.writes import StoredCode, Write
from lakeflow_cdc.sources.mysql.position.binlog_files import log_status
from lakeflow_cdc.sources.mysql.schema import catalog

_PROGRAMS = "performance_schema.events_statements_summary_by_program"


@dataclass(frozen=True)
class _CodeSurvey:
    """The stored code that the server had loaded at one moment."""

    earliest: Position  # the server was asked at some moment between `earliest` and `latest`
    latest: Position
    started: int  # when the server started, in seconds
    code: StoredCode | None  # None if the server cannot list it


class TextWrites:
    """Narrows the gap for a write that was logged as text to one table, where no stored code can have run."""

    def __init__(self, connect: Connect, log_search: LogSearch) -> None:
        self._connect, self._log_search = connect, log_search
        self._surveys: dict[TableName, _CodeSurvey] = {}  # by the table that was written

    def reach(self, statement: Statement, position: Position) -> tuple[Reach, ...]:
        """Return the tables that the statement may have changed."""
        write = statement.write
        if write and self._is_direct(write, statement.query.seconds, position):
            return ((write.table.database, write.table.table),)
        return statement.reach

    def _is_direct(self, write: Write, seconds: int, position: Position) -> bool:
        """Return whether the write is certain to have changed only the table that it names."""
        survey = self._surveys.get(write.table)
        if survey is None or survey.earliest <= position:
            self._surveys = {name: cached for name, cached in self._surveys.items() if cached.earliest > position}
            with closing(self._connect()) as connection:
                survey = self._surveys[write.table] = _survey(connection, write.table)
        if survey.code is None or survey.started > seconds or survey.code.may_run_in(write):
            return False
        later = self._log_search.ddl_between(position, survey.latest)
        removed = (ddl.removed_code for ddl in later if ddl.removed_code)
        is_redefined = any(ddl.redefines(write.table) for ddl in later)
        return not is_redefined and not any(code.may_run_in(write) for code in removed)


def _survey(connection: Connection, name: TableName) -> _CodeSurvey:
    earliest = log_status(connection).position
    status = dict(
        connection.query("SHOW GLOBAL STATUS WHERE variable_name IN ('Uptime', 'Performance_schema_program_lost')")
    )
    now, has_performance_schema = connection.query("SELECT UNIX_TIMESTAMP(), @@performance_schema")[0]
    lists_all = has_performance_schema == "1" and status.get("Performance_schema_program_lost") == "0"
    # A view, and some engines, pass a write on to other tables.
    code = _stored_code(connection) if lists_all and catalog.engine(connection, name) in table.ENGINES else None
    return _CodeSurvey(earliest, log_status(connection).position, int(now) - int(status["Uptime"]), code)


def _stored_code(connection: Connection) -> StoredCode | None:
    try:
        programs = connection.query(f"SELECT object_type, object_schema, object_name FROM {_PROGRAMS}")
    except TableError:
        return None
    programs += connection.query("SELECT 'VIEW', table_schema, table_name FROM information_schema.views")
    named = [(kind, TableName(database.lower(), name.lower())) for kind, database, name in programs]
    return StoredCode(
        frozenset(name.database for kind, name in named if kind == "TRIGGER"),
        frozenset(name for kind, name in named if kind in ("VIEW", "FUNCTION")),
    )
