"""Reads a statement's tokens one after another."""

import re
from collections.abc import Container, Iterator

from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.sources.mysql.ddl.context import Query
from lakeflow_cdc.sources.mysql.ddl.tokens import unquote

_ESCAPES = {"0": "\0", "b": "\b", "n": "\n", "r": "\r", "t": "\t", "Z": "\x1a", "%": r"\%", "_": r"\_"}


class NotUnderstoodError(Exception):
    pass


class Words:
    def __init__(self, tokens: list[str], query: Query) -> None:
        self._tokens, self.query, self._at = tokens, query, 0

    def __bool__(self) -> bool:
        return self._at < len(self._tokens)

    def peek(self, ahead: int = 0) -> str:
        """In capitals. A quoted token keeps its quotes, so it is never taken for a keyword."""
        token = self._tokens[self._at + ahead] if self._at + ahead < len(self._tokens) else ""
        return token.upper() if token.isascii() else token

    def take(self, phrase: str) -> bool:
        words = phrase.split()
        found = all(self.peek(ahead) == word for ahead, word in enumerate(words))
        self._at += len(words) * found
        return found

    def take_any(self, *phrases: str) -> str | None:
        return next((phrase for phrase in phrases if self.take(phrase)), None)

    def need(self, phrase: str) -> None:
        if not self.take(phrase):
            raise NotUnderstoodError

    def end(self) -> None:
        if self:
            raise NotUnderstoodError

    def token(self) -> str:
        if not self:
            raise NotUnderstoodError
        self._at += 1
        return self._tokens[self._at - 1]

    def rest(self) -> list[str]:
        return [self.token().upper() for _ in iter(self.__bool__, False)]

    @property
    def at_string(self) -> bool:
        return self.peek()[:1] == "'" or (self.peek()[:1] == '"' and not self.query.dialect.ansi_quotes)

    def string(self) -> str:
        """Strings that follow each other are one."""
        if not self.at_string or len(self.peek()) < 2:
            raise NotUnderstoodError
        token = self.token()
        escape = r"|\\(.)" * self.query.dialect.backslash_escapes
        text = re.sub(
            token[0] * 2 + escape,
            lambda found: token[0] if found[0][0] != "\\" else _ESCAPES.get(found[1], found[1]),
            token[1:-1],
            flags=re.S,
        )
        return text + (self.string() if self.at_string else "")

    def name(self) -> str:
        if self.at_string or not re.fullmatch(r'[\w$\x80-\U0010ffff]+|[`"].+[`"]', self.peek(), re.S):
            raise NotUnderstoodError
        return unquote(self.token())

    def setting(self) -> str:
        """A name that may be written as a string, in lower case."""
        self.take("=")
        return (self.string() if self.at_string else self.name()).lower()

    def number(self) -> int:
        if not re.fullmatch("[0-9]+", self.peek()):
            raise NotUnderstoodError
        return int(self.token())

    def table(self, database: str | None = None) -> TableName:
        parts = [self.name()]
        parts = [*parts, self.name()] if self.take(".") else [database or self.query.database or "", *parts]
        if not parts[0]:
            raise NotUnderstoodError
        return TableName(*(part.lower() if self.query.folds_names else part for part in parts))

    def group(self) -> "Words":
        """What stands between two brackets."""
        self.need("(")
        inner = self.until({")"})
        self.need(")")
        return inner

    def until(self, ends: Container[str]) -> "Words":
        """Up to one of those tokens outside any brackets, or to the end."""
        start, depth = self._at, 0
        while self and (depth or self.peek() not in ends):
            depth += {"(": 1, ")": -1}.get(self.token(), 0)
        return Words(self._tokens[start : self._at], self.query)

    def before(self, *phrases: str) -> "Words":
        """Up to one of those phrases outside any brackets, or to the end."""
        start = self._at
        while self:
            self.until({phrase.split()[0] for phrase in phrases})
            if found := self.take_any(*phrases):
                self._at -= len(found.split())
                break
            self._at += bool(self)
        return Words(self._tokens[start : self._at], self.query)

    def items(self) -> Iterator["Words"]:
        while self:
            yield self.until({","})
            self.take(",")

    def text(self) -> str:
        return " ".join(self._tokens)
