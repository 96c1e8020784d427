"""A real pipeline on the shared MySQL or PostgreSQL, broker and Spark session."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from threading import Event

import pymysql

from lakeflow_cdc import Pipeline
from lakeflow_cdc.control.control import open_control
from lakeflow_cdc.lake.formats import open_lake
from lakeflow_cdc.model.names import Route, SourceTable, TableName
from lakeflow_cdc.pipeline_file import load
from lakeflow_cdc.rules.routing import rule_of
from lakeflow_cdc.runtime.jobs import Jobs
from lakeflow_cdc.runtime.services import LazySpark
from lakeflow_cdc.topic.client import Topic
from tests.support import sinks
from tests.support.database import Database
from tests.support.oracle import quote

FAST_JVM = {
    "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:ReservedCodeCacheSize=512m",
    "spark.driver.memory": "2g",
}


@dataclass
class Rig:
    db: Database
    broker: str
    spark: object
    folder: Path
    sink: str = "delta"
    rules: tuple = ()
    name: str | None = None  # by default the database's
    usual: dict = field(default_factory=dict)  # keys that every pipeline of it has

    def settings(self, **more):
        least = {
            "version": 1,
            "name": self.name or self.db.name,
            "sources": {"main": self.db.settings},
            "kafka": {"bootstrap_servers": self.broker},
            "snapshot": {"chunk_rows": 10},
            "rules": self.rules,
        }
        return least | sinks.sink_settings(self.sink, self.folder) | self.usual | more

    def pipeline(self, **more):
        return Pipeline(self.settings(**more), self.spark)

    @contextmanager
    def running(self, **more):
        """Gives a `wait_for` that fails as soon as the pipeline ends."""
        pipeline = self.pipeline(**more)

        def until(condition):
            found = wait_for(lambda: run.done() or condition())
            assert not run.done(), run.result()
            return found

        with ThreadPoolExecutor(1) as pool:
            run = pool.submit(pipeline.run)
            try:
                yield until
            finally:
                pipeline.stop()
        run.result()

    def has_reached(self, position, *tables):
        """Whether they are live, and at or past it."""
        route_states = {route.target.table: state for route, state in self.control.route_states().items()}
        return all(
            (state := route_states.get(table)) and state.current.name == "live" and state.applied.position >= position
            for table in tables
        )

    def catches_up(self, until, *tables):
        position, tables = self.db.position(), tables or self.db.tables()
        until(lambda: self.has_reached(position, *tables))
        return self.differences(*tables) == []

    def jobs(self, source, **more):
        """The jobs of `pipeline`, reading through a source of the test's own."""
        config = load(self.settings(**more))
        return Jobs(config, {"main": source}, LazySpark(config, self.spark), Event())

    @property
    def topic(self):
        return Topic.of(load(self.settings()), "main", self.broker)

    @property
    def control(self):
        return open_control(load(self.settings()), lambda: self.spark, rule_of)

    def target(self, table, database=None):
        lake = open_lake(load(self.settings()), lambda: self.spark)
        lake.session()
        return lake.table(TableName(self.db.name if database is None else database, table))

    def copy(self, table):
        name = TableName(self.db.name, table)
        return self.control.copies.read()[Route(SourceTable("main", name), name)].copy

    def status(self, table):
        return self._status_in(self.pipeline().status().tables, table)

    def _status_in(self, statuses, table):
        matching = [status for status in statuses if status.table == f"{self.db.name}.{table}"]
        assert matching, f"status does not list {table}"
        return matching[0]

    def landed(self, table, version=None, database=None):
        as_of = "" if version is None else f"VERSION AS OF {version}"
        return self.spark.sql(f"SELECT * FROM {self.target(table, database).sql_name} {as_of}").toArrow()

    def rows(self, table, *columns):
        """Those columns of a target, sorted."""
        rows = self.landed(table).select(columns).to_pylist()
        return sorted((tuple(row.values()) for row in rows), key=repr)

    def landed_without_spark(self, table, database=None):
        location = self.target(table, database).location
        if self.sink == "delta":
            return sinks.read_with_deltalake(location)
        return sinks.rows_of_iceberg(
            sinks.open_with_pyiceberg(self.settings()["sink"], database or self.db.name, table, location)
        )

    def versions(self, table):
        return versions(self.spark, self.sink, self.target(table))

    def differences(self, *tables):
        tables, found = tables or self.db.tables(), []
        assert tables, "there is no table to compare"
        statuses = self.pipeline().status().tables
        for table in tables:
            status = self._status_in(statuses, table)
            live = status.state == "live"
            found += (
                self.db.differences(table, self.landed(table))
                if live
                else [f"{table}: {status.state}. {status.reason}"]
            )
        return found


def versions(spark, sink, target):
    """Those that wrote rows, oldest first."""
    if sink.startswith("delta"):
        history = spark.sql(f"DESCRIBE HISTORY {target.sql_name}").where("operation IN ('WRITE', 'MERGE', 'OPTIMIZE')")
        return sorted(commit.version for commit in history.collect())
    return [
        row[0]
        for row in spark.sql(f"SELECT snapshot_id FROM {target.sql_name}.snapshots ORDER BY committed_at").collect()
    ]


def drop_databases(server, prefix):
    """Every job lists the server's tables, so those of earlier tests would slow it down."""
    for (name,) in server.sql(f"SHOW DATABASES LIKE '{prefix}%'"):
        # A transaction that a test has left undecided keeps its tables.
        with suppress(pymysql.OperationalError):
            server.sql(
                f"SET sql_log_bin = 0, foreign_key_checks = 0, lock_wait_timeout = 1; DROP DATABASE {quote(name)}"
            )


@contextmanager
def started(pipeline, method, **named):
    with ThreadPoolExecutor(1) as pool:
        try:
            yield pool.submit(partial(getattr(pipeline, method), **named))
        finally:
            pipeline.stop()


def wait_for(condition, seconds=300, every=0.1):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "the state that was waited for never came"
        time.sleep(every)
    return found
