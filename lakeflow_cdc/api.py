"""`Pipeline`: every command, as a method."""

import copy
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, Any, get_args

import pyarrow as pa

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.config.watch import hides_more
from lakeflow_cdc.demo.run import Demo, run_demo
from lakeflow_cdc.lake.sql.session_settings import settings_restored
from lakeflow_cdc.model.errors import ConfigError, SourceError
from lakeflow_cdc.model.names import Selection
from lakeflow_cdc.model.spark_errors import spark_errors
from lakeflow_cdc.model.state.runs import JobName
from lakeflow_cdc.ops.check.job import Check, check, kafka_problems, lake_problems
from lakeflow_cdc.ops.erase.results import Erasure
from lakeflow_cdc.ops.resnapshot import request
from lakeflow_cdc.ops.status.tables import Reporter, Status, read_status
from lakeflow_cdc.ops.verify.results import Verification
from lakeflow_cdc.pipeline_file import load
from lakeflow_cdc.rules.exposure import may_hide
from lakeflow_cdc.rules.matching import reading_rule
from lakeflow_cdc.runtime.jobs import Jobs
from lakeflow_cdc.runtime.recording import Recorder
from lakeflow_cdc.runtime.run_once import run_once
from lakeflow_cdc.runtime.services import LazySpark, open_topics
from lakeflow_cdc.runtime.stop_event import StopEvent
from lakeflow_cdc.runtime.supervisor import Supervisor
from lakeflow_cdc.sources.protocol import readable
from lakeflow_cdc.sources.registry import open_source
from lakeflow_cdc.subscribe.consumer import Consumer
from lakeflow_cdc.subscribe.stops import Stops
from lakeflow_cdc.subscribe.subscription import Start, Subscription, table_globs
from lakeflow_cdc.subscribe.tail import Format, Tail
from lakeflow_cdc.telemetry.logs import log, require_none_fatal
from lakeflow_cdc.telemetry.meters import Meters
from lakeflow_cdc.topic.client import Topic

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

_OF_RUN: Sequence[JobName] = ("capture", "snapshot", "apply")


