"""The three jobs, alone and together."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from threading import Event
from typing import TYPE_CHECKING

from lakeflow_cdc.capture.job import CaptureJob
from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.runtime.services import open_topics, start_spark
from lakeflow_cdc.runtime.threads import in_background, together
from lakeflow_cdc.snapshot.job import SnapshotJob
from lakeflow_cdc.sources.protocol import Source
from lakeflow_cdc.topic.client import Topic

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

_NEW_TABLES_SECONDS = 15
_REPORT_SECONDS = 30


@dataclass(frozen=True)
class Jobs:
    config: PipelineConfig
    sources: Mapping[str, Source]
    given_spark: "SparkSession | None"
    stop: Event

    def capture(self, once: bool) -> None:
        with open_topics(self.config) as topics:
            together(self._captures(topics, self.stop, once), self.stop)

    def snapshot(self) -> None:
        spark = start_spark(self.config, self.given_spark)
        with open_topics(self.config) as topics:
            together([partial(SnapshotJob(self.config, self.sources, topics).run, spark.result, self.stop)], self.stop)

    def apply(self, once: bool, report: Callable[[], None]) -> None:
        spark = start_spark(self.config, self.given_spark)
        with open_topics(self.config) as topics:
            reports = [] if once else [partial(self._repeat, report, _REPORT_SECONDS, False)]
            together([partial(self._apply, spark.result, topics, once), *reports], self.stop)

    def run(self, report: Callable[[], None]) -> None:
        spark = start_spark(self.config, self.given_spark)
        with open_topics(self.config) as topics:
            snapshot = partial(SnapshotJob(self.config, self.sources, topics).run, spark.result, self.stop)
            jobs: list[Callable[[], None]] = [
                *self._captures(topics, self.stop, once=False),
                partial(self._repeat, snapshot, _NEW_TABLES_SECONDS, True),
                partial(self._apply, spark.result, topics, False),
                partial(self._repeat, report, _REPORT_SECONDS, False),
            ]
            together(jobs, self.stop)

    def run_once(self) -> None:
        spark = start_spark(self.config, self.given_spark)
        with open_topics(self.config) as topics:
            together([partial(self._catch_up, spark.result, topics)], self.stop)

    def _catch_up(self, spark: "Callable[[], SparkSession]", topics: Mapping[str, Topic]) -> None:
        # Capture runs beside the copy, so that a binlog purged meanwhile costs nothing.
        copied = Event()
        with in_background(self._captures(topics, copied, once=False), copied):
            SnapshotJob(self.config, self.sources, topics).run(spark, self.stop)
            copied.set()
        # From here the log's end is past every high watermark, and past all that was committed at the call.
        together(self._captures(topics, self.stop, once=True), self.stop)
        self._apply(spark, topics, True)

    def _captures(self, topics: Mapping[str, Topic], stop: Event, once: bool) -> list[Callable[[], None]]:
        return [partial(CaptureJob(source, topics[name]).run, stop, once) for name, source in self.sources.items()]

    def _apply(self, spark: "Callable[[], SparkSession]", topics: Mapping[str, Topic], once: bool) -> None:
        session = spark()
        from lakeflow_cdc.apply.job import ApplyJob  # imports Spark, which capture alone must not

        ApplyJob(self.config, self.sources, topics).run(session, self.stop, once)

    def _repeat(self, job: Callable[[], None], seconds: float, at_once: bool) -> None:
        if at_once:
            job()
        while not self.stop.wait(seconds):
            job()
