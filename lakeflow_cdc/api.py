"""`Pipeline`: every command, as a method."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from threading import Event
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from lakeflow_cdc.config.load import load
from lakeflow_cdc.model.errors import ConfigError, SourceError
from lakeflow_cdc.ops.check import Check, check, spark_problems, surroundings
from lakeflow_cdc.ops.status import Status, read_status
from lakeflow_cdc.runtime.demo import Demo, run_demo
from lakeflow_cdc.runtime.jobs import Jobs
from lakeflow_cdc.runtime.services import start_spark
from lakeflow_cdc.runtime.spark_errors import spark_errors
from lakeflow_cdc.sources import open_source
from lakeflow_cdc.telemetry.logs import log

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


class Pipeline:
    """A pipeline file, or a dict with the same keys. Paths in a dict are relative to the working directory.

    Methods raise ConfigError or SourceError for what a person must put right first, and LakeflowError otherwise.
    A table that stops raises nothing: look at the Status that comes back.
    """

    def __init__(
        self, pipeline: str | os.PathLike[str] | Mapping[str, Any], spark: "SparkSession | None" = None
    ) -> None:
        self._config, self._spark = load(pipeline), spark
        self._sources = {name: open_source(name, source) for name, source in self._config.sources.items()}
        self._running: list[Event] = []

    def run(self, *, once: bool = False) -> Status:
        """Capture, snapshot and apply until `stop`; or, with `once`, until the lake has all that is committed now."""
        with self._jobs(reads_source=True, needs_spark=True) as jobs:
            if once:
                jobs.run_once()
            else:
                jobs.run(self._report)
        return self.status()

    def capture(self, *, once: bool = False) -> None:
        """Move the binlog into Kafka until `stop`; or, with `once`, as far as it goes now. Needs no Spark."""
        with self._jobs(reads_source=True, needs_spark=False) as jobs:
            jobs.capture(once)

    def snapshot(self) -> Status:
        """Copy every table that is not copied yet, going on from the last finished chunk."""
        with self._jobs(reads_source=True, needs_spark=True) as jobs:
            jobs.snapshot()
        return self.status()

    def apply(self, *, once: bool = False) -> Status:
        """Merge changes from Kafka until `stop`; or, with `once`, those that are there now. Needs no MySQL."""
        with self._jobs(reads_source=False, needs_spark=True) as jobs:
            jobs.apply(once, self._report)
        return self.status()

    def stop(self) -> None:
        """From another thread or a signal handler: end the running jobs after their current commit."""
        for stop in list(self._running):
            stop.set()

    def check(self) -> Check:
        """Every problem with its fix, and which table lands where. Changes nothing."""
        return check(self._config, self._sources, self._spark is not None)

    def status(self) -> Status:
        """Needs no MySQL, Kafka or Spark."""
        return read_status(self._config)

    def sql(self, query: str) -> pa.Table:
        """Spark SQL over the landed tables, named `database.table`."""
        from lakeflow_cdc.ops.query import landed_tables, resolve  # its parser is slow to import

        resolved = resolve(query, landed_tables(self._config))
        spark = start_spark(self._config, self._spark).result()
        with spark_errors():
            return spark.sql(resolved).toArrow()

    @classmethod
    def demo(cls, spark: "SparkSession | None" = None) -> Demo:
        """Replicate a throwaway shop under live writes, and return the lake's and MySQL's answers to one query."""
        return run_demo(lambda settings: cls(settings, spark))

    @contextmanager
    def _jobs(self, reads_source: bool, needs_spark: bool) -> Iterator[Jobs]:
        stop = Event()
        self._running.append(stop)
        try:
            self._require_usable(reads_source, needs_spark)
            with spark_errors():
                yield Jobs(self._config, self._sources, self._spark, stop)
        finally:
            self._running.remove(stop)

    def _require_usable(self, reads_source: bool, needs_spark: bool) -> None:
        of_sources = [problem for source in self._sources.values() if reads_source for problem in source.problems()]
        others = surroundings(self._config) + (spark_problems(self._spark is not None) if needs_spark else [])
        if fatal := [problem for problem in of_sources + others if problem.is_fatal]:
            raise (SourceError if fatal[0] in of_sources else ConfigError)("\n".join(map(str, fatal)))
        for warning in of_sources + others:
            log.warning("%s", warning)

    def _report(self) -> None:
        log.info("%s", self.status().summary())
