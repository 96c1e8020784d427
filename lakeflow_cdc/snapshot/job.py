"""The snapshot job. It begins the copies that are missing, and reads every unfinished copy to its end."""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from functools import cache, partial
from threading import Event

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.context import Context
from lakeflow_cdc.control.captures import is_capturing
from lakeflow_cdc.control.locking.fence import Fence
from lakeflow_cdc.control.runs import RunLog
from lakeflow_cdc.model.errors import TransientError
from lakeflow_cdc.model.log.position import Epoch
from lakeflow_cdc.model.text.spark_sql import SparkSource
from lakeflow_cdc.snapshot import plan
from lakeflow_cdc.snapshot.begin.copy_planner import CopyPlanner, PlannerMemory
from lakeflow_cdc.snapshot.copier import Copier
from lakeflow_cdc.snapshot.log_fingerprints import LogFingerprints
from lakeflow_cdc.sources.protocol import ChangeSource, Session, TableSession, readable
from lakeflow_cdc.telemetry.outages import Retries
from lakeflow_cdc.telemetry.progress import CopyProgress
from lakeflow_cdc.topic.client import Topic

CHECK_SECONDS = 10.0  # between two checks for tables that need a copy
_WAIT_CHECK_SECONDS = 0.5  # between two checks while a copy waits for capture, and nothing else is to do


