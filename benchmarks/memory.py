"""Is memory bounded? Runs each job at a tenth of the full size and then at the full size, and prints its peaks.

python benchmarks/memory.py [ROWS]
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from lakeflow_cdc.local.broker import embedded_broker
from lakeflow_cdc.local.mysql import TUNED, local_mysql

FORMATS, HEAP, CAPTURE_MB = ("delta", "iceberg"), "3g", 500
COMMAND = [sys.executable, "-m", "lakeflow_cdc"]
# It keeps to the plan that a table of under `chunk_rows` rows gets: one chunk, open at both ends.
WITH_AN_OLD_PLAN = [
    sys.executable,
    "-c",
    "from lakeflow_cdc.sources.mysql.snapshot.table_reader import MySqlTableReader as Reader; "
    "from lakeflow_cdc.cli.main import main; "
    "Reader.boundaries = lambda *_: iter(()); main()",
]
SUMS = "SELECT COUNT(*), SUM(id), SUM(v), SUM(CRC32(pad)) FROM {}.t"


def peaks(command):
    """In MB: the most that any Python process of the command held, and the most that its JVM did."""
    found = {"python": 0, "java": 0}
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
        while process.poll() is None:
            for folder in Path("/proc").glob("[0-9]*"):
                with suppress(OSError, KeyError):
                    if os.getsid(int(folder.name)) == process.pid:
                        # Not by its name: a child that the JVM is starting has another, and the JVM's memory.
                        kind = "java" if (folder / "exe").readlink().name == "java" else "python"
                        status = dict(line.split(":", 1) for line in (folder / "status").read_text().splitlines())
                        found[kind] = max(found[kind], int(status["VmHWM"].split()[0]) * 1024 // 10**6)
            time.sleep(0.2)
        if process.returncode:
            log.seek(0)
            raise SystemExit(log.read().decode()[-3000:])
    return found


def measure(server, broker, work, rows):
    """Whether capture stayed within its limit."""
    login = broker.auth.model_dump(exclude_unset=True) | {"password": broker.auth.password.get_secret_value()}
    name = f"rows_{rows}"

    def file(folder, table_format, pipeline=name):
        settings = {
            "version": 1,
            "name": pipeline,  # both formats read one topic
            "sources": {"main": server.source(f"{name}.t")},
            "sink": {"format": table_format, "path": str(work / name / folder)},
            "kafka": {"bootstrap_servers": broker.address, "auth": login},
            "spark": {"conf": {"spark.driver.memory": HEAP}},
        }
        (path := work / f"{name}-{folder}.yaml").write_text(json.dumps(settings))
        return path

    def report(label, command, *arguments):
        started, found = time.monotonic(), peaks([*command, *arguments])
        seconds = time.monotonic() - started
        print(f"{label:58} Python {found['python']:5} MB   JVM {found['java']:5} MB   {seconds:4.0f} s", flush=True)
        return found["python"]

    def require_equal(path):
        answer = subprocess.check_output([*COMMAND, "sql", path, SUMS.format(name), "--json"])
        if [tuple(row.values()) for row in json.loads(answer)] != server.sql(SUMS.format(name)):
            raise SystemExit(f"{path.stem}: the lake has {answer}, and MySQL {server.sql(SUMS.format(name))}")

    server.sql(
        f"SET sql_log_bin = 0; CREATE DATABASE {name}; USE {name}; CREATE TABLE thousand (n INT PRIMARY KEY); "
        "INSERT INTO thousand WITH RECURSIVE s(n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM s WHERE n < 999) TABLE s; "
        "CREATE TABLE t (id BIGINT PRIMARY KEY, v INT NOT NULL, pad CHAR(64) NOT NULL)"
    )
    for start in range(0, rows, 100_000):
        ids = f"SELECT {start} + a.n * 1000 + b.n AS id FROM thousand a, thousand b WHERE a.n < 100"
        server.sql(f"SET sql_log_bin = 0; INSERT INTO t SELECT id, 0, SHA2(id, 256) FROM ({ids}) s ORDER BY id", name)
    server.sql("ANALYZE TABLE t", name)
    lakes = {table_format: file(table_format, table_format) for table_format in FORMATS}
    for table_format in FORMATS:
        report(f"snapshot, {table_format}: a table of {rows:,} rows", COMMAND, "snapshot", lakes[table_format])
        grown = file(f"grown-{table_format}", table_format, f"{name}_grown")
        report(
            f"snapshot, {table_format}: a chunk of {rows // 100:,} grown to {rows:,}",
            WITH_AN_OLD_PLAN,
            "snapshot",
            grown,
        )
        require_equal(grown)

    server.sql(f"UPDATE t SET v = 1 WHERE id < {rows // 2}", name)
    captured = report(f"capture: one transaction of {rows // 2:,} rows", COMMAND, "capture", lakes["delta"], "--once")
    starts = range(rows // 2, rows, 1000)
    server.sql("; ".join(f"UPDATE t SET v = 2 WHERE id BETWEEN {start} AND {start + 999}" for start in starts), name)
    peaks([*COMMAND, "capture", lakes["delta"], "--once"])
    for table_format in FORMATS:
        report(f"apply, {table_format}: a backlog of {rows:,} changes", COMMAND, "apply", lakes[table_format], "--once")
        require_equal(lakes[table_format])
    return captured < CAPTURE_MB


if __name__ == "__main__":
    full = int(sys.argv[1]) if sys.argv[1:] else 10_000_000
    tuned = [
        *TUNED,
        "--innodb-buffer-pool-size=3G",
        "--innodb-redo-log-capacity=2G",
        "--innodb-flush-log-at-trx-commit=0",
    ]
    with (
        tempfile.TemporaryDirectory() as folder,
        local_mysql(Path(folder) / "mysql", settings=tuned) as mysql,
        embedded_broker(Path(folder) / "kafka", Path(folder) / "kafka.log") as broker,
    ):
        within = [measure(mysql, broker, Path(folder), size) for size in (full // 10, full)]
    sys.exit(0 if all(within) else 1)
