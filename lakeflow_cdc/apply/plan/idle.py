"""Keeps the targets that have no changes out of a batch.

A target becomes idle when a batch leaves it live, in the batch's cut, and at its sources' last heartbeats. From then
on, one record for each source advances its routes. The target is woken, and so planned like any other, as soon as a
message may concern it or its records change. Waking a target is always safe, and costs no write.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace

from lakeflow_cdc.apply.plan.faults import fault_at
from lakeflow_cdc.apply.plan.foreign_keys import ForeignKeyGraph
from lakeflow_cdc.apply.read.header_index import Ends, HeaderIndex, Message, Subject, subject_of
from lakeflow_cdc.control.control import Control
from lakeflow_cdc.control.route_states import Records
from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.model.names import Route, TableName
from lakeflow_cdc.model.state.applied_routes import Advance, AppliedRoutes, IdleProgress
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.model.state.route_queries import by_target
from lakeflow_cdc.model.state.route_state import RouteState, RouteStates
from lakeflow_cdc.model.state.states import Dropped
from lakeflow_cdc.topic.messages import GapHeader, Heartbeat


@dataclass
class _IdleSource:
    """The idle routes of one source."""

    heartbeat: Heartbeat  # the source's last heartbeat
    end: IdleProgress  # where that heartbeat leaves the routes
    recorded: IdleProgress | None = None  # where the control table has them
    routes: set[Route] = field(default_factory=set)
    copies: dict[Route, Copy] = field(default_factory=dict)
    by_subject: dict[Subject, set[Route]] = field(default_factory=lambda: defaultdict(set))

    def add(self, copy: Copy) -> None:
        self.routes.add(copy.route)
        self.copies[copy.route] = copy
        for subject in _subjects(copy):
            self.by_subject[subject].add(copy.route)

    def remove(self, route: Route) -> None:
        self.routes.remove(route)
        for subject in _subjects(self.copies.pop(route)):
            self.by_subject[subject].remove(route)
            if not self.by_subject[subject]:
                del self.by_subject[subject]

    def concerned(self, index: HeaderIndex) -> set[Route]:
        """Return the routes that a message after the last heartbeat may concern."""
        start = index.entry(self.heartbeat.position)
        if start is None or not _only_advance(messages := index.messages[start:], self.heartbeat):
            return set(self.routes)
        routes = set[Route]()
        for header in (message.header for message in messages):
            if isinstance(header, GapHeader):
                routes |= {route for route, copy in self.copies.items() if fault_at(header, True, copy, header.after)}
            elif not isinstance(header, Heartbeat):
                routes.update(self.by_subject.get(subject_of(header), ()))
        return routes

    def is_as_recorded(self, name: str, applied: AppliedRoutes) -> bool:
        """Return whether the control table still has these routes as idle, at the position recorded here."""
        return applied.progress.get(name) == self.recorded and self.routes <= applied.idle.get(name, frozenset())


class IdleTargets:
    """The idle targets of one query. Only the thread that holds the batch lock may use them."""

    def __init__(self, control: Control) -> None:
        self._control = control
        self._records: Records | None = None  # as last read
        self._sources: dict[str, _IdleSource] = {}
        self._targets: dict[TableName, RouteStates] = {}  # as they were when they became idle
        self._routes: set[Route] = set()  # of those targets, including routes whose source table is dropped
        self._names: set[str] = set()

    @property
    def names(self) -> Set[str]:
        """The names of the idle targets, as `_cdc_commits` has them."""
        return self._names

    @property
    def route_count(self) -> int:
        return len(self._routes)

    @property
    def ends(self) -> Ends:
        """Where the idle routes are once their advances are recorded."""
        ends = {name: source.end for name, source in self._sources.items() if source.routes}
        return {name: (end.position, end.complete_through) for name, end in ends.items() if end.complete_through}

    def other_route_states(self) -> RouteStates:
        """Read the control tables, wake the targets whose records have changed, and return the awake routes."""
        earlier, records = self._records, self._control.records()
        self._records = records
        for name, source in self._sources.items():
            if source.routes and not source.is_as_recorded(name, records.applied):
                self._wake_routes(source.routes)
        if earlier:
            self._wake_routes(records.routes_changed_since(earlier))
        return self._control.joined(records, without=self._routes)

    def follow(self, indexes: Mapping[str, HeaderIndex]) -> None:
        """Wake the targets that the new messages may concern. The others are to advance to the last heartbeats."""
        for name, index in indexes.items():
            heartbeat, source = index.last_heartbeat, self._sources.get(name)
            assert heartbeat
            end = IdleProgress(heartbeat.position, index.last_heartbeat_offset, heartbeat.complete_through)
            if not source:
                self._sources[name] = _IdleSource(heartbeat, end)
                continue
            self._wake_routes(source.concerned(index) if source.routes else ())
            # The planner never takes a route's time back either.
            through = max(filter(None, (source.end.complete_through, end.complete_through)))
            source.heartbeat, source.end = heartbeat, replace(end, complete_through=through)

    def take_advances(self) -> dict[str, Advance]:
        """Return the advances that are not recorded yet. The caller must record them, or end the job's query."""
        advances = {}
        for name, source in self._sources.items():
            if source.recorded != source.end:
                advances[name], source.recorded = Advance(source.recorded, source.end, source.routes), source.end
        return advances

    def add(self, route_states: RouteStates, candidates: Collection[TableName]) -> None:
        """Make idle each candidate that can be. The advances must have been recorded."""
        applied = self._control.applied.read()
        following = {name: _after(source.heartbeat) for name, source in self._sources.items()}
        for target, routes in by_target(route_states).items() if candidates else ():
            present = {
                route: route_state
                for route, route_state in routes.items()
                if not isinstance(route_state.current, Dropped)
            }
            if target in candidates and all(
                applied.is_idle(route) and _passes(route_state, following.get(route.table.source))
                for route, route_state in present.items()
            ):
                self._targets[target] = routes
                self._routes.update(routes)
                self._names.add(str(target))
                for route, route_state in present.items():
                    assert route_state.copy
                    self._sources[route.table.source].add(route_state.copy)

    def wake(self, targets: Iterable[TableName]) -> None:
        for target in targets:
            for route, route_state in self._targets.pop(target, {}).items():
                self._routes.remove(route)
                if not isinstance(route_state.current, Dropped):
                    self._sources[route.table.source].remove(route)
            self._names.discard(str(target))

    def wake_behind(self, ends: Ends) -> bool:
        """Wake the targets that will not be at those ends, and return whether there were any."""
        behind = [name for name, (position, _) in self.ends.items() if position != ends[name][0]]
        for name in behind:
            self._wake_routes(self._sources[name].routes)
        return bool(behind)

    def _wake_routes(self, routes: Iterable[Route]) -> None:
        self.wake({route.target for route in routes})


