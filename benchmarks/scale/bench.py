"""What every part stands on: a pipeline that runs as a command on the default settings, and the check at its end."""

import json
import random
import shutil
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from zlib import crc32

from pyiceberg.table import StaticTable

from lakeflow_cdc import Pipeline
from lakeflow_cdc.config.schema import MaintainConfig
from lakeflow_cdc.control.control import open_control
from lakeflow_cdc.lake.formats import open_lake
from lakeflow_cdc.local.mysql import LocalMySql
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.pipeline_file import load
from lakeflow_cdc.rules.routing import rule_of
from tests.support.sinks import read_with_deltalake

_LONGEST_SECONDS = 1800
_MOST_ROWS_WITHOUT_SPARK = 1000
_GOLDEN_RATIO = (1 + 5**0.5) / 2  # the fractions of its multiples are evenly spread, however many are taken
_CHANGED = "COALESCE(SUM(hits * CRC32(email)), 0)"  # rows that were never updated add nothing


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    most: float | None = None

    @property
    def is_missed(self):
        return self.most is not None and self.value > self.most

    def __str__(self):
        goal = "" if self.most is None else f" (at most {self.most:g}{', MISSED' * self.is_missed})"
        return f"{self.name}: {self.value:.2f}{goal}"


@dataclass(frozen=True)
class Bench:
    server: LocalMySql
    work: Path
    format: str
    share: float

    def scaled(self, count):
        return int(count * self.share)

    def unlogged(self, *statements):
        self.server.sql("; ".join(["SET sql_log_bin = 0", *statements]))

    @contextmanager
    def pipeline(self, tables, **sink):
        """Gives a pipeline over tables of one database. At the end it compares lake and source, and removes both."""
        database = tables[0].name.partition(".")[0]
        (folder := self.work / database).mkdir()
        settings = {
            "version": 1,
            "name": database,
            "sources": {"main": self.server.source(f"{database}.*")},
            "sink": {"format": self.format, "path": str(folder / "lake"), **sink},
            "maintain": {"every": f"{self.scaled(MaintainConfig().every.total_seconds())}s"},
        }
        (file := folder / "pipeline.yaml").write_text(json.dumps(settings))
        try:
            yield (pipeline := BenchPipeline(self.server, file))
            pipeline.require_equal(tables)
        finally:
            self.unlogged(f"DROP DATABASE {database}")
            shutil.rmtree(folder)


class BenchPipeline:
    def __init__(self, server, file):
        self._server, self.file, self._log, self.process = server, file, file.with_name("command.log"), None
        self.config, self.dice, self._turns = load(file), random.Random(1), Counter()

    @cached_property
    def control(self):
        return open_control(self.config, None, rule_of)

    @cached_property
    def lake(self):
        return open_lake(self.config, None)

    def target(self, table):
        return self.lake.table(TableName(*table.name.split(".")))

    def files(self, table):
        """Returns the size of each file in the table's folder, metadata included."""
        sizes = {}
        for path in Path(self.target(table).location).rglob("*"):
            try:
                sizes[path] = path.stat().st_size if path.is_file() else 0
            except FileNotFoundError:  # a commit removes old metadata
                continue
        return sizes

    def command(self, job, *flags):
        if self._start(job, *flags).wait(_LONGEST_SECONDS):
            raise SystemExit(f"`{job}` failed:\n{self._log.read_text()[-3000:]}")

    @contextmanager
    def running(self):
        self.process = self._start("run")
        try:
            self.catch_up()
            yield
            self.catch_up()
        finally:
            self.process.terminate()
            self.process.wait()

    def complete_through(self):
        """Returns the time before which every change has landed in every table."""
        return min(applied.complete_through for applied in self.control.applied.read().values())

    def catch_up(self):
        now = datetime.now(UTC)
        self.wait_until(lambda: self.complete_through() >= now, 0.2)

    def land(self, statement, tables):
        """Returns the seconds from the source's commit until each of the tables has a new version."""
        versions = [(target, target.version()) for target in map(self.target, tables)]
        self._wait_for_turn(tuple(tables))
        self._server.sql(statement)
        started = time.monotonic()
        for target, version in versions:
            self.wait_until(lambda target=target, version=version: target.version() != version, 0.02)
        seconds = time.monotonic() - started
        time.sleep(2)  # so that the batch ends before the next change
        return seconds

    def _wait_for_turn(self, tables):
        """Spreads the changes of each set of tables over the same points of apply's interval.

        Spark starts batches at multiples of the interval. Random points would move a median by more than a goal allows.
        """
        self._turns[tables] += 1
        interval = self.config.apply.interval.total_seconds()
        time.sleep((self._turns[tables] * _GOLDEN_RATIO * interval - time.time()) % interval)

    def wait_until(self, condition, pause):
        deadline = time.monotonic() + _LONGEST_SECONDS
        while not condition():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise SystemExit(f"`run` ended or stalled:\n{self._log.read_text()[-3000:]}")
            time.sleep(pause)

    def require_equal(self, tables):
        pipeline = Pipeline(self.file)
        if copied := [status for status in pipeline.status().tables if status.copies != 1]:
            raise SystemExit(f"{copied[0]} was copied again, so its changes were not what was timed.")
        for table in tables:
            # The source of a generated table has only the rows that change.
            [(changed,)] = self._server.sql(f"SELECT {_CHANGED} FROM {table.name}")
            if (landed := self._count_and_checksum(pipeline, table)) != (table.rows, changed):
                raise SystemExit(f"{table.name} has the count and checksum {landed}, not {table.rows, changed}.")

    def _count_and_checksum(self, pipeline, table):
        """Spark would take ten minutes to open a thousand tables, so the formats' Python libraries read small ones."""
        if table.rows > _MOST_ROWS_WITHOUT_SPARK:
            answer = pipeline.sql(f"SELECT COUNT(*), {_CHANGED} FROM {table.name}")
            return tuple(column[0].as_py() for column in answer.columns)
        location = self.target(table).location
        if self.config.sink.format == "delta":
            rows = read_with_deltalake(location)
        else:
            rows = StaticTable.from_metadata(location).scan().to_arrow()
        return len(rows), sum(row["hits"] * crc32(row["email"].encode()) for row in rows.to_pylist())

    def _start(self, job, *flags):
        with self._log.open("ab") as log:
            command = [sys.executable, "-m", "lakeflow_cdc", job, str(self.file), *flags]
            return subprocess.Popen(command, stdout=log, stderr=log)
