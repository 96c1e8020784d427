"""What 200 random keys cost in a worn table, as the table grows."""

from dataclasses import dataclass
from statistics import median

from benchmarks.scale import generating
from benchmarks.scale.bench import Figure
from benchmarks.scale.processes import bytes_read_by_python
from benchmarks.scale.tables import INTEGER, UUID, Table

KEYS, BATCHES, WARM_UP_BATCHES = 200, 15, 2
WORN_SHARE, WEARING_BATCHES = 0.02, 10
_KEPT_BY_THE_SOURCE = 25  # of a generated table, one row in so many


@dataclass(frozen=True)
class Cost:
    seconds: float
    written: float
    read: float


def integers(bench):
    yield from _ten_times(bench, "integers", INTEGER)


def uuids(bench):
    yield from _ten_times(bench, "uuids", UUID)


def spark_writer(bench):
    table = Table("spark_writer.t", bench.scaled(10_000_000))
    bench.unlogged(table.created, table.filled())
    with bench.pipeline([table], writer="spark") as pipeline:
        pipeline.command("run", "--once")
        _wear(bench, pipeline, [table])
        [cost] = _costs(pipeline, [table])
    yield Figure(f"Seconds at {table.rows:,} rows", cost.seconds)
    yield Figure("MB written", cost.written / 1e6, 2)


def generated(bench):
    for name, key in (("integers", INTEGER), ("uuids", generating.ORDERED_UUID)):
        small, large = (Table(f"generated_{name}.t{rows}", bench.scaled(rows), key) for rows in (10**6, 10**8))
        sample = Table(f"generated_{name}.sample", generating.CHUNK_ROWS, key)
        bench.unlogged(small.created, large.created, sample.created, sample.filled())
        with bench.pipeline([small, large]) as pipeline:
            pipeline.command("run", "--once")
            for table in (small, large):
                generating.add_rows(pipeline, table, sample)
                bench.unlogged(table.filled(_KEPT_BY_THE_SOURCE))
            size = pipeline.target(large).stats().bytes
            _wear(bench, pipeline, [small, large], _KEPT_BY_THE_SOURCE)
            with pipeline.running():
                pipeline.land(sample.updated([1]), [sample])  # which loads the code, and leaves `large` cold
                cold = _cost(pipeline, large, _KEPT_BY_THE_SOURCE)
            base, cost = _costs(pipeline, [small, large], _KEPT_BY_THE_SOURCE)
        yield from _times(small, base, large, cost, 2)
        yield Figure(f"MB written, with {name}", cost.written / 1e6)
        yield Figure(f"Percent of the table read, with {name}", 100 * cost.read / size, 2)
        yield Figure("The same just after a start", 100 * cold.read / size, 2)


def _ten_times(bench, database, key):
    small, large = (Table(f"{database}.t{rows}", bench.scaled(rows), key) for rows in (10**6, 10**7))
    bench.unlogged(small.created, small.filled(), large.created, large.filled())
    with bench.pipeline([small, large]) as pipeline:
        pipeline.command("run", "--once")
        _wear(bench, pipeline, [small, large])
        base, cost = _costs(pipeline, [small, large])
    yield from _times(small, base, large, cost, 1.25)
    yield Figure("MB written", cost.written / 1e6, 1)


def _times(small, base, large, cost, most):
    yield Figure(f"Seconds at {small.rows:,} rows", base.seconds)
    yield Figure(f"Seconds at {large.rows:,} rows", cost.seconds)
    yield Figure("Times as long", cost.seconds / base.seconds, most)


def _wear(bench, pipeline, tables, every=1):
    """Each batch spans all keys, as a day's updates do."""
    parts = round(1 / WORN_SHARE / every) * WEARING_BATCHES
    with pipeline.running():
        for part in range(WEARING_BATCHES):
            for table in tables:
                bench.server.sql(f"UPDATE {table.name} SET hits = 1 WHERE customer % {parts} = {part}")
            pipeline.catch_up()


def _costs(pipeline, tables, every=1):
    """Returns the medians for each table. The tables take turns, so that a JVM that warms up favours none."""
    with pipeline.running():
        rounds = [[_cost(pipeline, table, every) for table in tables] for _ in range(WARM_UP_BATCHES + BATCHES)]
    return [
        Cost(*(median(getattr(cost, name) for cost in costs) for name in ("seconds", "written", "read")))
        for costs in zip(*rounds[WARM_UP_BATCHES:], strict=True)
    ]


def _cost(pipeline, table, every):
    numbers = pipeline.dice.sample(range(every, table.rows + 1, every), KEYS)
    before, read = pipeline.files(table), bytes_read_by_python(pipeline.process.pid)
    seconds = pipeline.land(table.updated(numbers), [table])
    written = sum(size for path, size in pipeline.files(table).items() if path not in before)
    return Cost(seconds, written, bytes_read_by_python(pipeline.process.pid) - read)
