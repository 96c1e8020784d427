"""Splits SQL into words, names, strings and signs, as the server does."""

import re

# The text of a versioned comment is run, so only its brackets are dropped.
_SKIPPED = r"/\*M?!\d*|\*/|/\*.*?\*/|(?:--\s|\#)[^\n]*"
_STRINGS = {True: r"'(?:[^'\\]|\\.)*'" + r'|"(?:[^"\\]|\\.|"")*"', False: r"'[^']*'" + r'|"(?:[^"]|"")*"'}
_OTHERS = r"`(?:[^`]|``)*`|[\w$\x80-\U0010ffff]+|\S"
_TOKENS = {escapes: re.compile(f"{_SKIPPED}|({strings}|{_OTHERS})", re.S) for escapes, strings in _STRINGS.items()}


def tokenize(sql: str, backslash_escapes: bool = True) -> list[str]:
    return [token for token in _TOKENS[backslash_escapes].findall(sql) if token]


def unquote(token: str) -> str:
    return token[1:-1].replace(token[0] * 2, token[0]) if token[0] in '`"' else token
