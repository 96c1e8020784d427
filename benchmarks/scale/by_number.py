"""What it costs that many tables are busy at once."""

import sys
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from statistics import median, quantiles

from benchmarks.scale.bench import Figure
from benchmarks.scale.processes import resident_bytes
from benchmarks.scale.tables import Table

ROWS, ROUNDS = 100, 7
CHANGE_SECONDS, SPANS, LEVEL = 10, 7, 1.25


def many(bench):
    tables = _made(bench, "many", 200)
    with bench.pipeline(tables) as pipeline:
        pipeline.command("run", "--once")
        with pipeline.running():
            rounds = [
                [pipeline.land(_each_changed(some, number), some) for some in (tables[:1], tables)]
                for number in range(1, 2 + ROUNDS)
            ]
    single, every = map(median, zip(*rounds[1:], strict=True))
    yield Figure("Seconds for a change to one table", single)
    yield Figure(f"Times as long for a change to each of {len(tables)}", every / single, 5)


def steady(bench):
    """The first span warms the pipeline up, so the last is compared with the second."""
    tables, seconds = _made(bench, "steady", 1000), bench.scaled(70 * 60)
    commits, lags, memory = {table.name: deque() for table in tables}, [], []
    with bench.pipeline(tables) as pipeline:
        pipeline.command("run", "--once")
        with pipeline.running(), ThreadPoolExecutor(1) as pool:
            writing, started = pool.submit(_write, bench, tables, seconds, commits), time.monotonic()
            while not writing.done() or any(commits.values()):
                due = time.monotonic() + 1
                pipeline.wait_until(lambda due=due: time.monotonic() > due, 0.5)
                span = min(int((time.monotonic() - started) / seconds * SPANS), SPANS - 1)
                if span >= len(lags):
                    _show(lags, memory)
                    lags.append([])
                    memory.append([])
                lags[-1] += _lags_of_the_landed(pipeline, commits)
                if len(memory[-1]) < (time.monotonic() - started) % (seconds / SPANS) / CHANGE_SECONDS:
                    memory[-1].append(resident_bytes(pipeline.process.pid))
            writing.result()
            _show(lags, memory)
    yield Figure("Seconds of lag, 95th percentile", _p95([lag for span in lags for lag in span]), 60)
    yield Figure("Times the lag, at the end", _p95(lags[-1]) / _p95(lags[1]), LEVEL)
    for index, kind in enumerate(("Python", "the JVMs")):
        early, late = (max(sizes[index] for sizes in memory[span]) for span in (1, -1))
        yield Figure(f"MB of {kind}, at the end", late / 1e6)
        yield Figure(f"Times the memory of {kind}", late / early, LEVEL)


def _made(bench, database, count):
    tables = [Table(f"{database}.t{number}", ROWS) for number in range(count)]
    bench.unlogged(*(statement for table in tables for statement in (table.created, table.filled())))
    return tables


def _each_changed(tables, number):
    return "; ".join(["BEGIN", *(table.updated([number]) for table in tables), "COMMIT"])


def _write(bench, tables, seconds, commits):
    started, gap = time.monotonic(), CHANGE_SECONDS / len(tables)
    with bench.server.connect() as connection, connection.cursor() as cursor:
        for number in range(int(seconds / gap)):
            time.sleep(max(started + number * gap - time.monotonic(), 0))
            turn, index = divmod(number, len(tables))
            cursor.execute(tables[index].updated([1 + turn % ROWS]))
            commits[tables[index].name].append(datetime.now(UTC))


def _lags_of_the_landed(pipeline, commits):
    """Takes the commits that the control table shows as landed out of `commits`."""
    recorded, now, lags = pipeline.control.applied.read(), datetime.now(UTC), []
    for route, applied in recorded.items():
        waiting = commits[str(route.target)]
        while waiting and waiting[0] <= applied.complete_through:
            lags.append((now - waiting.popleft()).total_seconds())
    return lags


def _p95(lags):
    return quantiles(lags, n=20)[-1]


def _show(lags, memory):
    if lags and len(lags[-1]) > 1:
        python, jvms = (max(sizes) / 1e6 for sizes in zip(*memory[-1], strict=True))
        print(
            f"span {len(lags)}: lag {_p95(lags[-1]):.0f} s, {python:.0f} and {jvms:.0f} MB", file=sys.stderr, flush=True
        )
