"""The table definitions that capture stored last. They supply what a message itself does not say."""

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


class _Definitions:
    """One reading of the compacted topic."""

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


class StoredCatalog:
    """A source's stored definitions, which are read when they are first needed."""

    def __init__(self, source: ChangeSource, read: Callable[[], Positions]) -> None:
        self._source, self._read = source, read
        self._stored: _Definitions | None = None

    def declared(self, name: TableName) -> Declared:
        return self._current.declared(name)

    @property
    def children(self) -> Children:
        return self._current.children

    def is_included(self, name: TableName) -> bool:
        """Return whether capture's pipeline file includes the table."""
        checkpoint = self._current.checkpoint
        return bool(checkpoint and captured_since(checkpoint.periods, name))

    def tables(self, position: Position) -> list[TableName]:
        """Return the tables as of that position or later.

        A commit can show in the changes a moment before it shows here.
        """

        def has_caught_up() -> bool:
            self.renew(position)
            return not self._current.is_before(position)

        wait_until(has_caught_up, every=0, timeout=TIMEOUT_SECONDS)
        return list(self._current.definitions)

    def renew(self, position: Position) -> None:
        """Discard definitions from before that position, so that they are read again when they are next needed."""
        if self._stored and self._stored.is_before(position):
            self._stored = None

    @property
    def _current(self) -> _Definitions:
        self._stored = self._stored or _Definitions(self._source, self._read())
        return self._stored
