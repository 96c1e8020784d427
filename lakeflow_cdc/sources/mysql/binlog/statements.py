"""Which tables a statement in the binlog may have changed. In doubt, the answer is more of them."""

import re
from dataclasses import dataclass
from itertools import pairwise

# A database and a table. None is any.
Reach = tuple[str | None, str | None]

# The text of a versioned comment is run, so only its brackets are dropped.
_SKIPPED = r"/\*!\d*|\*/|/\*.*?\*/|(?:--\s|\#)[^\n]*"
_STRINGS = {True: r"'(?:[^'\\]|\\.)*'" + r'|"(?:[^"\\]|\\.|"")*"', False: r"'[^']*'" + r'|"(?:[^"]|"")*"'}
_OTHERS = r"`(?:[^`]|``)*`|[\w$\x80-\U0010ffff]+|\S"
_TOKENS = {escapes: re.compile(f"{_SKIPPED}|({strings}|{_OTHERS})", re.S) for escapes, strings in _STRINGS.items()}
_HARMLESS_VERBS = {"GRANT", "REVOKE", "FLUSH", "ANALYZE", "OPTIMIZE", "SAVEPOINT", "RELEASE", "SET"}
_HARMLESS_OBJECTS = {"USER", "ROLE", "VIEW", "TRIGGER", "PROCEDURE", "FUNCTION", "EVENT", "TABLESPACE", "SERVER"}
_HARMLESS_OBJECTS |= {"TEMPORARY", "INSTANCE", "LIBRARY", "REFERENCE"}
_OBJECTS = _HARMLESS_OBJECTS | {"TABLE", "TABLES", "INDEX", "DATABASE", "SCHEMA"}
_BEFORE_A_NAME = {"IF", "NOT", "EXISTS", "TO", "AS"}
_PARTS_OF_A_TABLE = {"COLUMN", "INDEX", "KEY"}


@dataclass(frozen=True)
class Statement:
    summary: str  # the leading keywords alone, since the rest may hold values
    is_ddl: bool
    reach: tuple[Reach, ...]


def read_statement(sql: str, database: str | None, backslash_escapes: bool = True) -> Statement:
    tokens = [token for token in _TOKENS[backslash_escapes].findall(sql) if token]
    words = [token.upper() for token in tokens]
    verb = words[0] if words else "SET"
    if verb in _HARMLESS_VERBS:
        return Statement(verb, True, ())
    if verb in ("CREATE", "ALTER", "DROP", "RENAME", "TRUNCATE"):
        kind = "TABLE" if verb == "TRUNCATE" else next((word for word in words if word in _OBJECTS), "")
        starts = _name_starts(words, verb, kind)
        if starts is not None:
            names = [_name(tokens, words, start, database) for start in starts]
            if kind in ("DATABASE", "SCHEMA"):
                names = [(name, None) for _, name in names]
            return Statement(f"{verb} {kind}", True, tuple(names))
    # It may also have fired triggers, so it counts for every table of each database that it could be naming.
    named = {_unquote(token) for token, following in pairwise(tokens) if following == "."} | {database}
    reach = tuple((name, None) for name in sorted(filter(None, named)))
    return Statement(verb, False, reach or ((None, None),))


def _name_starts(words: list[str], verb: str, kind: str) -> list[int] | None:
    """Where the names of what DDL changes begin. None if the statement is not understood."""
    if kind in _HARMLESS_OBJECTS or (kind in ("DATABASE", "SCHEMA") and verb != "DROP"):
        return []
    if (verb, kind) == ("CREATE", "TABLE"):  # with IF NOT EXISTS it is logged even where it does nothing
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
        return _unquote(tokens[at]), _unquote(tokens[at + 2])
    return database, _unquote(tokens[at])


def _unquote(token: str) -> str:
    return token[1:-1].replace(token[0] * 2, token[0]) if token[0] in '`"' else token
