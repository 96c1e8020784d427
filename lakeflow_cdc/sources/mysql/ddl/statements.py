"""Finds which tables a statement in the binlog may have changed. In doubt, the answer includes more tables."""

from dataclasses import dataclass, replace
from itertools import pairwise

from lakeflow_cdc.model.log.segment import reaches
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.sources.mysql.binlog.table_errors import cause_for_table
from lakeflow_cdc.sources.mysql.ddl.context import LoggedQuery
from lakeflow_cdc.sources.mysql.ddl.forms import Alter, CopyingTrigger, Form, Truncate, read_form
from lakeflow_cdc.sources.mysql.ddl.tokens import tokenize, unquote
from lakeflow_cdc.sources.mysql.ddl.words import Words
from lakeflow_cdc.sources.mysql.ddl.writes import StoredCode, Write, read_write

# A database and a table. None stands for any.
Reach = tuple[str | None, str | None]

_DDL_VERBS = {"CREATE", "ALTER", "DROP", "RENAME", "TRUNCATE", "REPAIR"}
_HARMLESS_VERBS = {"GRANT", "REVOKE", "FLUSH", "ANALYZE", "OPTIMIZE", "SAVEPOINT", "RELEASE", "SET"}
_HARMLESS_OBJECTS = {"USER", "ROLE", "VIEW", "TRIGGER", "PROCEDURE", "FUNCTION", "EVENT", "TABLESPACE", "SERVER"}
_HARMLESS_OBJECTS |= {"TEMPORARY", "INSTANCE", "LIBRARY", "REFERENCE", "SEQUENCE", "PACKAGE"}
_OBJECTS = _HARMLESS_OBJECTS | {"TABLE", "TABLES", "INDEX", "DATABASE", "SCHEMA"}
_BEFORE_A_NAME = {"IF", "NOT", "EXISTS", "TO", "AS", "="}
_CODE = {"TRIGGER", "FUNCTION", "VIEW"}
_TIMEOUTS = {"LOCK_WAIT_TIMEOUT", "INNODB_LOCK_WAIT_TIMEOUT", "MAX_STATEMENT_TIME"}
_PARTS_OF_A_TABLE = {"COLUMN", "INDEX", "KEY"}


@dataclass(frozen=True)
class Statement:
    """A logged statement, with the tables that it may affect."""

    query: LoggedQuery
    summary: str  # the leading keywords alone, since the rest may hold values
    is_ddl: bool
    reach: tuple[Reach, ...]  # the tables whose rows it may have changed
    redefined: tuple[Reach, ...] = ()  # the tables whose definitions it may have changed or removed
    reveals: tuple[Reach, ...] = ()  # the tables that it may have created, or made readable
    form: Form | None = None  # the parsed statement, if it is understood
    failure: str | None = None  # an error that kept it from being understood
    removed_code: StoredCode | None = None  # the stored code that it drops or replaces
    write: Write | None = None  # set if it is a write that names a single table

    def touches(self, name: TableName) -> bool:
        return any(reaches(database, table, name) for database, table in self.reach)

    def redefines(self, name: TableName) -> bool:
        return any(reaches(database, table, name) for database, table in self.redefined)

    @property
    def repartitioned(self) -> TableName | None:
        """The table whose partitions it changes or empties."""
        return self.form.table if isinstance(self.form, Alter) and self.form.clauses.repartition else None

    @property
    def misplaced(self) -> TableName | None:
        """The table in which it may put rows into the wrong partition."""
        return self.form.table if isinstance(self.form, Alter) and self.form.clauses.may_misplace else None


def read_statement(query: LoggedQuery) -> Statement:
    tokens = tokenize(query.sql, query.dialect)
    while tokens[-1:] == [";"]:
        tokens.pop()
    words = [token.upper() for token in tokens]
    if words[:2] == ["SET", "STATEMENT"] and "FOR" in words:  # MariaDB's settings for one statement
        end = words.index("FOR")
        settings = {word for word, following in pairwise(words[:end]) if following == "="}
        tokens, words = tokens[end + 1 :], words[end + 1 :]
        query = replace(query, complete=query.complete and (settings <= _TIMEOUTS or words[:1] == ["TRUNCATE"]))
    verb = words[0] if words else "SET"
    if verb in _HARMLESS_VERBS:
        return Statement(query, verb, True, (), reveals=((None, None),) if verb == "GRANT" else ())
    if verb in _DDL_VERBS and (statement := _read_ddl(query, tokens, words)):
        return statement
    # The statement may also have fired triggers, so it counts for every table of each database that it could be naming.
    named = {_spelt(token, query) for token, following in pairwise(tokens) if following == "."} | {query.database}
    named |= set(query.opened or ())
    reach: tuple[Reach, ...] = tuple((name, None) for name in sorted(filter(None, named))) or ((None, None),)
    is_ddl = verb in _DDL_VERBS
    return Statement(query, verb, is_ddl, reach, reach if is_ddl else (), write=read_write(tokens, query))