class SnapshotJob:
    """Holds the job's lock, its fence and its sessions, and drives `CopyPlanner` and `Copier`."""

    def __init__(
        self,
        config: PipelineConfig,
        sources: Mapping[str, ChangeSource],
        topics: Mapping[str, Topic],
        spark: SparkSource,
        beside_apply: bool = False,
        before_capture: bool = False,
    ) -> None:
        """`before_capture` says that the caller runs capture after each `run`, and goes on while `awaits_capture`."""
        self._beside_apply, self._before_capture = beside_apply, before_capture
        self._called_at, self._is_forever = 0.0, False
        self._config, self._topics = config, topics
        self._unpinned = {name: source.with_topic(topics[name]) for name, source in sources.items()}
        self._epochs: dict[str, Epoch] = {}
        self._sources: dict[str, ChangeSource] = {}  # each pinned to its epoch
        self._memory = PlannerMemory()
        self._context = Context.open(config, spark)
        self._control = self._context.control

    @property
    def awaits_capture(self) -> bool:
        """Whether the last `run` has left a copy that can begin once capture has run."""
        return bool(self._memory.waits.unreported)

    def run(self, stop: Event, forever: bool = False) -> None:
        """Copy until no table is left to copy. An outage is waited out for a limited time, or `forever`."""
        self._called_at, self._is_forever = time.monotonic(), forever
        if not forever:  # capture has run since the last call, and may have begun another epoch
            self._epochs, self._memory.round_robin = {}, None
        retries = Retries("Copying", stop, forever)
        retries.run(partial(self._attempt, stop, retries))

    def _attempt(self, stop: Event, retries: Retries) -> None:
        try:
            while self._run(stop, retries):
                self._control.snapshot_turns.give_way(stop)
        except Exception:
            self._epochs = {}  # capture may have begun another epoch
            raise

    def _run(self, stop: Event, retries: Retries) -> bool:
        """Copy under the job's lock, and return whether the lock was given up early for a request."""
        with self._control.locks.job("snapshot", stop) as has_lock, ExitStack() as stack:
            if not has_lock:
                return False
            fence = stack.enter_context(Fence.held(self._control, self._context.signatures, "snapshot"))
            self._epochs = self._epochs or {name: self._epoch(name, stop) for name in self._unpinned}
            self._sources = {name: self._unpinned[name].for_epoch(epoch) for name, epoch in self._epochs.items()}
            sessions = {name: stack.enter_context(source.connect()) for name, source in self._sources.items()}
            copy_planner = CopyPlanner(self._context, self._sources, sessions, self._epochs, self._topics, self._memory)
            stack.enter_context(self._control.attempts["snapshot"].running(partial(self._attempt_keys, copy_planner)))
            copier = cache(lambda: self._copier(sessions, fence, stack, stop))
            return self._copy_all(copy_planner, copier, stop, retries)

    def _attempt_keys(self, copy_planner: CopyPlanner) -> set[str]:
        """Return the attempt keys of the work whose failures still count."""
        copies = (copied.copy for copied in self._control.copies.read().values())
        return {copy.id for copy in copies if copy and not copy.finished} | copy_planner.attempt_keys()

    def _copy_all(self, copy_planner: CopyPlanner, copier: Callable[[], Copier], stop: Event, retries: Retries) -> bool:
        """Copy until each table is copied or stopped. New tables begin between waves, so none waits for a large one.

        Return True if it ends before that, because a request wants the job's lock.
        """
        tried = set[str]()
        while not stop.is_set():
            unbegun, checked_at, has_copied = copy_planner.begin_copies(), time.monotonic(), False
            while not stop.is_set() and not (has_copied and time.monotonic() > checked_at + CHECK_SECONDS):
                left_out = {*unbegun, *self._memory.waits.by_route}
                begun = {route: state for route, state in self._control.route_states().items() if route not in left_out}
                waves = plan.next_waves(plan.unfinished(begun), datetime.now(UTC), tried)
                if not waves.has_work:
                    break
                copier().copy(waves)
                retries.succeeded()
                has_copied = True
                tried.update([waves.apart.id] if waves.apart else [])
            if has_copied and self._control.snapshot_turns.is_wanted():
                return True
            if has_copied or stop.is_set():
                continue  # check once more, since DDL may have voided a copy
            retry_times = [waves.retry_at, *(failures.awaited_retry for failures in unbegun.values())]
            if self._waits_for_capture(stop):
                retry_times.append(datetime.now(UTC) + timedelta(seconds=_WAIT_CHECK_SECONDS))
            if not (next_retry := min(filter(None, retry_times), default=None)):
                return False
            if self._control.snapshot_turns.is_wanted():
                return True
            stop.wait(min((next_retry - datetime.now(UTC)).total_seconds(), CHECK_SECONDS))
        return False

    def _waits_for_capture(self, stop: Event) -> bool:
        """Return whether to wait here for a copy that waits for capture. With no capture to wait for, report it."""
        waits, runs = self._memory.waits, RunLog.of(self._config)
        is_running = cache(lambda name: self._is_forever or is_capturing(name, self._topics[name], runs, stop))
        awaited = {
            route
            for route, wait in waits.unreported.items()
            if not self._before_capture or wait.since < self._called_at
        }
        waits.report(self._control, lambda route, _: route in awaited and not is_running(route.table.source))
        return not awaited.isdisjoint(waits.unreported)

    def _copier(self, sessions: Mapping[str, Session], fence: Fence, stack: ExitStack, stop: Event) -> Copier:
        # The sessions are already open, so no restore can go unnoticed between here and the next log fingerprint.
        if self._epochs != {name: self._epoch(name, stop) for name in self._unpinned}:
            raise TransientError("Capture has gone over to another log.")
        self._context.lake.session()  # so that Spark's start does not count against the copy's rate
        sources = readable(self._sources)  # a feed's tables begin with a finished, empty copy
        table_sessions = {name: session for name, session in sessions.items() if isinstance(session, TableSession)}
        return Copier(
            self._context,
            sources,
            table_sessions,
            self._epochs,
            self._memory.captured_to,
            LogFingerprints(sources, table_sessions, self._topics),
            fence,
            stack.enter_context(CopyProgress()),
            self._beside_apply,
        )

    def _epoch(self, name: str, stop: Event) -> Epoch:
        """Return the source's epoch. This also fixes where capture begins, before any watermark is taken."""
        source = self._unpinned[name]
        saved = source.started(self._topics[name], stop)
        if source.resume_point(saved.epoch, saved.cursor, saved.log_fingerprint).epoch != saved.epoch:
            raise TransientError(f"The source {name} has another log now. Capture must go over to it first: run it.")
        self._memory.captured_to[name] = saved.checkpoint.after if saved.checkpoint else None
        return saved.epoch
