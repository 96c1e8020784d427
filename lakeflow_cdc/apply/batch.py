"""Handles each batch of the stream. The batch gives the headers, and the control tables say what is left to do."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from threading import Event, Timer, current_thread
from typing import Any

from pyspark.sql import DataFrame, SparkSession

from lakeflow_cdc.apply.cuts.cutter import Cutter
from lakeflow_cdc.apply.maintenance.compaction import Compactor
from lakeflow_cdc.apply.maintenance.inspection import Inspector
from lakeflow_cdc.apply.maintenance.outside_edits import Edits
from lakeflow_cdc.apply.maintenance.thinning import Thinner
from lakeflow_cdc.apply.plan import planner
from lakeflow_cdc.apply.plan.foreign_keys import ForeignKeyGraph, Span, spans_of
from lakeflow_cdc.apply.plan.grouping import groups_of, unready_owners
from lakeflow_cdc.apply.plan.idle import IdleTargets
from lakeflow_cdc.apply.plan.pacing import Pacer
from lakeflow_cdc.apply.plan.removals import removals
from lakeflow_cdc.apply.read import kept_headers, topic_reader
from lakeflow_cdc.apply.read.header_index import HeaderIndex, Message, ends_of
from lakeflow_cdc.apply.schedule.retries import smaller
from lakeflow_cdc.apply.schedule.scheduler import Attempt, Scheduler
from lakeflow_cdc.apply.steps import Step
from lakeflow_cdc.apply.write.executor import Executor
from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.context import Context
from lakeflow_cdc.control.locking.fence import Fence
from lakeflow_cdc.control.locking.fencing_token import FencingToken
from lakeflow_cdc.control.retries.backoff import due_now, retry_times
from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.model.names import Route, TableName
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.model.state.progress import Applied, written_to
from lakeflow_cdc.model.state.route_state import RouteState, RouteStates, followed
from lakeflow_cdc.sources.protocol import ChangeSource
from lakeflow_cdc.telemetry.failpoints import failpoint
from lakeflow_cdc.topic.client import Topic
from lakeflow_cdc.topic.messages import Heartbeat

# After this long, a batch leaves its slow tables behind if the others have new changes waiting.
PATIENCE_SECONDS = 10.0
_TABLES_A_PATIENCE = 200  # a round of more tables is given longer, since it is not slow for its size
_LEAST_TIMER_SECONDS = 0.1
_AFTER_COMPACTION_SECONDS = 1.0  # until a table that was being compacted is tried again, if no batch comes first
_MARKER = 1  # the offset that ends a Kafka transaction


class BatchHandler:
    """Under Spark Connect the handler is pickled into another process, so it opens things late and returns nothing."""

    _spark: SparkSession  # of the batch at work
    _route_states: RouteStates  # of the routes that are not idle; read again whenever steps have been recorded

    def __init__(
        self,
        config: PipelineConfig,
        sources: Mapping[str, ChangeSource],
        topics: Mapping[str, Topic],
        stop: Event,
        once: bool,
        token: FencingToken,
    ) -> None:
        self._token, self._looked_at = token, time.time()  # the job has just looked, perhaps on another machine
        self._config, self._sources, self._topics, self._stop, self._once = config, sources, topics, stop, once
        self._budgets: dict[str, int] = {}  # by copy, where a step of `max_batch_bytes` was too large
        self._indexes = {source: HeaderIndex() for source in topics}  # with the earlier headers that tables still need
        self._timer: Timer | None = None
        self._timer_error: BaseException | None = None
        self._largest_round = 0  # of the batch at work
        self._limits: dict[Route, Position] = {}  # where pacing or a missed cut stops a route in this round

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "_stop"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _stop=Event())

    @cached_property
    def _context(self) -> Context:
        return Context.open(self._config, lambda: self._spark)

    @cached_property
    def _fence(self) -> Fence:
        return Fence(self._context.control, self._context.signatures, self._token)

    @cached_property
    def _scheduler(self) -> Scheduler:
        executor = Executor(self._context, self._sources, self._topics, self._stop, self._fence, self._edits.count)
        return Scheduler(executor, self._compactor.count, self._idle.take_advances)

    @cached_property
    def _idle(self) -> IdleTargets:
        return IdleTargets(self._context.control)

    @cached_property
    def _compactor(self) -> Compactor:
        return Compactor(self._context, self._fence, self._stop)

    @property
    def _busy_tables(self) -> set[TableName]:
        return self._scheduler.busy_tables | self._compactor.busy_tables

    @cached_property
    def _edits(self) -> Edits:
        return Edits(self._context.lake, self._context.control.versions, self._config.feeds, has_counted=True)

    @cached_property
    def _inspector(self) -> Inspector:
        return Inspector(self._context, self._edits, self._scheduler.halt, self._looked_at)

    @cached_property
    def _cutter(self) -> Cutter:
        return Cutter(self._config, self._context.lake, self._context.control)

    @cached_property
    def _thinner(self) -> Thinner:
        return Thinner(self._context)

    @cached_property
    def _pacer(self) -> Pacer:
        return Pacer(self._config, self._context.control.hurry)

    def __call__(self, batch: DataFrame, _batch_id: int) -> None:
        self._spark = batch.sparkSession
        with self._context.control.locks.named("batch"):
            self.raise_timer_error()
            failpoint("apply.batch")
            self._scheduler.finish([], lambda: True)
            headers = topic_reader.headers(batch)
            for source, topic in self._topics.items():
                self._indexes[source] = kept_headers.extended(self._indexes[source], headers[topic.name])
            if any(isinstance(message.header, Heartbeat) for messages in headers.values() for message in messages):
                self._apply()
            else:
                self._route_states = self._idle.other_route_states()
            self._forget_headers()

    def raise_timer_error(self) -> None:
        if self._timer_error:
            raise self._timer_error

    def _apply(self) -> None:
        if timer := self._timer:
            self._timer = None
            timer.cancel()
        ends = ends_of(self._indexes)
        indexes = {source: self._indexes[source] for source in ends}
        self._idle.wake([*self._cutter.expire_versions(), *self._compactor.due_tables])
        self._idle.follow(indexes)
        self._route_states = self._idle.other_route_states()
        held = self._pacer.open(self._route_states, indexes, self._once, self._idle.route_count)
        passed_over = self._compactor.busy_tables
        if self._idle.wake_behind(self._cutter.open(self._route_states, {**ends, **self._idle.ends}, held)):
            self._route_states = self._idle.other_route_states()
        self._advance(indexes)
        for _ in retry_times(partial(self._failing, indexes), self._stop) if self._once else ():
            self._advance(indexes)
        self._scheduler.record_advances()
        in_the_cut = self._cutter.close(self._route_states, self._once or self._stop.is_set(), self._idle.names)
        self._idle.add(self._route_states, in_the_cut)
        self._thinner.count(self._route_states)
        if self._once:
            self._thinner.wait()
            self._inspector.look_for_edits(self._route_states, self._busy_tables)  # the job has looked for damage
        else:
            self._inspector.take_turn(self._busy_tables)
            # A table that has been passed over gets its merge before it is compacted again.
            self._compactor.step(self._route_states, self._scheduler.busy_tables | passed_over)
        if passed_over:
            self._start_timer(_AFTER_COMPACTION_SECONDS)
        elif (seconds_left := self._pacer.seconds_left) is not None:
            self._start_timer(seconds_left)

    def _start_timer(self, seconds: float) -> None:
        self._timer = Timer(max(seconds, _LEAST_TIMER_SECONDS), self._on_timer)
        self._timer.daemon = True
        self._timer.start()

    def _on_timer(self) -> None:
        """Lands the changes that were held back, since no batch comes while no message does."""
        if self._stop.is_set():
            return
        with self._context.control.locks.named("batch"):
            try:
                if self._timer is current_thread() and not self._stop.is_set():
                    self._scheduler.finish([], lambda: True)
                    self._apply()
            except BaseException as error:
                self._timer_error = error

    def _forget_headers(self) -> None:
        """Keeps only the headers that a table has yet to pass. A table that has failed reads its headers again."""
        positions = defaultdict(set)
        for route, route_state in self._route_states.items():
            if route_state.is_active and route_state.applied and not route_state.failures:
                positions[route.table.source].add(route_state.applied.position)
        for source, index in self._indexes.items():
            self._indexes[source] = kept_headers.trimmed(index, positions[source], topic_reader.WINDOW_OFFSETS)

    def _failing(self, sources: Collection[str]) -> list[RouteState]:
        """Returns the routes that have failed, and that a batch of these sources would attempt."""
        return [
            route_state
            for route, route_state in self._route_states.items()
            if route.table.source in sources and route_state.failures and route_state.is_active and route_state.applied
        ]

    def _advance(self, arrived: Mapping[str, HeaderIndex]) -> None:
        """Moves the tables that the batch's headers serve, and then those that are further behind."""
        started, self._largest_round = time.monotonic(), 0

        def has_successor() -> bool:
            """The last batch leaves nothing behind, since no later one would go on with it."""
            ends = (
                (self._topics[source].offsets().stop, index.messages[-1].offset) for source, index in arrived.items()
            )
            return not self._once and any(stop > last + 1 + _MARKER for stop, last in ends)

        def leave() -> bool:
            patience = PATIENCE_SECONDS * (1 + self._largest_round / _TABLES_A_PATIENCE)
            return (self._scheduler.has_stragglers or time.monotonic() > started + patience) and has_successor()

        def is_current(copy: Copy, applied: Applied) -> bool:
            return arrived[copy.table.source].entry(applied.position) is not None

        # A copy that finishes meanwhile waits for the next batch, which reaches back far enough for it.
        tables = [(copy, applied) for copy, applied in followed(self._route_states) if copy.table.source in arrived]
        self._take_steps({copy.id for copy, applied in tables if is_current(copy, applied)}, arrived, leave)
        if was_running := bool(self._scheduler.running):
            self._finish(self._scheduler.running, has_successor)
        ids = {copy.id for copy, _ in tables}
        for source, index in arrived.items():
            free = [(copy, applied) for copy, applied in self._free(ids) if copy.table.source == source]
            behind = {copy.id: applied for copy, applied in free if not is_current(copy, applied)}
            if behind or was_running:
                windows = _windows(
                    self._context.lake.session(), self._topics[source], list(behind.values()), index.messages
                )
                self._catch_up(source, {copy.id for copy, _ in free}, set(behind), windows, leave)

    def _catch_up(
        self,
        source: str,
        copy_ids: set[str],
        behind: set[str],
        windows: Iterable[list[Message]],
        leave: Callable[[], bool],
    ) -> None:
        messages = HeaderIndex()
        for window in filter(None, windows):
            messages.extend(window)
            # A table that has failed again must not have the rest of its backlog read for nothing.
            if not self._take_steps(copy_ids, {source: messages}, leave) or not self._free(behind):
                return
            entries = [messages.entry(applied.position) or 0 for _, applied in self._free(copy_ids)]
            messages = messages.since(min(entries, default=len(messages.messages)))

    def _finish(self, attempts: Sequence[Attempt], leave: Callable[[], bool]) -> None:
        self._scheduler.finish(attempts, leave)
        self._route_states = self._idle.other_route_states()

    def _free(self, copy_ids: set[str]) -> list[tuple[Copy, Applied]]:
        """Returns those of the copies that are not at work, pausing after a failure, or held back where they stand."""
        busy, limits = self._scheduler.busy_routes, self._limits
        return [
            (copy, applied)
            for copy, applied in followed(due_now(self._route_states))
            if copy.id in copy_ids and copy.route not in busy
            if applied.merging_to or (limit := limits.get(copy.route)) is None or applied.position < limit
        ]

    def _take_steps(self, copy_ids: set[str], messages: Mapping[str, HeaderIndex], leave: Callable[[], bool]) -> bool:
        """Takes rounds of steps until none is left. Returns False if it left off before that."""
        while not self._stop.is_set():
            planned, has_failed = self._planned(copy_ids, messages)
            busy = self._scheduler.busy_routes
            leaving = (step for step in removals(due_now(self._route_states)) if step.copy.route not in busy)
            if groups := groups_of([*leaving, *planned], self._busy_tables, unready_owners(self._route_states)):
                self._largest_round = max(self._largest_round, len(groups))
                self._scheduler.take(groups, self._route_states, leave)
            if groups or has_failed:
                self._route_states = self._idle.other_route_states()
            if not groups:
                return True
            if leave():
                break
        return False

    def _planned(self, copy_ids: set[str], messages: Mapping[str, HeaderIndex]) -> tuple[list[Step], bool]:
        """Returns each free table's next step, and whether planning has failed for any table."""
        limits = self._limits = self._pacer.limits | self._cutter.limits(self._route_states)
        free, steps = self._free(copy_ids), list[Step | None]()
        spans = {source: self._spans(source, index, free) for source, index in messages.items()}
        for copy, applied in free:
            with self._scheduler.working_on(copy):
                failpoint("apply.plan", table=copy.route)
                source, failures = copy.table.source, self._route_states[copy.route].failures
                if less := smaller(applied, failures, partial(self._context.lake.table, written_to(copy, applied))):
                    applied, self._budgets[copy.id] = less
                budget = self._budgets.get(copy.id, self._config.apply.max_batch_bytes)
                budget = min(budget, self._config.apply.max_batch_bytes)
                steps.append(
                    planner.next_step(copy, applied, messages[source], budget, spans[source], limits.get(copy.route))
                )
        return [step for step in steps if step], len(steps) < len(free)

    def _spans(self, source: str, index: HeaderIndex, tables: Iterable[tuple[Copy, Applied]]) -> dict[TableName, Span]:
        """Only a cascade that passes through a parent needs the spans. They take in the idle routes too."""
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
        return spans_of(followed(parents))


def _windows(
    spark: SparkSession, topic: Topic, behind: Sequence[Applied], arrived: list[Message]
) -> Iterator[list[Message]]:
    """Yields the headers that tables behind the stream need, a bounded number at a time, and then the batch's."""
    if behind:
        oldest, end = topic.offsets().start, arrived[0].offset
        # An offset past the batch was recorded for a topic that has since been made anew.
        first = min(max(applied.topic_offset, oldest) if applied.topic_offset < end else oldest for applied in behind)
        for start in range(first, end, topic_reader.WINDOW_OFFSETS):
            offsets = range(start, min(start + topic_reader.WINDOW_OFFSETS, end))
            yield topic_reader.headers(topic_reader.read(spark, topic, offsets))[topic.name]
    yield arrived
