"""Plans rounds and hands them to the scheduler. A round is the next step of every table that has work."""

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from threading import Event

from lakeflow_cdc.apply.plan import planner
from lakeflow_cdc.apply.plan.foreign_keys import ForeignKeyGraph, Span, spans_of_routes
from lakeflow_cdc.apply.plan.grouping import groups_of, unready_owners
from lakeflow_cdc.apply.plan.idle import IdleTargets
from lakeflow_cdc.apply.plan.removals import removals
from lakeflow_cdc.apply.plan.rewrites import with_rewrites
from lakeflow_cdc.apply.read.header_index import HeaderIndex
from lakeflow_cdc.apply.schedule.retries import smaller
from lakeflow_cdc.apply.schedule.scheduler import Scheduler
from lakeflow_cdc.apply.steps import Step
from lakeflow_cdc.context import Context
from lakeflow_cdc.control.retries.backoff import due_now
from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.model.names import Route, TableName
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.model.state.progress import Applied, written_to
from lakeflow_cdc.model.state.rewrite_policy import before_rewrite
from lakeflow_cdc.model.state.route_queries import followed
from lakeflow_cdc.model.state.route_state import RouteStates
from lakeflow_cdc.telemetry.failpoints import failpoint


class Rounds:
    """The rounds of one streaming query, and the route states from which they are planned."""

    route_states: RouteStates  # of the routes that are not idle; read again whenever steps have been recorded

    def __init__(
        self,
        context: Context,
        scheduler: Scheduler,
        idle: IdleTargets,
        stop: Event,
        limits: Callable[[], dict[Route, Position]],
        busy_tables: Callable[[], Collection[TableName]],
    ) -> None:
        """`limits` returns where pacing or a missed cut stops each route. The `busy_tables` get no new step."""
        self._context, self._scheduler, self._idle, self._stop = context, scheduler, idle, stop
        self._read_limits, self._busy_tables = limits, busy_tables
        self._limits: dict[Route, Position] = {}  # of the last round
        self._budgets: dict[str, int] = {}  # by copy id, where a step of `max_batch_bytes` was too large
        self.largest = 0  # the most tables in one round, since the caller last set this to 0

    def read_route_states(self) -> None:
        self.route_states = self._idle.other_route_states()

    def run(self, copy_ids: set[str], indexes: Mapping[str, HeaderIndex], should_leave: Callable[[], bool]) -> bool:
        """Run rounds until these headers give the copies no further step. Return False if it ends before that."""
        while not self._stop.is_set():
            planned, has_failed = self._plan(copy_ids, indexes)
            busy = self._scheduler.busy_routes
            planned = with_rewrites(planned, self.route_states, due_now(self.route_states), busy)
            leaving = (step for step in removals(due_now(self.route_states)) if step.copy.route not in busy)
            if groups := groups_of([*leaving, *planned], self._busy_tables(), unready_owners(self.route_states)):
                self.largest = max(self.largest, len(groups))
                self._scheduler.take(groups, self.route_states, should_leave)
            if groups or has_failed:
                self.read_route_states()
            if not groups:
                return True
            if should_leave():
                break
        return False

    def ready(self, copy_ids: set[str]) -> list[tuple[Copy, Applied]]:
        """Return those of the copies that have no running step, wait for no retry, and are not at their limit."""
        busy, limits = self._scheduler.busy_routes, self._limits
        return [
            (copy, applied)
            for copy, applied in followed(due_now(self.route_states))
            if copy.id in copy_ids and copy.route not in busy
            if applied.merging_to or (limit := limits.get(copy.route)) is None or applied.position < limit
        ]

    def _plan(self, copy_ids: set[str], indexes: Mapping[str, HeaderIndex]) -> tuple[list[Step], bool]:
        """Return the next step of each ready copy, and whether planning has failed for any copy."""
        limits = self._limits = self._read_limits()
        ready, steps = self.ready(copy_ids), list[Step | None]()
        spans = {source: self._spans(source, index, ready) for source, index in indexes.items()}
        max_bytes = self._context.config.apply.max_batch_bytes
        for copy, applied in ready:
            with self._scheduler.working_on(copy):
                failpoint("apply.plan", table=copy.route)
                copy = before_rewrite(copy, applied)
                source, failures = copy.table.source, self.route_states[copy.route].failures
                if retry := smaller(applied, failures, partial(self._context.lake.table, written_to(copy, applied))):
                    applied, self._budgets[copy.id] = retry
                budget = min(self._budgets.get(copy.id, max_bytes), max_bytes)
                limit, approvals = limits.get(copy.route), self.route_states[copy.route].approvals
                steps.append(planner.next_step(copy, applied, indexes[source], budget, spans[source], limit, approvals))
        return [step for step in steps if step], len(steps) < len(ready)

    def _spans(self, source: str, index: HeaderIndex, tables: Iterable[tuple[Copy, Applied]]) -> dict[TableName, Span]:
        """Return the `Span` of each table, idle or not. Return none unless a cascade passes through a parent."""
        children = (table for table in tables if table[0].schema.foreign_keys and table[0].table.source == source)
        graphs = (ForeignKeyGraph(copy, applied.position, {}) for copy, applied in children)
        if not any(graph.passes_through(cause) and index.mentions(cause) for graph in graphs for cause in graph.causes):
            return {}
        self._scheduler.record_advances()
        # A child waits for a parent that is tried again by itself, but not for one that waits for a person.
        parents = {
            route: route_state
            for route, route_state in self._context.control.route_states().items()
            if route.table.source == source and not (route_state.failures and route_state.failures.is_fatal)
        }
        return spans_of_routes(parents)
