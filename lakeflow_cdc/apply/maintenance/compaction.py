"""Compacts the tables that apply has changed, in short steps between its batches."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from threading import Event, Lock

from lakeflow_cdc.apply.steps import Step
from lakeflow_cdc.context import Context
from lakeflow_cdc.control.locking.fence import Fence
from lakeflow_cdc.control.locking.range_lock import RangeLock
from lakeflow_cdc.lake.compaction.plan import STEADY
from lakeflow_cdc.lake.compaction.progress import CompactionProgress
from lakeflow_cdc.lake.compaction.run import (
    STEP_BYTES,
    TABLES_IN_A_JOB,
    THREADS,
    Compaction,
    carry_out,
    copy_to_compact,
)
from lakeflow_cdc.lake.files.edits import NeedsSparkError
from lakeflow_cdc.lake.files.lookup import in_threads
from lakeflow_cdc.lake.formats import needs_single_writer
from lakeflow_cdc.model.error_policy import blame
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.model.state.failures import Work
from lakeflow_cdc.model.state.route_queries import by_target
from lakeflow_cdc.model.state.route_state import RouteStates
from lakeflow_cdc.rules.routing import layout_of
from lakeflow_cdc.telemetry.failpoints import failpoint
from lakeflow_cdc.telemetry.logs import log

WAIT_SECONDS = 5.0  # After this long, a batch leaves the step running.
# A table's files are checked after so many merges, or so many bytes of changes. On Spark's path a check costs more.
MERGES, _BYTES, _SPARKS_FACTOR = 8, 1 << 20, 4
# For each byte of changes, a step may read this many bytes, so that steps keep up with large batches.
_STEP_FOR_EACH_BYTE = 4
# For each byte of changes, apply may sort this many bytes. So disorder from other writers is left to maintenance.
_SORTED_FOR_EACH_BYTE = 8


@dataclass
class _Activity:
    """What apply has done to a table since it last checked the table's files. Losing this only delays a check."""

    merges: int = 0
    bytes: int = 0
    may_sort_bytes: int = 0
    needs_spark: bool = False
    progress: CompactionProgress = field(default_factory=CompactionProgress)

    @property
    def is_due(self) -> bool:
        factor = _SPARKS_FACTOR if self.needs_spark else 1
        return self.merges >= factor * MERGES or self.bytes >= factor * _BYTES or self.progress.is_behind


