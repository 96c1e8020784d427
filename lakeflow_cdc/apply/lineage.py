"""Which logged changes cascade into a table, and whether the tables on the way can tell how."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from lakeflow_cdc.model.cascades import Cause, ForeignKey, earlier_causes
from lakeflow_cdc.model.chunks import Copy
from lakeflow_cdc.model.position import Position
from lakeflow_cdc.model.state import Applied, Halt
from lakeflow_cdc.model.tables import TableName
from lakeflow_cdc.topic.messages import ActionsHeader, Header


@dataclass(frozen=True)
class Span:
    """The part of the log for which it is known what cascades did to a table."""

    start: Position
    end: Position
    copy_id: str


def spans_of(tables: Iterable[tuple[Copy, Applied]]) -> dict[TableName, Span]:
    return {copy.table.name: Span(copy.high, applied.position, copy.id) for copy, applied in tables}


def _with_descendants(tables: set[TableName], keys: Iterable[ForeignKey], but: TableName) -> set[TableName]:
    more = {key.table for key in keys if key.parent in tables} - tables - {but}
    return _with_descendants(tables | more, keys, but) if more else tables


class Lineage:
    def __init__(self, copy: Copy, position: Position, spans: Mapping[TableName, Span]) -> None:
        self._position, self._spans = position, spans
        name, keys = copy.table.name, copy.schema.foreign_keys
        own = copy.schema.own_foreign_keys(name)
        self.direct = {cause for key in own for cause in key.causes}
        self._through: dict[Cause, set[TableName]] = {}
        # Where an ancestor may have to wait for this table, each could end up waiting for the other.
        waiting = {key.table for key in keys if key.parent == name != key.table and earlier_causes(key.causes, keys)}
        self._in_a_ring = _with_descendants(waiting, keys, name)
        for key in (key for key in own if key.parent != name):
            for cause in earlier_causes(key.causes, keys):
                self._through.setdefault(cause, set()).add(key.parent)

    def concerns(self, cause: Cause) -> bool:
        return cause in self.direct or cause in self._through

    def passes_through(self, cause: Cause) -> set[TableName]:
        return self._through.get(cause, set())

    def copies_passed(self, causes: Iterable[Cause]) -> dict[TableName, str]:
        return {name: self._spans[name].copy_id for cause in causes for name in self.passes_through(cause)}

    def fault(self, header: Header) -> Halt | None:
        if not isinstance(header, ActionsHeader) or header.last < self._position:
            return None
        for parent in sorted(self.passes_through(header.cause)):
            span = self._spans.get(parent)
            if parent in self._in_a_ring:
                why = "their foreign keys form a ring"
            elif span is None or max(header.first, self._position) < span.start:
                why = "that table was not live in the lake then"
            else:
                continue
            return Halt(
                "recopy", f"A change to {header.cause.table} may have cascaded into it through {parent}, and {why}."
            )
        return None
