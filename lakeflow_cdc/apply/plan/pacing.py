"""Spaces the tables' commits by their `freshness`.

The targets of one freshness are released together, along with all fresher targets, so that they meet in a cut. Until
its next release, a table that has changes goes no further than the position of its last release.
"""

import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import cache, partial

from lakeflow_cdc.apply.plan.foreign_keys import ForeignKeyGraph
from lakeflow_cdc.apply.read.header_index import HeaderIndex
from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.config.values import Freshness
from lakeflow_cdc.control.hurry import HurryRequests
from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.model.names import Route, SourceTable, TableName
from lakeflow_cdc.model.state.progress import is_live
from lakeflow_cdc.model.state.route_state import RouteStates
from lakeflow_cdc.rules.routing import freshness_of

# The budget of `auto`, and how much of it can be saved up.
COMMITS_PER_SECOND, BURST_COMMITS = 40, 1000
MAX_PENDING_MESSAGES = 40_000  # More force a release, since their headers stay in memory.
POLL_SECONDS = 5.0  # between two polls for a request to hurry, when no batch comes


def longest_wait(freshness: Freshness, tables: int) -> timedelta:
    """Return how long a change may wait in a pipeline of so many tables."""
    return timedelta(seconds=tables / COMMITS_PER_SECOND) if freshness == "auto" else freshness


@dataclass(frozen=True)
class _Waiting:
    """A route that has changes to land."""

    position: Position
    may_wait: bool
    messages: int  # of its source, since its position
    parents: Collection[SourceTable]  # which must land their changes first


@dataclass(frozen=True)
class Pace:
    """When the targets of one freshness were last released, and when they are due again."""

    released_at: float = float("-inf")
    due_at: float = float("-inf")
    ends: Mapping[str, Position] = field(default_factory=dict)  # of the last release, by source

    def spacing(self, freshness: Freshness) -> float:
        """Return the seconds between two releases."""
        if freshness != "auto":
            return freshness.total_seconds()
        return self.due_at - self.released_at if self.due_at > self.released_at else 0.0

    def is_due(self, waiting: Mapping[Route, _Waiting], now: float) -> bool:
        """Return whether the time has come, or whether a route has too many messages pending.

        A route that has yet to reach the last release is slow, and its backlog hurries no other route.
        """
        return now >= self.due_at or any(
            changes.messages > MAX_PENDING_MESSAGES
            and changes.position >= self.ends.get(route.table.source, changes.position)
            for route, changes in waiting.items()
        )

    def released(self, freshness: Freshness, commits: int, ends: Mapping[str, Position], now: float) -> "Pace":
        """Return the pace after a release at `ends` that makes so many commits."""
        if not commits:
            return replace(self, ends={**self.ends, **ends})
        if freshness == "auto":  # A token bucket. A release that was forced early leaves no debt to the next.
            paid_until = min(max(self.due_at, now - BURST_COMMITS / COMMITS_PER_SECOND), now)
            return Pace(now, paid_until + commits / COMMITS_PER_SECOND, {**self.ends, **ends})
        return Pace(now, now + freshness.total_seconds(), {**self.ends, **ends})


