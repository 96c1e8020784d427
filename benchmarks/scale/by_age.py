"""What a table costs after many batches."""

import time
from statistics import median

from benchmarks.scale import generating
from benchmarks.scale.bench import Figure
from benchmarks.scale.tables import Table
from lakeflow_cdc import Pipeline

BATCHES, WARM_UP_BATCHES, SCANS = 21, 3, 5
# Sums alone: Spark sorts for the MAX of a text, which would hide what reading costs.
_SCAN = (
    "SELECT SUM(id + customer + hits), SUM(amount), SUM(OCTET_LENGTH(status) + OCTET_LENGTH(email)), "
    "SUM(OCTET_LENGTH(note)), MAX(created) FROM {}"
)


def wear(bench):
    worn, fresh = (Table(f"wear.{name}", bench.scaled(10_000_000)) for name in ("worn", "fresh"))
    batches, keys = 100, bench.scaled(20_000)
    bench.unlogged(worn.created, worn.filled(), fresh.created, fresh.filled())
    with bench.pipeline([worn, fresh]) as pipeline:
        pipeline.command("run", "--once")
        copied, seen = pipeline.files(worn), {}
        changed = batches * keys * pipeline.target(worn).stats().bytes / worn.rows

        def written():
            """Counts the files that have been deleted since, too."""
            seen.update(pipeline.files(worn))
            return sum(size for path, size in seen.items() if path not in copied)

        with pipeline.running():
            for _ in range(batches):
                bench.server.sql(worn.updated(pipeline.dice.sample(range(1, worn.rows + 1), keys)))
                pipeline.catch_up()
                written()
        fresh_seconds, times = _scans(pipeline, worn, fresh)
        yield Figure("Seconds of a fresh copy's full scan", fresh_seconds)
        yield Figure("Times as long after the batches", times, 1.5)
        yield Figure("Bytes written, in times the changed rows' compressed bytes", written() / changed, 20)
        pipeline.command("maintain")
        yield Figure("Times as long after a `maintain` command as well", _scans(pipeline, worn, fresh)[1], 1.5)
        yield Figure("Bytes written with that command, in times the changed rows'", written() / changed, 20)


def versions(bench):
    old, new = (Table(f"versions.{name}", 100) for name in ("old", "new"))
    bench.unlogged(old.created, old.filled(), new.created, new.filled())
    with bench.pipeline([old, new]) as pipeline:
        pipeline.command("run", "--once")
        generating.add_versions(pipeline, old, count := bench.scaled(50_000))
        with pipeline.running():
            rounds = [
                [pipeline.land(table.updated([1 + number]), [table]) for table in (old, new)]
                for number in range(WARM_UP_BATCHES + BATCHES)
            ]
        metadata = [size for path, size in pipeline.files(old).items() if path.name.endswith(".metadata.json")]
    old_seconds, new_seconds = map(median, zip(*rounds[WARM_UP_BATCHES:], strict=True))
    yield Figure("Seconds for a new table", new_seconds)
    yield Figure(f"Times as long with {count:,} versions", old_seconds / new_seconds, 1.2)
    if metadata:
        yield Figure("MB of its metadata file", max(metadata) / 1e6, 2)


def _scans(pipeline, worn, fresh):
    """Returns the seconds of the fresh table's scan, and how many times as long the worn table's takes."""
    scans = [[_scan_seconds(pipeline, table) for table in (worn, fresh)] for _ in range(1 + SCANS)][1:]
    worn_seconds, fresh_seconds = map(median, zip(*scans, strict=True))
    return fresh_seconds, worn_seconds / fresh_seconds


def _scan_seconds(pipeline, table):
    reader, started = Pipeline(pipeline.file), time.monotonic()
    reader.sql(_SCAN.format(table.name))
    return time.monotonic() - started
