"""What apply has recorded of all routes. The idle routes of a source share one record of how far they have come."""

from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass, field, replace
from datetime import datetime

from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.model.names import Route
from lakeflow_cdc.model.state.progress import Applied


@dataclass(frozen=True)
class IdleProgress:
    """The part of `Applied` that a heartbeat changes for a route that has no changes."""

    position: Position
    topic_offset: int
    complete_through: datetime | None

    @classmethod
    def of(cls, applied: Applied) -> "IdleProgress":
        return cls(applied.position, applied.topic_offset, applied.complete_through)


@dataclass(frozen=True)
class Advance:
    """A move of a source's shared progress to `end`. Apply has found that nothing after `start` affects `routes`."""

    start: IdleProgress | None
    end: IdleProgress
    routes: Set[Route]


@dataclass(frozen=True, eq=False)
class AppliedRoutes(Mapping[Route, Applied]):
    """The `Applied` record of each route. An idle route's record is its row plus its source's shared progress."""

    rows: dict[Route, Applied] = field(default_factory=dict)  # the progress in an idle route's row does not count
    idle: dict[str, frozenset[Route]] = field(default_factory=dict)  # by source
    progress: dict[str, IdleProgress] = field(default_factory=dict)  # by source

    def __getitem__(self, route: Route) -> Applied:
        row = self.rows[route]
        if not self.is_idle(route) or (shared := self.progress[route.table.source]) == IdleProgress.of(row):
            return row
        return replace(
            row, position=shared.position, topic_offset=shared.topic_offset, complete_through=shared.complete_through
        )

    def __iter__(self) -> Iterator[Route]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def is_idle(self, route: Route) -> bool:
        return route in self.idle.get(route.table.source, ())

    def updated(
        self, changed: Mapping[Route, Applied], advances: Mapping[str, Advance]
    ) -> tuple["AppliedRoutes", list[Route]]:
        """Return the records after these changes, and the routes whose rows may have changed.

        An advance moves only the routes that it names. Any other idle route gets its progress back in its own row.
        """
        rows: dict[Route, Applied] = {}
        for source, advance in advances.items():
            followers = advance.routes if self.progress.get(source) == advance.start else frozenset()
            rows |= {route: self[route] for route in self.idle.get(source, frozenset()) - followers}
        rows |= changed
        progress = self.progress | {source: advance.end for source, advance in advances.items()}
        switched: dict[str, set[Route]] = {}
        for route, applied in rows.items():
            if _may_share(applied, progress.get(route.table.source)) != self.is_idle(route):
                switched.setdefault(route.table.source, set()).add(route)
        idle = self.idle | {source: self.idle.get(source, frozenset()) ^ routes for source, routes in switched.items()}
        return AppliedRoutes(self.rows | rows, idle, progress), list(rows)

    def without(self, routes: Set[Route]) -> "AppliedRoutes":
        rows = {route: applied for route, applied in self.rows.items() if route not in routes}
        return AppliedRoutes(rows, {source: idle - routes for source, idle in self.idle.items()}, self.progress)


def _may_share(applied: Applied, progress: IdleProgress | None) -> bool:
    has_nothing_pending = not (
        applied.merging_to or applied.halt or applied.held_back or applied.waits_for or applied.replaces
    )
    return has_nothing_pending and IdleProgress.of(applied) == progress
