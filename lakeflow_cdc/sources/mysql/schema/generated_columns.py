"""Finds the columns that a generated column's expression uses.

A definition does not record how its expression is spelt. DDL has the expression in the dialect of its session. MySQL's
catalog escapes the whole text once more, and shows each byte of a name as a character. So the expression is parsed in
every way, and each parse that makes sense counts.
"""

import re
from collections.abc import Collection, Iterator
from functools import lru_cache

from lakeflow_cdc.sources.mysql.ddl.tokens import Dialect, tokenize, unquote

_DIALECTS = (Dialect(), Dialect(ansi_quotes=True), Dialect(backslash_escapes=False))
_ESCAPES = {"0": "\0", "n": "\n", "r": "\r", "Z": "\x1a"}
_STRAY = {"'", '"', "`", "\\", "#"}
_LATIN1 = {ord(bytes([byte]).decode("cp1252", "ignore") or chr(byte)): byte for byte in range(0x80, 0xA0)}


@lru_cache(maxsize=4096)
def columns_used(expression: str, columns: tuple[str, ...]) -> frozenset[str] | None:
    """Return the lower-case names of the columns that the expression uses, or None if no parse makes sense."""
    lowered = {name.lower() for name in columns}
    name_sets = [used for tokens in _readings(expression) if (used := _names(tokens, lowered)) is not None]
    return frozenset().union(*name_sets) if name_sets else None


def _readings(expression: str) -> Iterator[list[str]]:
    yield from (tokenize(expression, dialect, comments=False) for dialect in _DIALECTS)
    unescaped = re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[1]), expression, flags=re.S)
    yield [_from_bytes(token) for token in tokenize(unescaped, comments=False)]


def _from_bytes(token: str) -> str:
    try:
        return token.translate(_LATIN1).encode("latin-1").decode()
    except UnicodeError:
        return token


def _names(tokens: list[str], columns: Collection[str]) -> set[str] | None:
    """Return the columns that the tokens name, or None if a token that can only be a name matches no column.

    A bare word, or text in double quotes, counts if a column has that name.
    """
    used = set()
    for token, following in zip(tokens, [*tokens[1:], ""], strict=False):
        if token in _STRAY:
            return None
        if token[0] == "'" or (token.isascii() and token.isdigit()):
            continue
        if (name := unquote(token).lower()) in columns and following != "(":
            used.add(name)
        elif (token[0] == "`" or not (token[0] == '"' or token.isascii())) and following not in (".", "("):
            return None
    return used
