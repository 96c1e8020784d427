"""A real pipeline on the shared MySQL, broker and Spark session."""

import time
from dataclasses import dataclass
from pathlib import Path
from threading import Event

import pyarrow as pa
from deltalake import DeltaTable

from lakeflow_cdc import Pipeline
from lakeflow_cdc.config.load import load
from lakeflow_cdc.control.copies import CopyLog
from lakeflow_cdc.runtime.jobs import Jobs
from lakeflow_cdc.topic.client import Topic
from tests.support.database import Database

FAST_JVM = {
    "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:ReservedCodeCacheSize=256m",
    "spark.driver.memory": "2g",
}


@dataclass
class Rig:
    db: Database
    broker: str
    spark: object
    folder: Path

    def settings(self, **more):
        return {
            "version": 1,
            "name": self.db.name,
            "sources": {"main": self.db.settings},
            "sink": {"format": "delta", "path": str(self.folder / "lake")},
            "kafka": {"bootstrap_servers": self.broker},
            "snapshot": {"chunk_rows": 10},
        } | more

    def pipeline(self, **more):
        return Pipeline(self.settings(**more), self.spark)

    def jobs(self, source, **more):
        """The jobs of `pipeline`, reading through a source of the test's own."""
        return Jobs(load(self.settings(**more)), {"main": source}, self.spark, Event())

    @property
    def topic(self):
        return Topic.of(load(self.settings()), "main", self.broker)

    def copy(self, table):
        copies = CopyLog(load(self.settings()).state_path).read()
        return next(known.copy for name, known in copies.items() if name.name.table == table)

    def status(self, table):
        return next(one for one in self.pipeline().status().tables if one.table == f"{self.db.name}.{table}")

    def landed(self, table, version=None):
        return read(self.spark, self.status(table).location, version)

    def versions(self, table):
        return list(range(DeltaTable(self.status(table).location).version() + 1))

    def differences(self, *tables):
        found = []
        for table in tables or self.db.tables():
            status = self.status(table)
            live = status.state == "live"
            found += self.db.differences(table, self.landed(table)) if live else [f"{table}: {status}"]
        return found


def read(spark, location, version=None):
    reader = spark.read.format("delta")
    return (reader if version is None else reader.option("versionAsOf", version)).load(location).toArrow()


def read_without_spark(location):
    table = DeltaTable(location)
    return pa.table(table.scan()).cast(pa.schema(table.schema().to_arrow()))


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "the state that was waited for never came"
        time.sleep(0.1)
    return found
