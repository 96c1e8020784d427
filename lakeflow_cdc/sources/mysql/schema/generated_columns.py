"""Which columns a generated column's expression uses.

A definition does not say how its expression is spelt. DDL has it in the dialect of its session. MySQL's catalog escapes
the whole text once more, and shows each byte of a name as a character. So every reading that makes sense counts.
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
    """In lower case. None if no reading makes sense."""
    known = {name.lower() for name in columns}
    found = [used for tokens in _readings(expression) if (used := _names(tokens, known)) is not None]
    return frozenset().union(*found) if found else None


def _readings(expression: str) -> Iterator[list[str]]:
    yield from (tokenize(expression, dialect, comments=False) for dialect in _DIALECTS)
    unescaped = re.sub(r"\\(.)", lambda found: _ESCAPES.get(found[1], found[1]), expression, flags=re.S)
    yield [_from_bytes(token) for token in tokenize(unescaped, comments=False)]


def _from_bytes(token: str) -> str:
    try:
        return token.translate(_LATIN1).encode("latin-1").decode()
    except UnicodeError:
        return token


def _names(tokens: list[str], known: Collection[str]) -> set[str] | None:
    """A word, or text in double quotes, counts if a column is called so. What can only be a name must be a column's."""
    used = set()
    for token, following in zip(tokens, [*tokens[1:], ""], strict=False):
        if token in _STRAY:
            return None
        if token[0] == "'" or (token.isascii() and token.isdigit()):
            continue
        if (name := unquote(token).lower()) in known and following != "(":
            used.add(name)
        elif (token[0] == "`" or not (token[0] == '"' or token.isascii())) and following not in (".", "("):
            return None
    return used
