"""Is memory bounded? Runs each job at a tenth of the full size and then at the full size, and prints its peaks.

python benchmarks/memory.py [--source mysql|postgres] [--format delta|iceberg] [ROWS]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from lakeflow_cdc.local.broker import Broker, embedded_broker
from lakeflow_cdc.local.mysql import TUNED, LocalMySql, local_mysql
from lakeflow_cdc.local.postgres import LOGICAL, LocalPostgres, local_postgres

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
SUMS = "SELECT COUNT(*), SUM(id), SUM(v), SUM({pad}) FROM {name}.t"
MYSQL = [*TUNED, "--innodb-buffer-pool-size=3G", "--innodb-redo-log-capacity=2G", "--innodb-flush-log-at-trx-commit=0"]
POSTGRES = [*LOGICAL, "--shared_buffers=3GB", "--max_wal_size=16GB", "--fsync=off"]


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


def report(label, command, *arguments):
    started, found = time.monotonic(), peaks([*command, *arguments])
    seconds = time.monotonic() - started
    print(f"{label:66} Python {found['python']:5} MB   JVM {found['java']:5} MB   {seconds:4.0f} s", flush=True)
    return found["python"]


@dataclass(frozen=True)
class Setting:
    """The servers, and the database or schema whose table `t` is measured."""

    server: LocalMySql | LocalPostgres
    broker: Broker
    work: Path
    name: str

    def file(self, folder, table_format, pipeline=None):
        auth = self.broker.auth
        login = auth.model_dump(exclude_unset=True) | {"password": auth.password.get_secret_value()}
        settings = {
            "version": 1,
            "name": pipeline or self.name,  # both formats read one topic
            "sources": {"main": self.server.source(f"{self.name}.t")},
            "sink": {"format": table_format, "path": str(self.work / self.name / folder)},
            "kafka": {"bootstrap_servers": self.broker.address, "auth": login},
            "spark": {"conf": {"spark.driver.memory": HEAP}},
        }
        (path := self.work / f"{self.name}-{folder}.yaml").write_text(json.dumps(settings))
        return path

    def require_equal(self, path, pad="CRC32(pad)"):
        """`pad` makes a number of that column, in the source and in Spark alike."""
        query = SUMS.format(name=self.name, pad=pad)
        answer = subprocess.check_output([*COMMAND, "sql", path, query, "--json"])
        if [tuple(row.values()) for row in json.loads(answer)] != self.server.sql(query):
            raise SystemExit(f"{path.stem}: the lake has {answer}, and the source {self.server.sql(query)}")


def measure_mysql(setting, rows, formats):
    """Returns capture's peak."""
    server, name = setting.server, setting.name
    server.sql(
        f"SET sql_log_bin = 0; CREATE DATABASE {name}; USE {name}; CREATE TABLE thousand (n INT PRIMARY KEY); "
        "INSERT INTO thousand WITH RECURSIVE s(n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM s WHERE n < 999) TABLE s; "
        "CREATE TABLE t (id BIGINT PRIMARY KEY, v INT NOT NULL, pad CHAR(64) NOT NULL)"
    )
    for start in range(0, rows, 100_000):
        ids = f"SELECT {start} + a.n * 1000 + b.n AS id FROM thousand a, thousand b WHERE a.n < 100"
        server.sql(f"SET sql_log_bin = 0; INSERT INTO t SELECT id, 0, SHA2(id, 256) FROM ({ids}) s ORDER BY id", name)
    server.sql("ANALYZE TABLE t", name)
    lakes = {table_format: setting.file(table_format, table_format) for table_format in formats}
    for table_format in formats:
        report(f"snapshot, {table_format}: a table of {rows:,} rows", COMMAND, "snapshot", lakes[table_format])
        grown = setting.file(f"grown-{table_format}", table_format, f"{name}_grown")
        report(
            f"snapshot, {table_format}: a chunk of {rows // 100:,} grown to {rows:,}",
            WITH_AN_OLD_PLAN,
            "snapshot",
            grown,
        )
        setting.require_equal(grown)

    server.sql(f"UPDATE t SET v = 1 WHERE id < {rows // 2}", name)
    capture = [*COMMAND, "capture", lakes[formats[0]], "--once"]
    captured = report(f"capture: one transaction of {rows // 2:,} rows", capture)
    starts = range(rows // 2, rows, 1000)
    server.sql("; ".join(f"UPDATE t SET v = 2 WHERE id BETWEEN {start} AND {start + 999}" for start in starts), name)
    peaks(capture)
    for table_format in formats:
        report(f"apply, {table_format}: a backlog of {rows:,} changes", COMMAND, "apply", lakes[table_format], "--once")
        setting.require_equal(lakes[table_format])
    return captured


def measure_postgres(setting, rows, formats):
    """Returns capture's peak. The table has only the rows of its one transaction, which are as many as MySQL's."""
    server, name, changed = setting.server, setting.name, rows // 2
    server.sql(
        f"CREATE SCHEMA {name}; CREATE TABLE {name}.t (id BIGINT NOT NULL, v INT NOT NULL, pad CHAR(64) NOT NULL); "
        f"INSERT INTO {name}.t SELECT n, 0, encode(sha256(int8send(n)), 'hex') FROM generate_series(1, {changed}) n; "
        f"ALTER TABLE {name}.t ADD PRIMARY KEY (id); ANALYZE {name}.t"
    )
    lakes = {table_format: setting.file(table_format, table_format) for table_format in formats}
    for table_format, path in lakes.items():
        report(f"PostgreSQL, snapshot, {table_format}: a table of {changed:,} rows", COMMAND, "snapshot", path)
    server.sql("UPDATE t SET v = 1", name)
    capture = [*COMMAND, "capture", lakes[formats[0]], "--once"]
    captured = report(f"PostgreSQL, capture: one transaction of {changed:,} rows", capture)
    for table_format, path in lakes.items():
        report(
            f"PostgreSQL, apply, {table_format}: one transaction of {changed:,} rows", COMMAND, "apply", path, "--once"
        )
        setting.require_equal(path, "ASCII(MD5(pad))")
    return captured


SOURCES = {
    "mysql": (lambda work: local_mysql(work / "mysql", settings=MYSQL), measure_mysql),
    "postgres": (lambda _: local_postgres(settings=POSTGRES), measure_postgres),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--source", choices=SOURCES, help="only this one")
    parser.add_argument("--format", choices=FORMATS, help="only this one")
    parser.add_argument("rows", nargs="?", type=int, default=10_000_000, help="half of them change in one transaction")
    chosen, captured = parser.parse_args(), []
    formats = [chosen.format] if chosen.format else FORMATS
    for source in [chosen.source] if chosen.source else SOURCES:
        start, measure = SOURCES[source]
        with (
            tempfile.TemporaryDirectory() as folder,
            start(work := Path(folder)) as server,
            embedded_broker(work / "kafka", work / "kafka.log") as broker,
        ):
            for rows in (chosen.rows // 10, chosen.rows):
                captured.append(measure(Setting(server, broker, work, f"rows_{rows}"), rows, formats))
    return max(captured) >= CAPTURE_MB


if __name__ == "__main__":
    sys.exit(main())
