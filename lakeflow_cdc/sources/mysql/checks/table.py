"""Checks whether a table can be replicated, and warns of what replicating it costs."""

from collections.abc import Iterable, Iterator

from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.problems import Problem
from lakeflow_cdc.model.schema.table import TableSchema
from lakeflow_cdc.sources.mysql.client.connection import Connection
from lakeflow_cdc.sources.mysql.position.binlog_files import log_status
from lakeflow_cdc.sources.mysql.schema.catalog import VERSIONED
from lakeflow_cdc.sources.mysql.schema.definition import MySqlTable, quote_table
from lakeflow_cdc.sources.mysql.schema.keys import MySqlKey

TRANSACTIONAL = "InnoDB"
INSERTS_CONCURRENTLY = {"MyISAM", "Aria", "ARCHIVE", "CSV"}
# Any other engine keeps its rows elsewhere or nowhere, so the binlog and a SELECT need not agree.
ENGINES = {TRANSACTIONAL, "MEMORY", *INSERTS_CONCURRENTLY}


def require_full_log(table: MySqlTable) -> None:
    """Raise TableError if the table's binlog may differ from what a SELECT shows."""
    if table.engine == VERSIONED:
        raise TableError("It is system-versioned, and its binlog holds rows that SELECT hides. Exclude the table.")
    if table.engine not in ENGINES:
        raise TableError(
            f"It uses the {table.engine} engine, whose rows can differ from what the binlog says. "
            f"Run `ALTER TABLE {quote_table(table.name)} ENGINE = InnoDB`, or exclude the table."
        )


def require_logged(connection: Connection, names: Iterable[TableName]) -> None:
    """Raise TableError unless the binlog has the changes of these tables, under exactly these names.

    The first name is the table to replicate. The rest are its ancestors, whose changes cascade into it.
    """
    status = log_status(connection)
    for index, name in enumerate(names):
        if status.leaves_out(name.database):
            whose = f"the changes to {name}, which cascade into it" if index else "its changes"
            raise TableError(
                f"The server's binlog leaves out the database {name.database}, and so {whose}. "
                "Change `binlog-do-db` or `binlog-ignore-db` in my.cnf and restart, or exclude the table."
            )
        if str(name) != str(name).lower() and connection.value("SELECT @@lower_case_table_names") == "2":
            raise TableError(
                f"With lower_case_table_names=2 the binlog may spell {name} in another case, which is not supported. "
                "Give it a name in lower case, or exclude it."
            )


def warnings(table: MySqlTable, key: MySqlKey, schema: TableSchema) -> Iterator[Problem]:
    def warning(cause: str, fix: str) -> Problem:
        return Problem("warning", f"{table.name} {cause}", fix)

    whole = "One task copies it in one piece, from a moment with no write to it, and starts over after a crash."
    if not key.parts:
        yield warning(
            f"has no key, so it lands as a multiset. {whole} Each batch looks for its rows by all their columns.",
            "If it is large or busy, add a primary key, or name its columns with a rule's `key`.",
        )
    elif schema.is_read_whole(table.name):
        yield warning(f"has a foreign key that cascades within it. {whole}", "Nothing, unless that copy is too slow.")
    elif key.index is None:
        yield warning("has no index that leads with its key, so one task copies it in one piece.", "Add such an index.")
    if not key.unique:
        yield warning(
            "has no unique index on its key. Each batch checks its keys in the lake, and a duplicate stops the table.",
            f"Add a unique index on {', '.join(key.names)}.",
        )
    if table.engine != TRANSACTIONAL:
        yield warning(
            f"uses {table.engine}, where any SELECT holds up writers. The copy does so for one chunk at a time.",
            "Convert it to InnoDB, or lower `snapshot.chunk_rows`.",
        )
