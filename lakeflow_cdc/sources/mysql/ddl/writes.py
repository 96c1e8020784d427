"""Parses a write that a session logged as text, to decide whether it changed only the table that it names."""

from dataclasses import dataclass

from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.sources.mysql.ddl.context import LoggedQuery
from lakeflow_cdc.sources.mysql.ddl.tokens import unquote
from lakeflow_cdc.sources.mysql.ddl.words import NotUnderstoodError, Words

_MODIFIERS = ("LOW_PRIORITY", "HIGH_PRIORITY", "DELAYED", "QUICK", "IGNORE")


@dataclass(frozen=True)
class Write:
    """An INSERT, REPLACE, UPDATE or DELETE of a single table."""

    table: TableName
    mentions: frozenset[TableName]  # every table, view or function that its words could name, in lower case


@dataclass(frozen=True)
class StoredCode:
    """The triggers, views and functions that a write can set off without showing it. Names are in lower case."""

    databases_with_triggers: frozenset[str] = frozenset()
    views_and_functions: frozenset[TableName] = frozenset()
    whole_databases: frozenset[str] = frozenset()  # databases in which any name may be such code

    def may_run_in(self, write: Write) -> bool:
        return write.table.database.lower() in self.databases_with_triggers or any(
            name in self.views_and_functions or name.database in self.whole_databases for name in write.mentions
        )


def read_write(tokens: list[str], query: LoggedQuery) -> Write | None:
    """Parse a write. Return None unless it is an INSERT, REPLACE, UPDATE or DELETE of a single table."""
    try:
        table = _read_table(Words(tokens, query))
    except NotUnderstoodError:
        return None
    names = [unquote(token).lower() for token in tokens]
    mentions = {TableName((query.database or "").lower(), name) for name in names}
    mentions |= {TableName(names[at - 1], names[at + 1]) for at in range(1, len(tokens) - 1) if tokens[at] == "."}
    return Write(table, frozenset(mentions))


def _read_table(words: Words) -> TableName:
    verb = words.take_any("INSERT", "REPLACE", "UPDATE", "DELETE")
    while words.take_any(*_MODIFIERS):
        pass
    if verb in ("INSERT", "REPLACE"):
        words.take("INTO")
        return words.table()
    if verb is None or (verb == "DELETE" and not words.take("FROM")):
        raise NotUnderstoodError
    table, ends = words.table(), ("SET",) if verb == "UPDATE" else ("", "WHERE", "ORDER", "LIMIT")
    if words.take("AS") or words.peek() not in ends:
        words.name()
    if words.peek() not in ends:
        raise NotUnderstoodError
    return table