class Compactor:
    """Runs one compaction step at a time, in a thread of its own. A step takes all the tables that are due."""

    def __init__(self, context: Context, fence: Fence, stop: Event) -> None:
        self._context, self._fence, self._stop = context, fence, stop
        self._attempts = context.control.attempts["compaction"]
        self._activity: dict[TableName, _Activity] = {}  # The table that has waited longest comes first.
        self._table_locks: dict[TableName, RangeLock] = {}  # which the running step holds
        self._lock = Lock()
        self._running: Future[None] | None = None

    @property
    def busy_tables(self) -> set[TableName]:
        with self._lock:
            return set(self._table_locks)

    @property
    def due_tables(self) -> set[TableName]:
        """The tables whose files the next step would check."""
        with self._lock:
            return {name for name, activity in self._activity.items() if activity.is_due}

    def count(self, steps: Iterable[Step]) -> None:
        """Count the merges among the steps that apply has done."""
        with self._lock:
            for step in steps if self._context.config.maintain.every else ():
                if step.merge and step.destination == step.copy.route.target:
                    activity = self._activity.setdefault(step.destination, _Activity())
                    activity.merges += 1
                    activity.bytes += step.merge.rows.bytes
                    activity.may_sort_bytes += _SORTED_FOR_EACH_BYTE * step.merge.rows.bytes

    def step(self, route_states: RouteStates, busy_tables: Collection[TableName]) -> None:
        """Start a step if any table is due. An error is raised only if it is not one table's."""
        if self._is_running(0) or self._stop.is_set():
            return
        # The locks are taken here and not in the thread, so that a job which ends after this batch waits for them.
        if copies := self._lock_due_tables(route_states, busy_tables):
            pool = ThreadPoolExecutor(1)
            self._running = pool.submit(self._compact, copies)
            pool.shutdown(wait=False)
            self._is_running(WAIT_SECONDS)

    def _is_running(self, timeout: float) -> bool:
        """Wait up to `timeout` seconds for the running step, and return whether it is still running."""
        if running := self._running:
            if wait([running], timeout).not_done:
                return True
            self._running = None
            running.result()
        return False

    def _lock_due_tables(self, route_states: RouteStates, busy_tables: Collection[TableName]) -> dict[TableName, Copy]:
        """Lock the tables for the next step, and return a copy of each.

        A table gets a step to itself if it is on Spark's path, which is slow, or if it may have killed a step.
        """
        with self._lock:
            due = {
                name: activity
                for name, activity in self._activity.items()
                if activity.is_due and name not in busy_tables
            }
        if not due:
            return {}
        routes = by_target(route_states)
        copies, failures_by_table, now = dict[TableName, Copy](), self._attempts.failures(), datetime.now(UTC)
        locks = {name: self._context.control.locks.table(name) for name in due}
        for name, activity in due.items():
            copy, failures = copy_to_compact(routes.get(name, {}).values()), failures_by_table.get(str(name))
            is_alone = activity.needs_spark or bool(failures and failures.may_be_too_large)
            if not copy or (failures and not failures.is_due(now)) or (is_alone and copies):
                continue
            if locks[name].acquire(blocking=False):
                copies[name] = copy
                with self._lock:
                    self._table_locks[name] = locks[name]
                if is_alone or len(copies) == TABLES_IN_A_JOB:
                    break
        return copies

    def _compact(self, copies: Mapping[TableName, Copy]) -> None:
        try:
            self._attempts.begin({str(name): Work(f"The compaction of {name}", is_resumable=False) for name in copies})
            plans = in_threads(partial(self._plan, is_alone=len(copies) == 1), list(copies.values()), THREADS)
            steps, ended, put_off = list[Compaction](), dict[TableName, Exception | None](), list[TableName]()
            for name, plan in zip(copies, plans, strict=True):
                if isinstance(plan, Exception):
                    ended[name] = plan
                elif not plan or sum(step.size for step in steps) >= STEP_BYTES:
                    put_off.append(name)
                elif (step := self._next_step(plan)).pieces:
                    steps.append(step)
                else:
                    ended[name] = None
            self._attempts.withdraw(list(map(str, put_off)))
            self._unlock(put_off)
            self._end(ended)
            self._end(self._carry_out(steps))
        finally:
            self._unlock(self.busy_tables)

    def _plan(self, copy: Copy, is_alone: bool) -> Compaction | Exception | None:
        """Return the table's plan or its error. Return None if it turns out to need Spark, and so a step of its own."""
        activity = self._activity[copy.route.target]
        try:
            failpoint("apply.compact", table=copy.route.target)
            compaction = Compaction.of(self._context.lake, copy, layout_of(self._context.config, copy.route), STEADY)
            planned = activity.progress.plan(compaction) if is_alone else compaction.planned_on_files()
        except NeedsSparkError:
            activity.needs_spark = True
            return None
        except Exception as error:
            if blame(error) != "table":
                raise
            return error
        activity.needs_spark = not planned.version
        return planned

    def _next_step(self, planned: Compaction) -> Compaction:
        with self._lock:
            activity = self._activity[planned.name] = self._activity.pop(planned.name)
            may_sort = (
                activity.may_sort_bytes > 0 and not activity.needs_spark
            )  # Spark may have to sort the whole table.
            step = activity.progress.next_step(planned, max(STEP_BYTES, _STEP_FOR_EACH_BYTE * activity.bytes), may_sort)
            activity.merges = activity.bytes = 0
            activity.may_sort_bytes -= step.sorted_bytes
        return step

    def _carry_out(self, steps: list[Compaction]) -> dict[TableName, Exception | None]:
        try:
            errors = carry_out(steps, self._context.lake.session, self._committing)
        except Exception as error:  # The whole job has failed, as when a task runs out of memory.
            if blame(error) != "table":
                raise
            errors = [error] * len(steps)
        outcomes = list(zip(steps, errors, strict=True))
        for step in (step for step, outcome in outcomes if not outcome):
            log.debug("%s: compacted %d bytes", step.name, step.size)
        return {step.name: self._activity[step.name].progress.absorb(step, outcome) for step, outcome in outcomes}

    def _end(self, errors: Mapping[TableName, Exception | None]) -> None:
        """Record the tables' outcomes, and unlock them.

        The attempts end before the locks are released, since a job that is ending waits only for the locks.
        """
        with self._lock:
            for name, error in errors.items():
                activity = self._activity[name]
                activity.needs_spark |= activity.progress.needs_spark
                if error or not activity.progress.is_behind:
                    activity.progress = CompactionProgress(is_behind=bool(error))
        self._attempts.end({str(name): error for name, error in errors.items()})
        self._unlock(errors)

    def _unlock(self, names: Iterable[TableName]) -> None:
        with self._lock:
            for name in names:
                self._table_locks.pop(name).release()

    @contextmanager
    def _committing(self, compaction: Compaction) -> Iterator[None]:
        """Fence a compaction's commit.

        A compaction changes no row. So a late commit harms only Delta on S3, where two commits can get the same
        version.
        """
        fence, may_collide = self._fence, needs_single_writer(self._context.config)
        if may_collide and not compaction.version:
            with fence.writing(compaction.name, self._context.signatures.sign):
                yield
        else:
            fence.token.require()
            yield
            fence.require_unreplaced([compaction.name] if may_collide else [])