def _read_ddl(query: LoggedQuery, tokens: list[str], words: list[str]) -> Statement | None:
    """Return the statement, or None if not even the names in it can be found."""
    verb, replaces = words[0], words[1:3] == ["OR", "REPLACE"]
    kind = "TABLE" if verb == "TRUNCATE" else next((word for word in words if word in _OBJECTS), "")
    is_database = kind in ("DATABASE", "SCHEMA")
    starts = _name_starts(words, "DROP" if replaces and is_database else verb, kind)
    if starts is None:
        return None
    names = tuple(_name(tokens, words, start, query) for start in starts)
    names = tuple((name, None) for _, name in names) if is_database else names
    (form, failure), summary = _form(tokens, query), f"{verb} {kind}"
    if summary == "CREATE TABLE":
        if_missing = words[starts[0] :][:3] == ["IF", "NOT", "EXISTS"]  # the statement may then have done nothing
        reach = () if if_missing else names
        return Statement(query, summary, True, reach, reach, names, form, failure)
    if isinstance(form, CopyingTrigger):
        return Statement(query, summary, True, ((form.table.database, form.table.table),), form=form)
    keeps = isinstance(form, Truncate) or (isinstance(form, Alter) and not form.clauses.redefine) or verb == "REPAIR"
    removed = _removed_code(query, tokens, words, kind) if verb != "CREATE" or replaces else None
    return Statement(query, summary, True, names, () if keeps else names, (), form, failure, removed)


def _removed_code(query: LoggedQuery, tokens: list[str], words: list[str], kind: str) -> StoredCode | None:
    is_database = kind in ("DATABASE", "SCHEMA") and words[0] != "ALTER"
    if not (is_database or kind in _CODE):
        return None
    listed = (at + 1 for at, word in enumerate(words) if word == "," and words[0] == "DROP")
    objects = (_name(tokens, words, start, query) for start in (words.index(kind) + 1, *listed))
    names = frozenset(TableName((database or "").lower(), (name or "").lower()) for database, name in objects)
    if is_database:
        return StoredCode(whole_databases=frozenset(name.table for name in names))
    if kind == "TRIGGER":
        return StoredCode(databases_with_triggers=frozenset(name.database for name in names))
    return StoredCode(views_and_functions=names)


def _form(tokens: list[str], query: LoggedQuery) -> tuple[Form | None, str | None]:
    """Return the parsed form, and the cause if parsing failed with an unexpected error."""
    try:
        return read_form(Words(tokens, query)), None
    except Exception as error:
        return None, cause_for_table(error)


def _name_starts(words: list[str], verb: str, kind: str) -> list[int] | None:
    """Return the token index of each name that the DDL changes, or None if the statement is not understood."""
    if kind in _HARMLESS_OBJECTS or (kind in ("DATABASE", "SCHEMA") and verb != "DROP"):
        return []
    if kind == "INDEX":
        return [words.index("ON") + 1] if "ON" in words else None
    if not kind:
        return None
    first = 1 if verb == "TRUNCATE" and words[1:2] != ["TABLE"] else words.index(kind) + 1
    later = list(enumerate(words[first:-1], start=first + 1))
    if verb in ("DROP", "RENAME", "REPAIR"):
        return [first, *(after for after, word in later if word in (",", "TO"))]
    if verb == "ALTER":  # RENAME TO another table, and EXCHANGE PARTITION WITH TABLE
        renames = (after for after, word in later if word == "RENAME" and words[after] not in _PARTS_OF_A_TABLE)
        return [first, *renames, *(after for after, word in later if word == "TABLE")]
    return [first]


def _name(tokens: list[str], words: list[str], at: int, query: LoggedQuery) -> Reach:
    while at < len(words) and words[at] in _BEFORE_A_NAME:
        at += 1
    if at >= len(tokens):
        return None, None
    if tokens[at + 1 : at + 2] == ["."] and at + 2 < len(tokens):
        return _spelt(tokens[at], query), _spelt(tokens[at + 2], query)
    at += tokens[at] == "." and at + 1 < len(tokens)  # MariaDB allows `.table`
    return query.database, _spelt(tokens[at], query)


def _spelt(token: str, query: LoggedQuery) -> str:
    """Return a name as the server stores it."""
    return unquote(token).lower() if query.folds_names else unquote(token)