class Pipeline:
    """A pipeline file, or a dict with the same keys. Paths in a dict are relative to the working directory.

    Methods raise ConfigError or SourceError for what a person must put right first, and LakeflowError otherwise.
    A table that stops raises nothing: look at the Status that comes back.
    """

    def __init__(
        self, pipeline: str | os.PathLike[str] | Mapping[str, Any], spark: "SparkSession | None" = None
    ) -> None:
        self._running: list[Event] = []
        self._meters, self._given = Meters(), spark
        self._open(load(pipeline))

    def _open(self, config: PipelineConfig) -> None:
        self._as_written, self._spark = config, LazySpark(config, self._given)
        self._sources = {
            name: open_source(
                name, source, partial(reading_rule, config.rules, name), partial(may_hide, config.rules, name)
            )
            for name, source in config.sources.items()
        }

    @property
    def _config(self) -> PipelineConfig:
        return self._spark.config

    @staticmethod
    def init(url: str) -> str:
        """A commented pipeline file for the server at mysql://USER@HOST[:PORT][/DATABASE]. It holds no password."""
        from lakeflow_cdc.ops.init import init

        return init(url)

    def run(self, *, once: bool = False, sample: int | None = None) -> Status:
        """Capture, snapshot and apply until `stop`; or, with `once`, until the lake has all that is committed now.

        With `sample`, land that many rows of each table in a scratch folder instead, and project the full copy.
        """
        if sample is not None:
            return self._try(sample)
        self._run(run_once if once else lambda jobs: Supervisor(jobs).run(self._reporter()), _OF_RUN)
        return self.status()

    def capture(self, *, once: bool = False, standby: bool = False) -> None:
        """Move the binlog into Kafka until `stop`; or, with `once`, as far as it goes now. Needs no Spark.

        With `standby`, wait until no other capture is at work, and go back to waiting if one takes over.
        """
        if once and standby:
            raise ConfigError("A standby has no end. Give only one of `once` and `standby`.")
        self._run(lambda jobs: jobs.capture(once, standby), ["capture"])

    def snapshot(self) -> Status:
        """Copy every table that needs it, going on from the last finished chunk."""
        self._run(Jobs.snapshot, ["snapshot"])
        return self.status()

    def apply(self, *, once: bool = False) -> Status:
        """Merge changes from Kafka until `stop`; or, with `once`, those that are there now. Needs no MySQL."""
        self._run(lambda jobs: jobs.apply(once, self._reporter()), ["apply"])
        return self.status()

    def stop(self) -> None:
        """From another thread or a signal handler: end the running jobs after their current commit."""
        for stop in list(self._running):
            stop.set()

    def maintain(self) -> None:
        """Compact the tables, expire versions past `maintain.retain`, and trim the state. Safe beside other jobs."""
        with self._starting(["maintain"]), self._jobs(kafka=False) as jobs:
            jobs.maintain()

    def resnapshot(self, *tables: str) -> Status:
        """Ask for a new copy of each `database.table`, or glob. A running `run`, or the next `snapshot`, makes it."""
        with _using_spark():
            request(self._config, self._spark, "resnapshot", tables)
        return self.status()

    def resume(self, *tables: str) -> Status:
        """Let stopped tables try again, or have the new copy that they were waiting to be allowed."""
        with _using_spark():
            request(self._config, self._spark, "resume", tables)
        return self.status()

    def verify(self, *tables: str, repair: bool = False) -> Verification:
        """Compare those tables, or all, with their source. With `repair`, mend the rows that differ."""
        with self._jobs(source=True) as jobs:
            from lakeflow_cdc.ops.verify.job import verify  # imports Spark

            return verify(self._config, self._sources, jobs.epochs(), self._spark, tables, repair)

    def check(self) -> Check:
        """Every problem with its fix, and which table lands where. Leaves nothing changed."""
        with _using_spark():
            return check(self._config, self._sources, self._spark, self._spark.is_ours, self._spark.is_cluster)

    def status(self) -> Status:
        """Needs no MySQL or Kafka, and no Spark unless that has the control tables or the settings for S3."""
        with _using_spark():
            return read_status(self._config, self._spark)

    def sql(self, query: str, *, consistent: bool = False, as_of: datetime | str | None = None) -> pa.Table:
        """Spark SQL over the landed tables, named `database.table`.

        With `consistent`, they stand at one transaction of each source: the newest such, or the newest at `as_of`.
        """
        from lakeflow_cdc.ops.sql import run_query  # its parser is slow to import

        with _using_spark():
            return run_query(self._config, self._spark, query, consistent, as_of)

    def changes(
        self,
        name: str,
        *,
        include: str | Sequence[str] | None = None,
        start: Start = "earliest",
        restart: bool = False,
    ) -> Consumer:
        """A durable consumer of the changes that capture has sent, for a `with` block. Needs no MySQL.

        `start` counts only for a new name, or with `restart`. Only "snapshot" needs Spark.
        """
        return self._consumer(name, include, start, restart)

    def tail(
        self,
        *,
        format: Format = "debezium",
        include: str | Sequence[str] | None = None,
        start: Start = "earliest",
        once: bool = False,
        schemas: bool = False,
        to_topic: str | None = None,
        name: str | None = None,
        restart: bool = False,
        pass_gap: str | Sequence[str] | None = None,
        without_cascades: str | Sequence[str] | None = None,
    ) -> None:
        """Print changes until `stop`, or publish them under the prefix `to_topic`.

        With that or a `name`, it goes on where it last stopped. A change that no message tells raises GapError, unless
        its id is in `pass_gap`. A table into which foreign keys cascade is refused, unless `without_cascades` has it.
        """
        if format not in get_args(Format) or (schemas and format != "debezium"):
            raise ConfigError("The formats are debezium and canal, and only debezium has schemas. Choose again.")
        if to_topic is not None:
            if not re.fullmatch(r"[A-Za-z0-9_.-]+", to_topic):
                raise ConfigError(f"{to_topic!r} cannot begin a topic's name. Use letters, digits, '_', '-' and '.'.")
            name = name or f"tail.{to_topic}"
        passed = [pass_gap] if isinstance(pass_gap, str) else pass_gap or ()
        tail = Tail(format, schemas, Stops(passed, Selection(table_globs(without_cascades, "without_cascades"))))
        with self._consumer(name, include, start, restart) as consumer:
            if to_topic:
                tail.publish(consumer, once, to_topic)
            else:
                tail.print(consumer, once, sys.stdout)

    def erase(self, table: str, *, where: str, dry_run: bool = False) -> Erasure:
        """Remove the matching rows that the source has deleted, and their children, from the lake and the state.

        With `dry_run`, change nothing, and report the same tables and counts.
        """
        require_none_fatal(ConfigError, lake_problems(self._config, self._spark, self._spark.is_ours))
        from lakeflow_cdc.ops.erase.job import erase  # imports Spark

        with _using_spark():
            return erase(self._config, self._spark, table, where, dry_run)

    @contextmanager
    def metrics(self, address: str | int) -> Iterator[int]:
        """Serve Prometheus metrics of the jobs that run in this block, at a port on loopback or at HOST:PORT."""
        from lakeflow_cdc.ops.status.metrics import PipelineCollector, serving

        self._meters.are_served = True
        collector = PipelineCollector(
            lambda: (self._config if self._meters.uses_lake else self._as_written, self._sources, self._spark),
            self._meters,
        )
        with serving(address, collector) as port:
            yield port

    @classmethod
    def demo(cls, spark: "SparkSession | None" = None) -> Demo:
        """Replicate a throwaway shop under live writes, and return the lake's and MySQL's answers to one query."""
        return run_demo(lambda settings: cls(settings, spark))

    def _consumer(self, name: str | None, include: str | Sequence[str] | None, start: Start, restart: bool) -> Consumer:
        subscription = Subscription.of(self._config, self._sources, self._spark, include, start)
        return Consumer(name, subscription, self._services, restart)

    @contextmanager
    def _services(self) -> Iterator[tuple[Mapping[str, Topic], Event]]:
        require_none_fatal(ConfigError, kafka_problems(self._config, on_cluster=False))
        with self._stoppable() as stop, open_topics(self._config) as topics:
            yield topics, stop

    @contextmanager
    def _stoppable(self) -> Iterator[Event]:
        """Gives an event that `stop` sets."""
        self._running.append(stop := StopEvent())
        try:
            yield stop
        finally:
            self._running.remove(stop)

    def _try(self, rows: int) -> Status:
        from lakeflow_cdc.ops import sample as trial

        if rows < 1:
            raise ConfigError("A sample needs at least one row. Give a number such as 1000.")
        folder, scratch = Path(tempfile.mkdtemp(prefix="lakeflow-cdc-sample-")), copy.copy(self)  # `stop` reaches it
        scratch._open(trial.in_scratch(self._as_written, folder))
        try:
            sampled = {name: source.sampled(rows) for name, source in readable(scratch._sources).items()}
            for name in scratch._sources.keys() - sampled.keys():
                raise ConfigError(f"The source {name} is a feed, with no table to take a sample of. Use `check`.")
            scratch._sources = dict(sampled)
            if scratch._spark.is_cluster:
                raise ConfigError("A sample lands on this machine, so it needs a local Spark. Use the command line.")
            found = scratch.run(once=True)
        except (ConfigError, SourceError):  # after any other, its logs may be needed
            shutil.rmtree(folder)
            raise
        projections = trial.project(self._config, scratch._config, sampled, scratch._spark)
        return trial.SampleRun(found.tables, found.dropped, folder=str(folder), projections=projections)

    def _run(self, job: Callable[[Jobs], None], names: Sequence[JobName]) -> None:
        """For a job that moves rows. It starts again whenever its file has come to hide more."""
        source, lake = set(names) != {"apply"}, set(names) != {"capture"}
        with self._stoppable() as stop:
            while not stop.is_set():
                config = self._as_written
                try:
                    with self._starting(names), self._jobs(source=source, lake=lake) as jobs:
                        if not stop.is_set():
                            job(jobs)
                    return
                except Exception:  # one from a batch comes back only as text
                    if not (config.saved and hides_more(config)):
                        raise
                    log.warning("%s hides more than it did, so the job starts again with it", config.saved.file)
                    self._open(load(config.saved.file))

    @contextmanager
    def _starting(self, names: Sequence[JobName]) -> Iterator[None]:
        """So that `status` can tell why jobs that a supervisor keeps starting do not run."""
        called_at = datetime.now(UTC)
        try:
            yield
        except Exception as error:
            with suppress(Exception):  # the settings of the state may be what has failed
                is_alone = set(names) == {"capture"}
                recorder = (
                    Recorder.without_spark(self._as_written, self._spark) if is_alone else Recorder.of(self._config)
                )
                recorder.failed_to_start(names, error, called_at)
            raise

    @contextmanager
    def _jobs(self, source: bool = False, kafka: bool = True, lake: bool = True) -> Iterator[Jobs]:
        """The arguments say what the job uses, which must be usable."""
        with self._stoppable() as stop:
            require_none_fatal(
                SourceError, [problem for one in self._sources.values() if source for problem in one.problems()]
            )
            require_none_fatal(ConfigError, kafka_problems(self._as_written, self._spark.is_cluster) if kafka else [])
            require_none_fatal(
                ConfigError, lake_problems(self._config, self._spark, self._spark.is_ours) if lake else []
            )
            with _using_spark():
                self._meters.uses_lake |= lake
                config = self._config if lake else self._as_written  # capture needs no Spark, and touches no bucket
                yield Jobs(config, self._sources, self._spark, stop, self._meters)

    def _reporter(self) -> Callable[[], None]:
        return Reporter(self._config, self._spark).report


@contextmanager
def _using_spark() -> Iterator[None]:
    with spark_errors(), settings_restored():
        yield
