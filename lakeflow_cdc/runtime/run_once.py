"""`run --once`: runs snapshot, capture and apply in turn, until the lake has all that was committed at the start.

It never takes a job over from another process, which may outlast it. It waits for that process to do the work instead.

A run that finds nothing to copy or merge starts no Spark. The jobs do all that they always do, and Spark starts when
one of them asks for it, or earlier if it is certain to be needed: at the first run, and once capture has found rows.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from threading import Event

from lakeflow_cdc.context import Context
from lakeflow_cdc.control.runs import RunLog
from lakeflow_cdc.model.error_policy import is_retryable
from lakeflow_cdc.model.errors import LakeflowError
from lakeflow_cdc.model.state.progress import awaits_capture
from lakeflow_cdc.model.state.route_state import RouteState
from lakeflow_cdc.model.state.states import Stopped
from lakeflow_cdc.runtime.jobs import Applier, Jobs, Topics, import_apply
from lakeflow_cdc.runtime.sharing import OtherCapture, have_applied
from lakeflow_cdc.runtime.threads import in_background, part_of
from lakeflow_cdc.snapshot.job import SnapshotJob
from lakeflow_cdc.sources.protocol import RereadableSource, readable
from lakeflow_cdc.waiting import wait_until

CAPTURE_DELAY_SECONDS = 2.0  # If the snapshot job takes longer than this, capture runs beside it.
_REQUEST_POLL_SECONDS = 0.25
_MAX_ROUNDS = 20  # The command ends even if some table is replaced again and again.


def run_once(jobs: Jobs) -> None:
    def meanwhile() -> None:
        with suppress(Exception):  # The jobs meet the same error, and wait if it is an outage.
            if not Context.open(jobs.config, jobs.spark).control.copies.read():
                jobs.spark.prepare()
        import_apply()

    with jobs.checked_topics(meanwhile) as topics:
        jobs.together(_RunOnce(jobs, topics).run)
    jobs.require_views()


class _RunOnce:
    def __init__(self, jobs: Jobs, topics: Topics) -> None:
        self._jobs, self._topics = jobs, topics
        self._snapshot = SnapshotJob(jobs.config, jobs.sources, topics, jobs.spark, before_capture=True)
        self._applier = Applier(jobs, topics)
        self._control = Context.open(jobs.config, jobs.spark).control
        self._captured_at = datetime.now(UTC)  # when capture last set out for the end of the log

    def run(self, stop: Event) -> None:
        """Repeat the jobs in rounds, since apply may find that a table needs a new copy, which must catch up too.

        A copy that waits for capture also begins in the next round.
        """
        # Overlapping runs on one machine wait for this lock. Between machines, each job waits for its own lock.
        with replace(self._control.locks, cover_every_job=True).job("run-once", stop) as has_lock:
            if not has_lock:
                return
            for _ in range(_MAX_ROUNDS):
                self._copy_and_capture()
                if self._jobs.config.feeds:  # A feed's tables are known only once capture has seen them.
                    self._jobs.run_snapshot(self._snapshot, stop)
                self._apply_or_wait(stop)
                route_states = self._control.route_states()
                behind = {route: state for route, state in route_states.items() if _needs_another_round(state)}
                pauses = [0.0] if self._snapshot.awaits_capture else list(map(_seconds_to_retry, behind.values()))
                if not pauses or stop.wait(min(pauses)):
                    return
        raise LakeflowError(
            f"After {_MAX_ROUNDS} rounds, these have not caught up: {', '.join(map(str, behind))}. See `status`."
        )

    def _copy_and_capture(self) -> None:
        """Make the copies, and then capture to the end of the log.

        Capture also runs beside a long copy, so that nothing is lost if the source purges its log meanwhile.
        """
        jobs, failure = self._jobs, None
        with part_of(jobs.stop) as copy_ended:
            captures = [partial(self._capture_beside_copy, name, copy_ended) for name in jobs.sources]
            with in_background(captures, copy_ended):
                try:
                    jobs.run_snapshot(self._snapshot, copy_ended)
                except Exception as error:
                    if is_retryable(error) or copy_ended.is_set():
                        raise
                    failure = error
                copy_ended.set()
        self._captured_at = datetime.now(UTC)
        try:
            # From here the log's end is past every high watermark, and past all that was committed at the call.
            with part_of(jobs.stop) as captured, in_background([partial(self._prepare_for_rows, captured)], captured):
                jobs.together(*(partial(self._capture_to_the_end, name) for name in jobs.sources))
                captured.set()
        finally:
            if failure:  # Raised only after capture, or a snapshot job that fails at each run would lose the log.
                raise failure

    def _prepare_for_rows(self, captured: Event) -> None:
        """Start Spark as soon as capture has sent a row, which may be as it ends."""

        def has_rows() -> bool:
            return any(meter.row_images for meter in list(self._jobs.meters.captures.values()))

        if wait_until(has_rows, every=0.05, stop=captured) or has_rows():
            self._jobs.spark.prepare(for_merges=True)

    def _capture_beside_copy(self, name: str, stop: Event) -> None:
        while not stop.wait(CAPTURE_DELAY_SECONDS):
            if not self._other_capture(name).is_running(stop) and not stop.is_set():
                self._jobs.capture_source(name, self._topics, stop, recorder=self._jobs.recorder)
            stop.wait(1)  # between two checks for another capture

    def _capture_to_the_end(self, name: str, stop: Event) -> None:
        if not self._other_capture(name).catches_up(stop):
            self._jobs.capture_source(name, self._topics, stop, recorder=self._jobs.recorder, once=True)

    def _capture_when_asked(self, name: str, last_request: bytes | None, stop: Event) -> None:
        """Capture to the end of the log whenever apply has read rows from the source, and needs the changes since."""
        while not stop.wait(_REQUEST_POLL_SECONDS):
            if (request := self._control.capture_requests.last_request()) != last_request:
                last_request = request
                self._capture_to_the_end(name, stop)

    def _other_capture(self, name: str) -> OtherCapture:
        config = self._jobs.config
        return OtherCapture(name, self._jobs.sources[name], self._topics[name], RunLog.of(config), name in config.feeds)

    def _apply_or_wait(self, stop: Event) -> None:
        """Run apply once. If another apply holds the lock, which it may do forever, wait until it has caught up."""
        with part_of(stop) as done, self._jobs.recorder.running("apply", done) as recording:
            watch = partial(self._watch_other_apply, done, lambda: recording.run.state == "waiting")
            # Only a source whose log cannot be read again has apply wait for capture.
            names = [
                name
                for name, source in readable(self._jobs.sources).items()
                if not isinstance(source, RereadableSource)
            ]
            request = self._control.capture_requests.last_request() if names else None
            captures = [partial(self._capture_when_asked, name, request, done) for name in names]
            with in_background([watch, *captures], done):
                self._applier.run(done, once=True)
                done.set()

    def _watch_other_apply(self, done: Event, is_waiting: Callable[[], bool]) -> None:
        """Set `done` if the tables catch up while this process is still waiting for apply's lock."""
        goals = None
        while not done.wait(0.5):
            if is_waiting():
                goals = goals or {name: topic.positions().checkpoint for name, topic in self._topics.items()}
                if have_applied(self._control.route_states(), goals, self._captured_at) and is_waiting():
                    done.set()
                else:
                    self._control.hurry.ask()


def _needs_another_round(route_state: RouteState) -> bool:
    is_failing = route_state.is_active and route_state.failures and route_state.failures.cause
    is_behind = route_state.is_active and route_state.applied and awaits_capture(route_state.applied)
    return route_state.awaits_snapshot or bool(
        (is_failing or is_behind) and not isinstance(route_state.current, Stopped)
    )


def _seconds_to_retry(route_state: RouteState) -> float:
    due = route_state.failures.retry_at if route_state.failures and not route_state.awaits_snapshot else None
    return max((due - datetime.now(UTC)).total_seconds(), 0) if due else 0
