"""Works out which logged changes cascade into a table, and whether the lake can follow each cascade."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from lakeflow_cdc.model.log.cascades import Cause, ForeignKey, earlier_causes
from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.rules.table_rule import may_use
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.model.state.progress import Applied, Halt
from lakeflow_cdc.model.state.route_queries import followed
from lakeflow_cdc.model.state.route_state import RouteStates
from lakeflow_cdc.topic.messages import Header, ParentChangesHeader


@dataclass(frozen=True)
class Span:
    """The part of the log for which the cascaded changes of a table are known."""

    start: Position
    end: Position
    copy_id: str
    pause_id: str | None = None  # of the pause that keeps it from growing


def spans_of_routes(route_states: RouteStates) -> dict[TableName, Span]:
    """Return the spans of one source's routes. A paused route has one too, so that its children need no new copy."""
    unpaused = {route: replace(state, pause=None) for route, state in route_states.items() if state.is_paused}
    pause_ids = {state.copy.id: state.pause.id for state in route_states.values() if state.copy and state.pause}
    # Of a table's routes the last one counts, and that should be one that goes on.
    spans = spans_of([*followed(unpaused), *followed(route_states)])
    return {name: replace(span, pause_id=pause_ids.get(span.copy_id)) for name, span in spans.items()}


def spans_of(tables: Iterable[tuple[Copy, Applied]]) -> dict[TableName, Span]:
    """Return the spans of one source's routes. Only a route with every row and the referred columns has one."""
    routes = list(tables)
    referred: dict[TableName, set[str]] = {}
    for key in (key for copy, _ in routes for key in copy.schema.foreign_keys):
        referred.setdefault(key.parent, set()).update(key.parent_columns)
    return {
        copy.table.name: Span(copy.high, applied.position, copy.id)
        for copy, applied in routes
        if not copy.rule.where and not any(map(copy.rule.mask.hiding, referred.get(copy.table.name, ())))
    }


def _needs_every_row(key: ForeignKey, cause: Cause, where: str) -> bool:
    """Return whether a cascade may pass through a row that `where` has left out, or make such a row match."""
    deletes = (cause.event, key.reaction(cause.event)) == ("delete", "cascade")
    return key.parent == key.table or (not deletes and any(may_use(where, column) for column in key.columns))


def _with_descendants(tables: set[TableName], keys: Iterable[ForeignKey], but: TableName) -> set[TableName]:
    """Return the tables with all their descendants, following no path through the table `but`."""
    more = {key.table for key in keys if key.parent in tables} - tables - {but}
    return _with_descendants(tables | more, keys, but) if more else tables


class ForeignKeyGraph:
    """The foreign keys that lead to one table, as seen from one position."""

    def __init__(self, copy: Copy, position: Position, spans: Mapping[TableName, Span]) -> None:
        """`copy` must be as the table that is written stores it."""
        self._position, self._spans = position, spans
        name, keys = copy.table.name, copy.schema.foreign_keys
        child_keys = copy.schema.own_foreign_keys(name)
        self.direct = {cause for key in child_keys for cause in key.causes}
        where = copy.rule.where
        blind = {cause for key in child_keys for cause in key.causes if where and _needs_every_row(key, cause, where)}
        self._blind = blind | earlier_causes(blind, keys)
        self._through: dict[Cause, set[TableName]] = {}
        # Where an ancestor may have to wait for this table, each could end up waiting for the other.
        waiting = {key.table for key in keys if key.parent == name != key.table and earlier_causes(key.causes, keys)}
        self._in_a_ring = _with_descendants(waiting, keys, name)
        for key in (key for key in child_keys if key.parent != name):
            for cause in earlier_causes(key.causes, keys):
                self._through.setdefault(cause, set()).add(key.parent)

    @property
    def causes(self) -> set[Cause]:
        """The kinds of parent change that cascade into the table, directly or through other tables."""
        return self.direct | self._through.keys()

    def concerns(self, cause: Cause) -> bool:
        return cause in self.direct or cause in self._through

    def passes_through(self, cause: Cause) -> set[TableName]:
        """Return the table's parents through which a cascade from `cause` may reach it."""
        return self._through.get(cause, set())

    def copies_passed(self, causes: Iterable[Cause]) -> dict[TableName, str]:
        """Return the id of the copy of each parent through which these cascades may pass."""
        return {name: self._spans[name].copy_id for cause in causes for name in self.passes_through(cause)}

    def pause_before(self, end: Position, parents: Iterable[TableName]) -> str | None:
        """Return the id of a pause that keeps one of these parents from reaching `end`, if there is one."""
        spans = (self._spans[name] for name in sorted(parents))
        return next((span.pause_id for span in spans if span.pause_id and span.end < end), None)

    def fault(self, header: Header) -> Halt | None:
        """Return a halt if the message has parent changes whose cascade cannot be followed."""
        if not isinstance(header, ParentChangesHeader) or header.last < self._position:
            return None
        if header.cause in self._blind:
            return Halt(
                "recopy", f"A change to {header.cause.table} may have cascaded to rows that `where` leaves out."
            )
        for parent in sorted(self.passes_through(header.cause)):
            span = self._spans.get(parent)
            if parent in self._in_a_ring:
                why = "their foreign keys form a ring"
            elif span is None or max(header.first, self._position) < span.start:
                why = "the lake did not have that table live and whole then"
            else:
                continue
            return Halt(
                "recopy", f"A change to {header.cause.table} may have cascaded into it through {parent}, and {why}."
            )
        return None
