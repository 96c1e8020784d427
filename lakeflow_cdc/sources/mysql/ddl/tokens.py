"""Splits SQL into words, names, strings and signs, as the server does."""

import re
from dataclasses import dataclass
from functools import cache

_OTHERS = r"`(?:[^`]|``)*`|[\w$\x80-\U0010ffff]+|\S"


@dataclass(frozen=True)
class Dialect:
    """The settings that change how SQL is split into tokens."""

    backslash_escapes: bool = True
    ansi_quotes: bool = False
    mariadb: bool = True


@cache
def _pattern(dialect: Dialect, comments: bool) -> re.Pattern[str]:
    def quoted(mark: str, escapes: bool) -> str:
        return rf"{mark}(?:[^{mark}\\]|\\.|{mark * 2})*{mark}" if escapes else f"{mark}(?:[^{mark}]|{mark * 2})*{mark}"

    # The text of a versioned comment is run, so only its brackets are dropped. The server logs one that it did not
    # run as a plain comment.
    skipped = rf"/\*{'M?' * dialect.mariadb}!\d{{0,6}}|\*/|/\*.*?\*/|(?:--(?=\s|$)|\#)[^\n]*"
    single, double = quoted("'", dialect.backslash_escapes), dialect.backslash_escapes and not dialect.ansi_quotes
    kept = f"({single}|{quoted(chr(34), double)}|{_OTHERS})"
    return re.compile(f"{skipped}|{kept}" if comments else kept, re.S)


def tokenize(sql: str, dialect: Dialect = Dialect(), comments: bool = True) -> list[str]:  # it is frozen
    """Return the tokens, without comments. `comments` says whether the text can have any."""
    return [token for token in _pattern(dialect, comments).findall(sql) if token]


def unquote(token: str) -> str:
    return token[1:-1].replace(token[0] * 2, token[0]) if token[0] in '`"' else token