def _subjects(copy: Copy) -> set[Subject]:
    """Return the subjects of the messages that the planner visits for this copy."""
    causes = ForeignKeyGraph(copy, copy.high, {}).causes if copy.schema.foreign_keys else ()
    return {copy.table.name, *causes}


def _only_advance(messages: Sequence[Message], last: Heartbeat) -> bool:
    """Return whether no message is missing since `last`, and each heartbeat changes only the position and time."""
    position, index = last.position, 0
    for number, header in enumerate(message.header for message in messages):
        repeats_last = number == 0 and isinstance(header, Heartbeat) and header.position == position
        if not repeats_last and (header.after, header.index) != (position, index):
            return False
        index += 1
        if isinstance(header, Heartbeat):
            is_same = (header.timeline, header.periods, header.held_back) == (
                last.timeline,
                last.periods,
                last.held_back,
            )
            if not is_same or header.position < header.after or header.position.epoch != header.after.epoch:
                return False
            position, index = header.position, 0
    return True


def _after(heartbeat: Heartbeat) -> Heartbeat:
    """Return a heartbeat that could follow this heartbeat, and that only advances the position."""
    position = heartbeat.position
    return heartbeat.model_copy(update={"after": position, "position": Position(position.major, position.minor + 1)})


def _passes(route_state: RouteState, heartbeat: Heartbeat | None) -> bool:
    """Return whether the planner would move the route on to that heartbeat, and change nothing else."""
    copy, applied = route_state.copy, route_state.applied
    if not (heartbeat and copy and applied and route_state.is_active) or route_state.failures:
        return False
    is_held_back = any(copy.table.name in names for names in heartbeat.held_back.values())
    return not (is_held_back or fault_at(heartbeat, True, copy, applied.position))
