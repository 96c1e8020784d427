"""Which tables a statement in the binlog may have changed. In doubt, the answer is more of them."""

from dataclasses import dataclass
from itertools import pairwise

from lakeflow_cdc.model.changes import reaches
from lakeflow_cdc.model.tables import TableName
from lakeflow_cdc.sources.mysql.binlog.queries import Query
from lakeflow_cdc.sources.mysql.tokens import tokenize, unquote

# A database and a table. None is any.
Reach = tuple[str | None, str | None]

_DDL_VERBS = {"CREATE", "ALTER", "DROP", "RENAME", "TRUNCATE"}
_HARMLESS_VERBS = {"GRANT", "REVOKE", "FLUSH", "ANALYZE", "OPTIMIZE", "SAVEPOINT", "RELEASE", "SET"}
_HARMLESS_OBJECTS = {"USER", "ROLE", "VIEW", "TRIGGER", "PROCEDURE", "FUNCTION", "EVENT", "TABLESPACE", "SERVER"}
_HARMLESS_OBJECTS |= {"TEMPORARY", "INSTANCE", "LIBRARY", "REFERENCE", "SEQUENCE", "PACKAGE"}
_OBJECTS = _HARMLESS_OBJECTS | {"TABLE", "TABLES", "INDEX", "DATABASE", "SCHEMA"}
_BEFORE_A_NAME = {"IF", "NOT", "EXISTS", "TO", "AS"}
_PARTS_OF_A_TABLE = {"COLUMN", "INDEX", "KEY"}


@dataclass(frozen=True)
class Statement:
    summary: str  # the leading keywords alone, since the rest may hold values
    is_ddl: bool
    reach: tuple[Reach, ...]  # whose rows it may have changed
    redefined: tuple[Reach, ...] = ()  # whose definition it may have changed or removed
    reveals: tuple[Reach, ...] = ()  # which it may have made, or made readable

    def redefines(self, name: TableName) -> bool:
        return any(reaches(database, table, name) for database, table in self.redefined)


def read_statement(query: Query) -> Statement:
    tokens, database = tokenize(query.sql, query.backslash_escapes), query.database
    words = [token.upper() for token in tokens]
    if words[:2] == ["SET", "STATEMENT"] and "FOR" in words:  # MariaDB's settings for one statement
        tokens, words = tokens[words.index("FOR") + 1 :], words[words.index("FOR") + 1 :]
    verb = words[0] if words else "SET"
    if verb in _HARMLESS_VERBS:
        return Statement(verb, True, (), reveals=((None, None),) if verb == "GRANT" else ())
    if verb in _DDL_VERBS:
        kind = "TABLE" if verb == "TRUNCATE" else next((word for word in words if word in _OBJECTS), "")
        replaces = words[1:3] == ["OR", "REPLACE"]
        starts = _name_starts(words, "DROP" if replaces and kind in ("DATABASE", "SCHEMA") else verb, kind)
        if starts is not None:
            names = tuple(_name(tokens, words, start, database) for start in starts)
            if kind in ("DATABASE", "SCHEMA"):
                names = tuple((name, None) for _, name in names)
            if (verb, kind) == ("CREATE", "TABLE") and not replaces:  # with IF NOT EXISTS it may have done nothing
                return Statement("CREATE TABLE", True, (), reveals=names)
            return Statement(f"{verb} {kind}", True, names, names)
    # It may also have fired triggers, so it counts for every table of each database that it could be naming.
    named = {unquote(token) for token, following in pairwise(tokens) if following == "."} | {database}
    reach: tuple[Reach, ...] = tuple((name, None) for name in sorted(filter(None, named))) or ((None, None),)
    return Statement(verb, False, reach, reach if verb in _DDL_VERBS else ())


def _name_starts(words: list[str], verb: str, kind: str) -> list[int] | None:
    """Where the names of what DDL changes begin. None if the statement is not understood."""
    if kind in _HARMLESS_OBJECTS or (kind in ("DATABASE", "SCHEMA") and verb != "DROP"):
        return []
    if kind == "INDEX":
        return [words.index("ON") + 1] if "ON" in words else None
    if not kind:
        return None
    first = 1 if verb == "TRUNCATE" and words[1:2] != ["TABLE"] else words.index(kind) + 1
    later = list(enumerate(words[first:-1], start=first + 1))
    if verb in ("DROP", "RENAME"):
        return [first, *(after for after, word in later if word in (",", "TO"))]
    if verb == "ALTER":  # RENAME TO another table, and EXCHANGE PARTITION WITH TABLE
        renames = (after for after, word in later if word == "RENAME" and words[after] not in _PARTS_OF_A_TABLE)
        return [first, *renames, *(after for after, word in later if word == "TABLE")]
    return [first]


def _name(tokens: list[str], words: list[str], at: int, database: str | None) -> Reach:
    while at < len(words) and words[at] in _BEFORE_A_NAME:
        at += 1
    if at >= len(tokens):
        return None, None
    if tokens[at + 1 : at + 2] == ["."] and at + 2 < len(tokens):
        return unquote(tokens[at]), unquote(tokens[at + 2])
    return database, unquote(tokens[at])
