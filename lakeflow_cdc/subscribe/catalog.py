"""The definitions that capture has stored last, for what a message does not itself tell."""

from collections.abc import Callable
from functools import cached_property

from lakeflow_cdc.model.log.children import Children
from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.schema.source_types import Declared
from lakeflow_cdc.sources.protocol import ChangeSource
from lakeflow_cdc.topic.cluster import TIMEOUT_SECONDS
from lakeflow_cdc.topic.messages import captured_since
from lakeflow_cdc.topic.positions import Positions
from lakeflow_cdc.waiting import wait_until


class _Stored:
    def __init__(self, source: ChangeSource, positions: Positions) -> None:
        self._source, self.checkpoint, self.definitions = source, positions.checkpoint, positions.definitions
        self._declared: dict[TableName, Declared] = {}

    def is_before(self, position: Position) -> bool:
        return not self.checkpoint or self.checkpoint.after < position

    def declared(self, name: TableName) -> Declared:
        if name not in self._declared and name in self.definitions:
            self._declared[name] = self._source.declared_in(self.definitions[name])
        return self._declared.get(name, Declared())

    @cached_property
    def children(self) -> Children:
        return Children(key for text in self.definitions.values() for key in self._source.foreign_keys_in(text))


class Catalog:
    def __init__(self, source: ChangeSource, read: Callable[[], Positions]) -> None:
        self._source, self._read = source, read
        self._stored: _Stored | None = None

    def declared(self, name: TableName) -> Declared:
        return self._now.declared(name)

    @property
    def children(self) -> Children:
        return self._now.children

    def is_included(self, name: TableName) -> bool:
        """By the file that capture has."""
        checkpoint = self._now.checkpoint
        return bool(checkpoint and captured_since(checkpoint.periods, name))

    def tables(self, position: Position) -> list[TableName]:
        """At that position or later. One commit can show in the changes a moment before it does here."""

        def has_caught_up() -> bool:
            self.renew(position)
            return not self._now.is_before(position)

        wait_until(has_caught_up, every=0, timeout=TIMEOUT_SECONDS)
        return list(self._now.definitions)

    def renew(self, position: Position) -> None:
        """Definitions have changed before that position. They are read again when they are next needed."""
        if self._stored and self._stored.is_before(position):
            self._stored = None

    @property
    def _now(self) -> _Stored:
        self._stored = self._stored or _Stored(self._source, self._read())
        return self._stored
