"""Does a table stay fast? Applies many small batches with maintenance on, and compares the end with the start.

python benchmarks/aging.py delta|iceberg [BATCHES]
"""

import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path
from statistics import mean, median

from lakeflow_cdc import Pipeline
from lakeflow_cdc.config.load import load
from lakeflow_cdc.control import open_control
from lakeflow_cdc.local.mysql import local_mysql
from lakeflow_cdc.rules.routing import rule_of

ROWS, SPANS, MAINTAIN_EVERY, LIMIT = 200_000, 6, "90s", 1.5
TABLE = f"""
CREATE DATABASE aging; USE aging; SET cte_max_recursion_depth = {ROWS};
CREATE TABLE t (id INT PRIMARY KEY AUTO_INCREMENT, v INT NOT NULL, pad CHAR(32) NOT NULL);
INSERT INTO t WITH RECURSIVE s(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM s WHERE n < {ROWS})
SELECT n, 0, LEFT(SHA2(n, 256), 32) FROM s
"""
SCAN = "SELECT COUNT(*), SUM(id), SUM(v), SUM(CRC32(pad)) FROM aging.t"


def hundred_changes(dice, newest):
    """50 inserts, and 45 updates and 5 deletes among the newest 2,000 rows."""
    keys = [str(key) for key in dice.sample(range(newest - 2000, newest), 50)]
    new = ", ".join(f"(NULL, 0, '{dice.getrandbits(128):032x}')" for _ in range(50))
    return (
        f"BEGIN; INSERT INTO t VALUES {new}; UPDATE t SET v = v + 1 WHERE id IN ({', '.join(keys[:45])}); "
        f"DELETE FROM t WHERE id IN ({', '.join(keys[45:])}); COMMIT"
    )


def measure(server, work, table_format, batches):
    """For each batch: seconds from its commit until it is applied, live files, and on some the seconds of a scan."""
    settings = {
        "version": 1,
        "name": "aging",
        "sources": {"main": server.source("aging.t")},
        "sink": {"format": table_format, "path": work / "lake"},
        "snapshot": {"chunk_rows": 50_000},
        "apply": {"interval": "0s"},
        "maintain": {"every": MAINTAIN_EVERY, "retain": MAINTAIN_EVERY},
        # With the optimising compiler the JVM speeds up for minutes, which would hide a table that slows down.
        "spark": {"conf": {"spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:ReservedCodeCacheSize=512m"}},
    }
    pipeline, dice, samples = Pipeline(settings), random.Random(1), []
    applied = open_control(load(settings), None, rule_of).applied
    pipeline.run(once=True)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(pipeline.run)
        try:
            for number in range(-2, batches):  # two to load the code
                started, before = time.monotonic(), datetime.now(UTC)
                server.sql(hundred_changes(dice, ROWS + 50 * (number + 2)), "aging")
                while not all(table.complete_through > before for table in applied.read().values()):
                    if running.done():
                        raise SystemExit(f"The pipeline ended: {running.result()}")
                    time.sleep(0.1)
                seconds, scan = time.monotonic() - started, None
                if number % 5 == 4:
                    started = time.monotonic()
                    sums = tuple(column[0].as_py() for column in pipeline.sql(SCAN).columns)
                    scan = time.monotonic() - started
                    if [sums] != server.sql(SCAN):
                        raise SystemExit(f"After batch {number} the lake has {sums}, and MySQL {server.sql(SCAN)}")
                samples.append((seconds, pipeline.status().tables[0].files, scan))
                print(number, *samples[-1], file=sys.stderr, flush=True)
        finally:
            pipeline.stop()
    return samples[2:]


def report(samples):
    length, rows = len(samples) // SPANS, []
    print("batches   batch s (median)  scan s (median)  live files (mean, most)")
    for start in range(0, length * SPANS, length):
        seconds, files, scans = zip(*samples[start : start + length], strict=True)
        rows.append((median(seconds), median(filter(None, scans)), max(files)))
        times = f"{rows[-1][0]:16.2f} {rows[-1][1]:16.2f}"
        print(f"{start + 1:3}-{start + length:<5} {times} {mean(files):14.0f} {max(files):5}")
    batch, scan = (rows[-1][index] / rows[0][index] for index in (0, 1))
    files = max(row[2] for row in rows[SPANS // 2 :]) / max(row[2] for row in rows[: SPANS // 2])
    print(f"end against start: batch {batch:.2f}, scan {scan:.2f}; most files, second half against first: {files:.2f}")
    return max(batch, scan, files) <= LIMIT


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, local_mysql(Path(folder) / "mysql") as mysql:
        mysql.sql(TABLE)
        measured = measure(mysql, Path(folder), sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 300)
    sys.exit(0 if report(measured) else 1)
