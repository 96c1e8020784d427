"""The jobs, alone and together."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cached_property, partial
from threading import Event
from typing import TYPE_CHECKING

from lakeflow_cdc.capture.job import CaptureJob
from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.config.watch import hides_more
from lakeflow_cdc.context import Context
from lakeflow_cdc.control.control import Control
from lakeflow_cdc.control.runs import RunLog
from lakeflow_cdc.maintain.job import MaintainJob
from lakeflow_cdc.model.error_policy import has_lost_spark, is_retryable
from lakeflow_cdc.model.errors import LakeflowError
from lakeflow_cdc.model.log.position import Epoch
from lakeflow_cdc.model.state.route_state import RouteState
from lakeflow_cdc.model.state.states import Stopped
from lakeflow_cdc.model.text.printable import lines
from lakeflow_cdc.publish.job import PublishJob
from lakeflow_cdc.rules.inheritance import SourceRules
from lakeflow_cdc.runtime.hiding_checks import require_matched, require_matched_in_topics
from lakeflow_cdc.runtime.recording import Recorder
from lakeflow_cdc.runtime.restarts import keep_running
from lakeflow_cdc.runtime.services import LazySpark, open_topics
from lakeflow_cdc.runtime.sharing import OtherCapture, have_applied
from lakeflow_cdc.runtime.threads import in_background, part_of, together
from lakeflow_cdc.snapshot import job as snapshot_job
from lakeflow_cdc.snapshot.job import SnapshotJob
from lakeflow_cdc.sources.protocol import ChangeSource
from lakeflow_cdc.telemetry.logs import log, log_and_continue
from lakeflow_cdc.telemetry.meters import CaptureMeter, Meters
from lakeflow_cdc.topic.client import Topic

if TYPE_CHECKING:
    from lakeflow_cdc.apply.job import ApplyJob

BESIDE_SECONDS = 2.0  # a snapshot of `run --once` that takes longer has capture run beside it
LAST_CAPTURE_SECONDS = 60.0  # for capture to catch up, before a `run` that has lost its Spark ends
# `run --once` ends even if some table is replaced again and again.
_MOST_ROUNDS = 20
_REPORT_SECONDS, _STATUS_SECONDS = 30, 10
Job = Callable[[Event], None]  # which ends once the event is set
Topics = Mapping[str, Topic]


@dataclass(frozen=True)
class Jobs:
    config: PipelineConfig
    sources: Mapping[str, ChangeSource]
    spark: LazySpark
    stop: Event
    meters: Meters = field(default_factory=Meters)

    def capture(self, once: bool, standby: bool = False) -> None:
        recorder = Recorder.without_spark(self.config, self.spark)
        with self._topics_for_sources() as topics:
            self._together(*(partial(self._capture, recorder, name, topics, once, standby) for name in self.sources))

    def snapshot(self) -> None:
        self.spark.start()
        with self._topics_for_sources() as topics:
            self._together(partial(self._snapshot, SnapshotJob(self.config, self.sources, topics, self.spark)))

    def apply(self, once: bool, report: Callable[[], None]) -> None:
        self.spark.start()
        with open_topics(self.config) as topics:
            require_matched_in_topics(self.config, self.sources, topics)
            applier = _Applier(self, topics)
            self._together(*[applier.once] if once else self._following(applier, report).values())
        if once:
            self._require_views()

    def epochs(self) -> dict[str, Epoch]:
        """Of the sources that have had a first run."""
        self.spark.start()
        with open_topics(self.config) as topics:
            saved = {source: topic.positions() for source, topic in topics.items()}
        return {source: positions.epoch for source, positions in saved.items() if positions.has_begun}

    def maintain(self) -> None:
        self._together(self._maintain_once)

    def run(self, report: Callable[[], None]) -> None:
        self.spark.start()
        with self._topics_for_sources() as topics:
            snapshots = partial(self._snapshots, SnapshotJob(self.config, self.sources, topics, self.spark, True))
            others = {"Copying": snapshots} | self._following(_Applier(self, topics), report)
            self._together(
                *(partial(self._capture, self.recorder, name, topics, False, False) for name in self.sources),
                *(partial(self._beside_capture, name, job) for name, job in others.items()),
            )

    def run_once(self) -> None:
        self.spark.start()
        with self._topics_for_sources() as topics:
            self._together(partial(self._catch_up, topics))
        self._require_views()

    @cached_property
    def recorder(self) -> Recorder:
        return Recorder.of(self.config)

    @cached_property
    def control(self) -> Control:
        return Context.open(self.config, self.spark).control

    @cached_property
    def publisher(self) -> PublishJob:
        return PublishJob(self.config, self.spark)

    @contextmanager
    def _topics_for_sources(self) -> Iterator[dict[str, Topic]]:
        with open_topics(self.config) as topics:
            require_matched(self.config, self.sources, topics)
            yield topics

    def _together(self, *jobs: Job) -> None:
        together([partial(job, self.stop) for job in jobs], self.stop)

    def _require_views(self) -> None:
        if failures := self.publisher.failures:
            raise LakeflowError(lines("The tables have landed, but some views were not refreshed.", *failures))

    def _catch_up(self, topics: Topics, stop: Event) -> None:
        """Apply may find that a table needs a new copy, which must then catch up in turn."""
        snapshot, applier = SnapshotJob(self.config, self.sources, topics, self.spark), _Applier(self, topics)
        # Runs that overlap on one machine take turns. Between machines, each of their jobs does.
        with replace(self.control.locks, cover_every_job=True).job("run-once", stop) as held:
            for _ in range(_MOST_ROUNDS if held else 0):
                self._copy_and_capture(snapshot, topics)
                if self.config.feeds:  # whose tables are known only once capture has seen them
                    self._snapshot(snapshot, stop)
                applier.once_or_wait(stop)
                left = {
                    route: route_state
                    for route, route_state in self.control.route_states().items()
                    if _needs_a_round(route_state)
                }
                if not left or stop.wait(min(map(_seconds_to_retry, left.values()))):
                    return
        if held:
            raise LakeflowError(
                f"After {_MOST_ROUNDS} rounds, these have not caught up: {', '.join(map(str, left))}. See `status`."
            )

    def _copy_and_capture(self, snapshot: SnapshotJob, topics: Topics) -> None:
        """Capture runs beside a long copy, so that a binlog purged meanwhile costs nothing."""
        failure = None
        with part_of(self.stop) as copying:
            beside = [partial(self._capture_beside, name, topics, copying) for name in self.sources]
            with in_background(beside, copying):
                try:
                    self._snapshot(snapshot, copying)
                except Exception as error:
                    if is_retryable(error) or copying.is_set():
                        raise
                    failure = error
                copying.set()
        try:
            # From here the log's end is past every high watermark, and past all that was committed at the call.
            self._together(*(partial(self._capture_to_the_end, name, topics) for name in self.sources))
        finally:
            if failure:  # only now, or a snapshot that fails at each run would lose the log
                raise failure

    def _capture_beside(self, name: str, topics: Topics, stop: Event) -> None:
        while not stop.wait(BESIDE_SECONDS):
            if not self._other_capture(name, topics).is_at_work(stop) and not stop.is_set():
                self._capture(self.recorder, name, topics, False, False, stop)
            stop.wait(1)  # between two looks at another

    def _capture_to_the_end(self, name: str, topics: Topics, stop: Event) -> None:
        if not self._other_capture(name, topics).catches_up(stop):
            self._capture(self.recorder, name, topics, True, False, stop)

    def _other_capture(self, name: str, topics: Topics) -> OtherCapture:
        return OtherCapture(name, self.sources[name], topics[name], RunLog.of(self.config), name in self.config.feeds)

    def _capture(self, recorder: Recorder, name: str, topics: Topics, once: bool, standby: bool, stop: Event) -> None:
        meter = self.meters.captures.setdefault(name, CaptureMeter())
        job = CaptureJob(self.sources[name], topics[name], SourceRules(self.config, name), self.config.hash_key, meter)
        with recorder.running("capture", stop, name, job.id, lambda: meter.complete_through):
            job.run(stop, once, standby)

    def _snapshot(self, job: SnapshotJob, stop: Event) -> None:
        with self.recorder.running("snapshot", stop):
            job.run(stop)

    def _snapshots(self, job: SnapshotJob, stop: Event) -> None:
        with self.recorder.running("snapshot", stop):
            job.run(stop, for_ever=True)
            _repeat(partial(job.run, stop, for_ever=True), snapshot_job.LOOK_SECONDS, stop)

    def _following(self, applier: "_Applier", report: Callable[[], None]) -> dict[str, Job]:
        """An apply with no end, and what goes with one."""
        holding, publisher = applier.holding, self.publisher
        refresh = partial(publisher.views.refresh_due, self.stop)
        jobs: dict[str, Job] = {
            "Apply": applier.for_ever,
            "The report": partial(_repeat, log_and_continue("The report")(report), _REPORT_SECONDS),
            "Writing _cdc_status": partial(_repeat, partial(_if_set, holding, publisher.write_status), _STATUS_SECONDS),
            "Refreshing the views": partial(_repeat, partial(_if_set, holding, refresh), 1),
        }
        if every := self.config.maintain.every:
            maintain = log_and_continue("Maintenance")(
                partial(self._maintain_beside, MaintainJob(self.config, self.spark))
            )
            jobs["Maintenance"] = partial(_repeat, partial(_if_set, holding, maintain), every.total_seconds())
        return jobs

    def _maintain_once(self, stop: Event) -> None:
        with self.recorder.running("maintain", stop):
            if failures := MaintainJob(self.config, self.spark).run(stop, beside_apply=False):
                raise LakeflowError(lines("Some tables were not maintained.", *failures))

    def _maintain_beside(self, job: MaintainJob) -> None:
        with part_of(self.stop) as stop, self.recorder.running("maintain", stop):
            for failure in job.run(stop, beside_apply=True):
                log.warning("Not maintained: %s", failure)

    def _beside_capture(self, name: str, job: Job, stop: Event) -> None:
        """It ends the others only for what a new start of all of them mends."""
        try:
            keep_running(name, job, stop, self._needs_a_new_start, self.recorder.cause_of)
        except Exception:
            if not stop.is_set() and not hides_more(self.config):
                log.warning("%s has lost its Spark. The process ends once capture has caught up", name)
                self._wait_for_capture(stop)
            raise

    def _needs_a_new_start(self, error: Exception) -> bool:
        if has_lost_spark(error) or hides_more(self.config):
            return True
        try:
            _ = self.spark().range(1).columns  # the loss of Spark may have come as any error
        except Exception:
            return True
        return False

    def _wait_for_capture(self, stop: Event) -> None:
        """So each start saves the log, even if Spark fails at every one."""
        now, deadline = datetime.now(UTC), time.monotonic() + LAST_CAPTURE_SECONDS
        while time.monotonic() < deadline and not stop.wait(0.2):
            if all(meter.complete_through and meter.complete_through >= now for meter in self.meters.captures.values()):
                return


@dataclass(frozen=True)
class _Applier:
    """One `ApplyJob` for all starts in a command, since a new one takes each open attempt for a death."""

    jobs: Jobs
    topics: Topics
    holding: Event = field(default_factory=Event)

    def for_ever(self, stop: Event) -> None:
        with self.jobs.recorder.running("apply", stop):
            self._run(stop, once=False)

    def once(self, stop: Event) -> None:
        with self.jobs.recorder.running("apply", stop):
            self._run(stop, once=True)

    def once_or_wait(self, stop: Event) -> None:
        """While another apply has the turn, which it may keep for ever, it is enough that that one catches up."""
        with part_of(stop) as done, self.jobs.recorder.running("apply", done) as recording:
            watch = partial(self._watch, done, lambda: recording.run.state == "waiting")
            with in_background([watch], done):
                self._run(done, once=True)
                done.set()

    def _watch(self, done: Event, is_waiting: Callable[[], bool]) -> None:
        goals = None
        while not done.wait(0.5):
            if is_waiting():
                goals = goals or {name: topic.positions().checkpoint for name, topic in self.topics.items()}
                if have_applied(self.jobs.control.route_states(), goals) and is_waiting():
                    done.set()
                else:
                    self.jobs.control.hurry.ask()

    def _run(self, stop: Event, once: bool) -> None:
        self._job.run(stop, once, self.holding, partial(self.jobs.publisher.run_once, stop))

    @cached_property
    def _job(self) -> "ApplyJob":
        jobs, session = self.jobs, self.jobs.spark()
        from lakeflow_cdc.apply.job import ApplyJob  # imports Spark, which capture alone must not

        return ApplyJob(jobs.config, jobs.sources, self.topics, session, jobs.meters)


def _needs_a_round(route_state: RouteState) -> bool:
    is_failing = route_state.is_active and route_state.failures and route_state.failures.cause
    return route_state.awaits_snapshot or bool(is_failing and not isinstance(route_state.current, Stopped))


def _seconds_to_retry(route_state: RouteState) -> float:
    due = route_state.failures.retry_at if route_state.failures and not route_state.awaits_snapshot else None
    return max((due - datetime.now(UTC)).total_seconds(), 0) if due else 0


def _repeat(job: Callable[[], None], seconds: float, stop: Event) -> None:
    while not stop.wait(seconds):
        job()


def _if_set(event: Event, job: Callable[[], None]) -> None:
    if event.is_set():
        job()
