"""Adds to a segment the tables that its cascades reach.

A subscriber may read it after the foreign keys have changed.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import chain

from lakeflow_cdc.model.log.cascades import ForeignKey
from lakeflow_cdc.model.log.children import Children
from lakeflow_cdc.model.log.segment import Definitions, Segment
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.sources.protocol import ChangeSource


class KnownChildren:
    """The source's foreign key graph, kept up to date from the definitions in each segment."""

    def __init__(self, source: ChangeSource, definitions: Definitions) -> None:
        self._source, self._children = source, Children(())
        self._keys: dict[TableName, tuple[ForeignKey, ...]] = {}
        self._learn(definitions)

    def add_to(self, segment: Segment) -> Segment:
        before = self._children  # DDL that is not understood makes capture forget a child
        self._learn(segment.definitions)
        now = self._children
        gaps = (replace(gap, children=tuple(sorted(before.below(gap) | now.below(gap)))) for gap in segment.gaps)
        parent_changes = (replace(part, rows=now.attached(part.cause, part.rows)) for part in segment.parent_changes)
        return replace(segment, gaps=tuple(gaps), parent_changes=tuple(parent_changes))

    def _learn(self, definitions: Mapping[TableName, str | None]) -> None:
        keys = {name: self._source.foreign_keys_in(text) if text else () for name, text in definitions.items()}
        if any(table_keys != self._keys.get(name, ()) for name, table_keys in keys.items()):
            self._keys |= keys
            self._children = Children(chain.from_iterable(self._keys.values()))