class Pacer:
    """Decides for each batch which routes must wait, and where each of them stops."""

    def __init__(
        self, config: PipelineConfig, hurry: HurryRequests, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._freshness_of = cache(partial(freshness_of, config))
        self._hurry, self._request, self._clock = hurry, hurry.last_request(), clock
        self._paces: dict[Freshness, Pace] = {}
        self._due_at = 0.0
        self.limits: dict[Route, Position] = {}  # where each route that must wait stops

    @property
    def seconds_left(self) -> float | None:
        """The time until `open` is due again, even if no message has come. It is None if no route waits."""
        return min(max(self._due_at - self._clock(), 0), POLL_SECONDS) if self.limits else None

    def open(
        self, route_states: RouteStates, indexes: Mapping[str, HeaderIndex], release_all: bool = False, idle: int = 0
    ) -> dict[Route, Position]:
        """Release the targets that are due, and return `limits`. `idle` is the number of routes beside those given."""
        now, waiting = self._clock(), _waiting(route_states, indexes)
        by_freshness: dict[Freshness, list[Route]] = {}
        may_wait = [route for route, changes in waiting.items() if changes.may_wait]
        for route, freshness in self._of_targets(route_states, may_wait, len(route_states) + idle).items():
            by_freshness.setdefault(freshness, []).append(route)
        paces = self._paces = dict.fromkeys(by_freshness, Pace()) | self._paces
        due = [
            paces[freshness].spacing(freshness)
            for freshness, routes in by_freshness.items()
            if paces[freshness].is_due({route: waiting[route] for route in routes}, now)
        ]
        pending = {
            freshness for freshness in by_freshness if paces[freshness].spacing(freshness) > max(due, default=-1)
        }
        if pending and (release_all or self._is_hurried()):
            pending = set()
        ends = {source: beat.position for source, index in indexes.items() if (beat := index.last_heartbeat)}
        for freshness in paces.keys() - pending:
            commits = len({route.target for route in by_freshness.get(freshness, ())})
            paces[freshness] = paces[freshness].released(freshness, commits, ends, now)
        self._due_at = min((paces[freshness].due_at for freshness in pending), default=now)
        self.limits = _limits(
            {route: paces[freshness] for freshness in pending for route in by_freshness[freshness]}, waiting
        )
        return self.limits

    def _of_targets(self, route_states: RouteStates, routes: Collection[Route], tables: int) -> dict[Route, Freshness]:
        """Return each route's freshness. The routes of a merged target share its commits, so the freshest counts."""
        rank = cache(lambda freshness: (longest_wait(freshness, tables), str(freshness)))
        freshest: dict[TableName, Freshness] = {}
        for route in route_states if routes else ():
            freshness = self._freshness_of(route)
            if (so_far := freshest.setdefault(route.target, freshness)) != freshness:
                freshest[route.target] = min(so_far, freshness, key=rank)
        return {route: freshest[route.target] for route in routes}

    def _is_hurried(self) -> bool:
        """Return whether a command has asked for a release since the last call."""
        previous, self._request = self._request, self._hurry.last_request() or self._request
        return self._request != previous


def _waiting(route_states: RouteStates, indexes: Mapping[str, HeaderIndex]) -> dict[Route, _Waiting]:
    """Return the routes that have changes to land, except those that are catching up from before the headers."""
    waiting = {}
    for route, route_state in route_states.items():
        copy, applied, index = route_state.copy, route_state.applied, indexes.get(route.table.source)
        if not (copy and applied and index) or (start := index.entry(applied.position)) is None:
            continue
        graph = ForeignKeyGraph(copy, applied.position, {}) if copy.schema.foreign_keys else None
        causes = [cause for cause in graph.causes if index.has_any([cause], start)] if graph else []
        if (causes or index.has_any([route.table.name], start)) and route_state.is_active:
            passes = graph and any(map(graph.passes_through, causes))
            parents = [SourceTable(route.table.source, name) for name in copy.schema.ancestors] if passes else []
            may_wait = is_live(copy, applied) and not route_state.failures
            waiting[route] = _Waiting(applied.position, may_wait, len(index.messages) - start, parents)
    return waiting


def _limits(paces: Mapping[Route, Pace], waiting: Mapping[Route, _Waiting]) -> dict[Route, Position]:
    """Return where each paced route stops. A parent has no limit while a child waits for a cascade through it."""
    limits = {route: end for route, pace in paces.items() if (end := pace.ends.get(route.table.source))}
    needed = {
        parent
        for route, changes in waiting.items()
        if route not in limits or changes.position < limits[route]
        for parent in changes.parents
    }
    return {route: end for route, end in limits.items() if route.table not in needed}
