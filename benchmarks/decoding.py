"""How fast is the binlog decoder beside the mysql-replication library? Fails if a reader's totals are wrong.

python -m benchmarks.decoding [--changes N]
"""

import argparse
import tempfile
import time
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

import pyarrow.compute as pc
from pymysqlreplication import BinLogStreamReader
from pymysqlreplication.row_event import DeleteRowsEvent, UpdateRowsEvent, WriteRowsEvent

from benchmarks.capture_spread import COLUMNS, SETTINGS, SIGNS, TURNS, procedures
from lakeflow_cdc.local.mysql import local_mysql
from lakeflow_cdc.model.log.position import Cursor
from lakeflow_cdc.model.log.segment import BEFORE, DELETE, INSERT, UPDATE
from lakeflow_cdc.model.rules.table_rule import TableRule
from lakeflow_cdc.model.schema.table import OP
from lakeflow_cdc.sources.mysql.config.keys import MySqlConfig
from lakeflow_cdc.sources.registry import open_source

ROWS_PER_STATEMENT = (1, 100)
IMAGES = {
    WriteRowsEvent: {INSERT: "values"},
    UpdateRowsEvent: {BEFORE: "before_values", UPDATE: "after_values"},
    DeleteRowsEvent: {DELETE: "values"},
}


@dataclass
class Totals:
    """What a reader decoded."""

    images: Counter = field(default_factory=Counter)  # by operation
    customer_ids: int = 0  # their sum over the rows that the changes leave in the table


class Workload:
    """A stretch of binlog that holds inserts, updates and deletes on one table."""

    def __init__(self, server, changes, rows_per_statement):
        self._server, database = server, f"decoding_{rows_per_statement}"
        server.sql(f"CREATE DATABASE {database}")
        server.sql("; ".join([f"CREATE TABLE t0 ({COLUMNS})", *procedures(1, rows_per_statement)]), database)
        self._source = open_source("main", MySqlConfig(**server.source(f"{database}.t0")), lambda _: TableRule())
        self._start, self._file = self._position(), server.sql("SHOW BINARY LOGS")[-1][0]
        server.sql(f"CALL work({changes // (len(TURNS) * rows_per_statement)})", database)
        self._end = self._position()
        images = Counter({op: changes // len(TURNS) * TURNS.count(op) for op in TURNS})
        images[BEFORE] = images[UPDATE]
        self.expected = Totals(images, server.sql("SELECT SUM(customer_id) FROM t0", database)[0][0])

    def read_with_ours(self):
        totals = Totals()
        for segment in self._source.changes(Cursor(self._start), self._end, {}):
            for changes in segment.changes:
                rows = self._source.decode(changes.rows)
                for op, sign in SIGNS.items():
                    customer_ids = rows["customer_id"].filter(pc.equal(rows[OP], op))
                    totals.images[op] += len(customer_ids)
                    totals.customer_ids += sign * (pc.sum(customer_ids).as_py() or 0)
        return totals

    def read_with_library(self):
        login = {"host": "127.0.0.1", "port": self._server.port, "user": "root", "password": self._server.password}
        stream = BinLogStreamReader(
            login | {"ssl_disabled": True},
            server_id=4242,
            log_file=self._file,
            log_pos=self._start.minor,
            resume_stream=True,
            only_events=list(IMAGES),
            freeze_schema=True,  # its fastest setting: it parses each table's map only once
            enable_logging=False,
        )
        totals = Totals()
        with closing(stream):
            for event in stream:
                for op, key in IMAGES[type(event)].items():
                    totals.images[op] += len(event.rows)
                    totals.customer_ids += SIGNS[op] * sum(row[key]["customer_id"] for row in event.rows)
        return totals

    def _position(self):
        with self._source.connect() as session:
            return session.position()


def measure(name, read, expected):
    """Time one reader, check its totals, and return the CPU seconds that it took."""
    started, cpu_before = time.monotonic(), time.process_time()
    totals = read()
    seconds, cpu_seconds = time.monotonic() - started, time.process_time() - cpu_before
    if totals != expected:
        raise SystemExit(f"{name} read {totals}, not {expected}.")
    print(f"  {name}: {seconds:.2f} s, {cpu_seconds:.2f} s of CPU, {totals.images.total():,} row images", flush=True)
    return cpu_seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--changes", type=int, default=400_000)
    changes, cycle = parser.parse_args().changes, len(TURNS) * max(ROWS_PER_STATEMENT)
    if changes < 1 or changes % cycle:
        parser.error(f"--changes must be a positive multiple of {cycle:,}")
    library = f"mysql-replication {version('mysql-replication')}"
    with tempfile.TemporaryDirectory() as folder, local_mysql(Path(folder) / "mysql", settings=SETTINGS) as server:
        for rows_per_statement in ROWS_PER_STATEMENT:
            workload = Workload(server, changes, rows_per_statement)
            print(f"{changes:,} changes, {rows_per_statement} to a statement")
            ours = measure("lakeflow-cdc", workload.read_with_ours, workload.expected)
            theirs = measure(library, workload.read_with_library, workload.expected)
            print(f"  ratio of CPU seconds: {theirs / ours:.1f}", flush=True)


if __name__ == "__main__":
    main()
