"""Runs one job at a time: capture, snapshot, apply or maintain. `supervisor` and `run_once` combine them."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from threading import Event
from typing import TYPE_CHECKING

from lakeflow_cdc.capture.job import CaptureJob
from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.maintain.job import MaintainJob
from lakeflow_cdc.model.errors import LakeflowError
from lakeflow_cdc.model.state.runs import JobName
from lakeflow_cdc.model.text.printable import lines
from lakeflow_cdc.publish.job import PublishJob
from lakeflow_cdc.rules.inheritance import SourceRules
from lakeflow_cdc.runtime.hiding_checks import require_matched, require_matched_in_topics
from lakeflow_cdc.runtime.recording import Recorder
from lakeflow_cdc.runtime.services import LazySpark, open_topics
from lakeflow_cdc.runtime.threads import part_of, together
from lakeflow_cdc.snapshot.job import SnapshotJob
from lakeflow_cdc.sources.protocol import ChangeSource
from lakeflow_cdc.telemetry.logs import log, log_and_continue
from lakeflow_cdc.telemetry.meters import CaptureMeter, Meters
from lakeflow_cdc.topic.client import Topic

if TYPE_CHECKING:
    from lakeflow_cdc.apply.job import ApplyJob
    from lakeflow_cdc.apply.requests.protocol import RequestKinds

_REPORT_SECONDS, _STATUS_SECONDS = 30, 10
Job = Callable[[Event], None]  # A job ends once the event is set.
Topics = Mapping[str, Topic]


@dataclass(frozen=True)
class Jobs:
    """The jobs of one command. Each job records its run for `status`, and all of them end once `stop` is set."""

    config: PipelineConfig
    sources: Mapping[str, ChangeSource]
    spark: LazySpark
    stop: Event
    meters: Meters = field(default_factory=Meters)
    request_kinds: "RequestKinds" = dict  # Apply carries out the requests of `ops`, which it cannot import.
    on_start: Callable[[], None] = lambda: None  # called whenever jobs have passed their checks, and are about to run

    def capture(self, once: bool, standby: bool = False) -> None:
        recorder = Recorder.without_spark(self.config, self.spark)
        with self.checked_topics() as topics:
            capture = partial(self.capture_source, recorder=recorder, once=once, standby=standby)
            self.together(*(partial(capture, name, topics) for name in self.sources))

    def snapshot(self) -> None:
        self.spark.prepare()
        with self.checked_topics() as topics, self.recorder.retained_logs(self.sources):
            self.together(partial(self.run_snapshot, SnapshotJob(self.config, self.sources, topics, self.spark)))

    def apply(self, once: bool, report: Callable[[], None]) -> None:
        self.spark.prepare(for_merges=True)
        with open_topics(self.config, import_apply) as topics:
            require_matched_in_topics(self.config, self.sources, topics)
            applier = Applier(self, topics)
            self.together(*[applier.once] if once else self.continuous_apply(applier, report).values())
        if once:
            self.require_views()

    def maintain(self) -> None:
        self.together(self._maintain_once)

    def require_startable(self, names: Collection[JobName]) -> None:
        """Make the checks with which those jobs begin. The file is not in force, so its retention is not set."""
        kafka = self.config.kafka.model_copy(update={"retention": None})
        require = require_matched_in_topics if set(names) == {"apply"} else require_matched
        with open_topics(self.config.with_keys({"kafka": kafka})) as topics:
            require(self.config, self.sources, topics)

    # The rest are the parts that the methods above share with `run` and `run --once`.

    @cached_property
    def recorder(self) -> Recorder:
        return Recorder.of(self.config)

    @cached_property
    def publisher(self) -> PublishJob:
        return PublishJob(self.config, self.spark)

    @contextmanager
    def checked_topics(self, meanwhile: Callable[[], object] = lambda: None) -> Iterator[dict[str, Topic]]:
        """Open the topics, and refuse to go on if a rule that hides data matches nothing in the sources."""
        with open_topics(self.config, meanwhile) as topics:
            require_matched(self.config, self.sources, topics)
            yield topics

    def together(self, *jobs: Job) -> None:
        """Run the jobs side by side until all have ended. The first failure stops the others."""
        self.on_start()
        together([partial(job, self.stop) for job in jobs], self.stop)

    def require_views(self) -> None:
        if failures := self.publisher.failures:
            raise LakeflowError(lines("The tables have landed, but some views were not refreshed.", *failures))

    def capture_source(
        self, name: str, topics: Topics, stop: Event, *, recorder: Recorder, once: bool = False, standby: bool = False
    ) -> None:
        meter = self.meters.captures.setdefault(name, CaptureMeter())
        job = CaptureJob(self.sources[name], topics[name], SourceRules(self.config, name), self.config.hash_key, meter)
        with (
            recorder.running("capture", stop, name, job.id, lambda: meter.complete_through),
            recorder.retained_logs({name: self.sources[name]}),
        ):
            job.run(stop, once, standby)

    def run_snapshot(self, job: SnapshotJob, stop: Event) -> None:
        with self.recorder.running("snapshot", stop):
            job.run(stop)

    def continuous_apply(self, applier: "Applier", report: Callable[[], None]) -> dict[str, Job]:
        """Return an apply with no end and the periodic jobs that go with it, by their names in the log.

        The periodic jobs that write to the lake run only while this process holds apply's lock.
        """
        has_lock, publisher = applier.has_lock, self.publisher
        refresh = partial(publisher.views.refresh_due, self.stop)
        jobs: dict[str, Job] = {
            "Apply": applier.forever,
            "The report": partial(repeat, log_and_continue("The report")(report), _REPORT_SECONDS),
            "Writing _cdc_status": partial(repeat, partial(_if_set, has_lock, publisher.write_status), _STATUS_SECONDS),
            "Refreshing the views": partial(repeat, partial(_if_set, has_lock, refresh), 1),
        }
        if every := self.config.maintain.every:
            one_pass = partial(self._maintain_beside_apply, MaintainJob(self.config, self.spark))
            maintain = log_and_continue("Maintenance")(one_pass)
            jobs["Maintenance"] = partial(repeat, partial(_if_set, has_lock, maintain), every.total_seconds())
        return jobs

    def _maintain_once(self, stop: Event) -> None:
        with self.recorder.running("maintain", stop):
            if failures := MaintainJob(self.config, self.spark).run(stop, beside_apply=False):
                raise LakeflowError(lines("Some tables were not maintained.", *failures))

    def _maintain_beside_apply(self, job: MaintainJob) -> None:
        with part_of(self.stop) as stop, self.recorder.running("maintain", stop):
            for failure in job.run(stop, beside_apply=True):
                log.warning("Not maintained: %s", failure)


@dataclass(frozen=True)
class Applier:
    """Starts apply, as often as a command needs.

    All starts share one `ApplyJob`, because a new `ApplyJob` would count each open attempt as a crash.
    """

    jobs: Jobs
    topics: Topics
    has_lock: Event = field(default_factory=Event)  # set while this process holds apply's lock

    def forever(self, stop: Event) -> None:
        with self.jobs.recorder.running("apply", stop):
            self.run(stop, once=False)

    def once(self, stop: Event) -> None:
        with self.jobs.recorder.running("apply", stop):
            self.run(stop, once=True)

    def run(self, stop: Event, once: bool) -> None:
        """Run apply. The caller records the run."""
        self._job.run(stop, once, self.has_lock, partial(self.jobs.publisher.run_once, stop))

    @cached_property
    def _job(self) -> "ApplyJob":
        jobs = self.jobs
        return import_apply()(jobs.config, jobs.sources, self.topics, jobs.spark, jobs.meters, jobs.request_kinds)


def import_apply() -> "type[ApplyJob]":
    """Import the apply job. This imports Spark, which capture alone must not do."""
    from lakeflow_cdc.apply.job import ApplyJob

    return ApplyJob


def repeat(action: Callable[[], None], seconds: float, stop: Event) -> None:
    """Wait so many seconds and then call `action`, again and again, until `stop` is set."""
    while not stop.wait(seconds):
        action()


def _if_set(event: Event, action: Callable[[], None]) -> None:
    if event.is_set():
        action()
