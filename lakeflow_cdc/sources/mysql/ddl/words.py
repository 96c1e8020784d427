"""Reads a statement's tokens one after another."""

import re
from collections.abc import Container, Iterator

from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.sources.mysql.ddl.context import LoggedQuery
from lakeflow_cdc.sources.mysql.ddl.tokens import unquote

_ESCAPES = {"0": "\0", "b": "\b", "n": "\n", "r": "\r", "t": "\t", "Z": "\x1a", "%": r"\%", "_": r"\_"}


class NotUnderstoodError(Exception):
    """The parser cannot be certain what a statement did. The tables that it names get a gap."""


class Words:
    """A cursor over tokens. It is true while tokens remain. A method raises NotUnderstoodError on a wrong token."""

    def __init__(self, tokens: list[str], query: LoggedQuery) -> None:
        self._tokens, self.query, self._at = tokens, query, 0

    def __bool__(self) -> bool:
        return self._at < len(self._tokens)

    def peek(self, ahead: int = 0) -> str:
        """Return a coming token in capitals. A quoted token keeps its quotes, so it is never taken for a keyword."""
        token = self._tokens[self._at + ahead] if self._at + ahead < len(self._tokens) else ""
        return token.upper() if token.isascii() else token

    def take(self, phrase: str) -> bool:
        """Consume the phrase if it comes next, and return whether it did."""
        words = phrase.split()
        matches = all(self.peek(ahead) == word for ahead, word in enumerate(words))
        self._at += len(words) * matches
        return matches

    def take_any(self, *phrases: str) -> str | None:
        """Consume and return the first of the phrases that comes next, if any does."""
        return next((phrase for phrase in phrases if self.take(phrase)), None)

    def need(self, phrase: str) -> None:
        if not self.take(phrase):
            raise NotUnderstoodError

    def end(self) -> None:
        """Require that no token remains."""
        if self:
            raise NotUnderstoodError

    def token(self) -> str:
        if not self:
            raise NotUnderstoodError
        self._at += 1
        return self._tokens[self._at - 1]

    def rest(self) -> list[str]:
        """Consume the remaining tokens, and return them in capitals."""
        return [self.token().upper() for _ in iter(self.__bool__, False)]

    @property
    def at_string(self) -> bool:
        return self.peek()[:1] == "'" or (self.peek()[:1] == '"' and not self.query.dialect.ansi_quotes)

    def string(self) -> str:
        """Consume a string, and return its value. Adjacent strings are joined."""
        if not self.at_string or len(self.peek()) < 2:
            raise NotUnderstoodError
        token = self.token()
        escape = r"|\\(.)" * self.query.dialect.backslash_escapes
        text = re.sub(
            token[0] * 2 + escape,
            lambda match: token[0] if match[0][0] != "\\" else _ESCAPES.get(match[1], match[1]),
            token[1:-1],
            flags=re.S,
        )
        return text + (self.string() if self.at_string else "")

    def name(self) -> str:
        if self.at_string or not re.fullmatch(r'[\w$\x80-\U0010ffff]+|[`"].+[`"]', self.peek(), re.S):
            raise NotUnderstoodError
        return unquote(self.token())

    def setting(self) -> str:
        """Consume a setting's value, which is a name or a string, and return it in lower case."""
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
        """Consume a pair of brackets, and return the tokens between them."""
        self.need("(")
        inner = self.until({")"})
        self.need(")")
        return inner

    def until(self, ends: Container[str]) -> "Words":
        """Consume and return the tokens before the first of `ends` outside any brackets, or all that remain."""
        start, depth = self._at, 0
        while self and (depth or self.peek() not in ends):
            depth += {"(": 1, ")": -1}.get(self.token(), 0)
        return Words(self._tokens[start : self._at], self.query)

    def before(self, *phrases: str) -> "Words":
        """Consume and return the tokens before the first of the phrases outside any brackets, or all that remain."""
        start = self._at
        while self:
            self.until({phrase.split()[0] for phrase in phrases})
            if next_phrase := self.take_any(*phrases):
                self._at -= len(next_phrase.split())
                break
            self._at += bool(self)
        return Words(self._tokens[start : self._at], self.query)

    def items(self) -> Iterator["Words"]:
        """Consume a comma-separated list, and yield the tokens of each item."""
        while self:
            yield self.until({","})
            self.take(",")

    def text(self) -> str:
        return " ".join(self._tokens)
