"""A running pipeline: how long from a commit until the lake has it."""

import random
import time
from bisect import bisect_left
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime
from statistics import median, quantiles

from benchmarks.speed.bench import KEY, Figure, timed
from benchmarks.speed.copies import TINY_TABLES, make_tiny_tables
from lakeflow_cdc.control.control import open_control
from lakeflow_cdc.lake.formats import open_lake
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.pipeline_file import load
from lakeflow_cdc.rules.routing import rule_of

BATCHES, WARM_UP_BATCHES, STEADY_SECONDS, CHANGES_PER_SECOND = 9, 3, 90, 500


class Writer:
    def __init__(self, bench, table):
        self._server, self._table, self._dice, self._newest = bench.server, table, random.Random(1), bench.newest(table)

    def hundred_changes(self):
        """50 inserts, and 45 updates and 5 deletes among the newest 2,000 keys. Returns when they were committed."""
        table, first = self._table, self._newest + 1
        with self._server.connect() as link, link.cursor() as cursor:
            cursor.execute(f"SELECT {KEY} FROM {table} WHERE {KEY} > {self._newest - 2000}")
            keys = [str(key) for (key,) in self._dice.sample(cursor.fetchall(), 50)]
            new = ", ".join(f"({key}, '{key:016}')" for key in range(first, first + 50))
            link.begin()
            cursor.execute(f"INSERT INTO {table} ({KEY}, c_customer_id) VALUES {new}")
            cursor.execute(f"UPDATE {table} SET c_birth_day = {-first} WHERE {KEY} IN ({', '.join(keys[:45])})")
            cursor.execute(f"DELETE FROM {table} WHERE {KEY} IN ({', '.join(keys[45:])})")
            link.commit()
        self._newest += 50
        return datetime.now(UTC)


@contextmanager
def _running(bench, settings, table):
    """Gives a function that waits a moment, and says through when the table is complete."""
    pipeline, applied = bench.pipeline(settings), open_control(load(settings), None, rule_of).applied
    pipeline.run(once=True)
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(pipeline.run)

        def complete_through():
            time.sleep(0.05)
            if job.done():
                raise SystemExit(f"The pipeline ended: {job.result()}")
            return next(
                progress.complete_through for route, progress in applied.read().items() if str(route.target) == table
            )

        try:
            yield complete_through
        finally:
            pipeline.stop()
    bench.require_equal(settings)


def _batch_seconds(bench, name, table, *beside):
    writer, samples = Writer(bench, table), []
    with _running(bench, bench.settings(name, table, *beside), table) as complete_through:
        for _ in range(WARM_UP_BATCHES + BATCHES):
            committed = writer.hundred_changes()
            while complete_through() < committed:
                pass
            samples.append((datetime.now(UTC) - committed).total_seconds())
    return median(samples[WARM_UP_BATCHES:])


def idle(bench):
    bench.customers("busy.t", 1, bench.rows // 10)
    make_tiny_tables(bench, "idle")
    alone, beside = _batch_seconds(bench, "alone", "busy.t"), _batch_seconds(bench, "beside", "busy.t", "idle.*")
    yield Figure(f"100 changes beside {TINY_TABLES} idle tables", beside, "beside none", alone, 1 / 1.5)


def latency(bench):
    bench.customers("steady.t", 1, bench.rows // 10)
    settings, writer, commits, waits = bench.settings("steady", "steady.t"), Writer(bench, "steady.t"), [], []

    def write():
        started, gap = time.monotonic(), 100 / CHANGES_PER_SECOND
        for number in range(int(STEADY_SECONDS / gap)):
            time.sleep(max(started + number * gap - time.monotonic(), 0))
            commits.append(writer.hundred_changes())

    with _running(bench, settings, "steady.t") as complete_through, ThreadPoolExecutor(1) as pool:
        writing = pool.submit(write)
        while not writing.done() or len(waits) < len(commits):
            landed = bisect_left(commits, complete_through())
            waits += [(datetime.now(UTC) - committed).total_seconds() for committed in commits[len(waits) : landed]]
        writing.result()
    steady = quantiles(waits[len(waits) // 3 :], n=20)[-1]  # the first third warms the JVM
    label = f"Commit to lake at {CHANGES_PER_SECOND} changes a second, 95th percentile"
    yield Figure(label, steady, "a bare one-row MERGE", _bare_merge_seconds(bench, settings), 1 / 3)


def _bare_merge_seconds(bench, settings):
    table = open_lake(load(settings), lambda: bench.spark).table(TableName("steady", "t"))
    merge = (
        f"MERGE INTO {table.sql_name} t USING (SELECT {bench.newest('steady.t')} AS k) s ON t.{KEY} = s.k "
        "WHEN MATCHED THEN UPDATE SET c_birth_day = 0"
    )
    spark = table.spark()
    return median([timed(lambda: spark.sql(merge)) for _ in range(WARM_UP_BATCHES + BATCHES)][WARM_UP_BATCHES:])
