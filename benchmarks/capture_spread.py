"""Does capture keep its speed when its changes are spread over many tables? Fails under a third of that for two.

python benchmarks/capture_spread.py [--changes N] [--tables N] [--rows-per-statement N] [--steady SECONDS]
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing, suppress
from dataclasses import dataclass
from math import lcm
from pathlib import Path
from statistics import quantiles

import pyarrow.compute as pc
from confluent_kafka import Consumer, KafkaError, TopicPartition

from lakeflow_cdc.local.broker import embedded_broker
from lakeflow_cdc.local.mysql import TUNED, local_mysql
from lakeflow_cdc.model.log.segment import BEFORE, DELETE, INSERT, UPDATE
from lakeflow_cdc.model.schema.table import COMMITTED_AT, OP
from lakeflow_cdc.pipeline_file import load
from lakeflow_cdc.topic.client import Topic
from lakeflow_cdc.topic.messages import RowsHeader, decode_header, decode_rows

GOAL, MOST_MB, FEW_TABLES = 1 / 3, 500, 2
TRANSACTION_LENGTH, TRANSACTIONS_PER_PROCEDURE, STEADY_PERIOD_SECONDS = 10, 10, 10
# These shorten the set-up, and change nothing in the binlog.
SETTINGS = [*TUNED, "--innodb-buffer-pool-size=1G", "--innodb-redo-log-capacity=1G", "--innodb-doublewrite=OFF"]
SETTINGS += ["--innodb-flush-log-at-trx-commit=0", "--sync-binlog=0", "--innodb-log-writer-threads=OFF"]
SETTINGS += ["--innodb-file-per-table=OFF", "--innodb-stats-persistent=OFF", "--performance-schema=OFF"]
SETTINGS += ["--table-open-cache-instances=1"]  # or one connection may keep only 250 tables open
COLUMNS = (
    "id BIGINT PRIMARY KEY, customer_id INT NOT NULL, quantity SMALLINT, amount DECIMAL(12, 2) NOT NULL, "
    "created_at DATETIME NOT NULL, updated_at TIMESTAMP(6) NULL, status ENUM('new', 'paid', 'shipped') NOT NULL, "
    "code CHAR(16) NOT NULL, email VARCHAR(60), note VARCHAR(200)"
)
# Of ten statements on one table, five insert, four update and one deletes.
TURNS = [INSERT, UPDATE] * 4 + [INSERT, DELETE]
SIGNS = {INSERT: 1, UPDATE: 1, BEFORE: -1, DELETE: -1}


def statement(number, tables, rows):
    """Return one statement of a cycle, in which every table takes each turn.

    An update or a delete meets the rows that the turn before it inserted. `base` is the cycle's first key.
    """
    turn, table = divmod(number, tables)
    op, first = TURNS[turn], f"base + {turn // 2 * rows}"
    inserted = f"id BETWEEN {first} AND {first} + {rows - 1}" if rows > 1 else f"id = {first}"
    if op == UPDATE:
        return f"UPDATE t{table} SET customer_id = customer_id + 1, status = 'paid' WHERE {inserted}"
    if op == DELETE:
        return f"DELETE FROM t{table} WHERE {inserted}"
    key = f"{first} + n" if rows > 1 else first
    seed = f"CRC32(({key}) * {tables} + {table})"
    values = (
        f"{key}, {seed} % 999983, {seed} % 9, {seed} % 100000 / 100, NOW(), NOW(6), 'new', LEFT(MD5({seed}), 16), "
        f"CONCAT(HEX({seed}), '@example.com'), IF({seed} % 3, SHA1({seed}), NULL)"
    )
    return f"INSERT INTO t{table} " + (f"SELECT {values} FROM numbers" if rows > 1 else f"VALUES ({values})")


def procedures(tables, rows):
    """Define `work(cycles)`. It logs what a client's statements would, but the server parses each only once.

    Parsing a long procedure takes MySQL quadratic time, so a cycle is cut into parts.
    """
    statements = [statement(number, tables, rows) for number in range(len(TURNS) * tables)]
    transactions = [f"START TRANSACTION; {'; '.join(some)}; COMMIT;" for some in cut(statements, TRANSACTION_LENGTH)]
    parts = [" ".join(some) for some in cut(transactions, TRANSACTIONS_PER_PROCEDURE)]
    calls, keys = " ".join(f"CALL part{number}(base);" for number in range(len(parts))), len(TURNS) // 2 * rows
    return [
        "CREATE TABLE numbers (n INT PRIMARY KEY)",
        f"INSERT INTO numbers VALUES {', '.join(f'({number})' for number in range(rows))}",
        *(f"CREATE PROCEDURE part{number}(base BIGINT) BEGIN {part} END" for number, part in enumerate(parts)),
        "CREATE PROCEDURE work(cycles INT) BEGIN DECLARE base BIGINT DEFAULT 0; "
        f"WHILE base < cycles * {keys} DO {calls} SET base = base + {keys}; END WHILE; END",
    ]


def cut(items, length):
    return [items[start : start + length] for start in range(0, len(items), length)]


@dataclass(frozen=True)
class Usage:
    cpu_seconds: float
    peak_mb: int

    @classmethod
    def of(cls, process):
        folder = Path("/proc", str(process.pid))
        status = dict(line.split(":", 1) for line in (folder / "status").read_text().splitlines())
        ticks = (folder / "stat").read_text().rpartition(")")[2].split()[11:13]
        return cls(sum(map(int, ticks)) / 100, int(status["VmHWM"].split()[0]) * 1024 // 10**6)


class Spread:
    """A database of so many tables, and a pipeline that has captured it up to now."""

    def __init__(self, server, broker, work, tables, rows):
        self._server, self._tables, self._rows, self._name, self._changes = server, tables, rows, f"spread_{tables}", 0
        server.sql(f"CREATE DATABASE {self._name}")
        created = [f"CREATE TABLE t{table} ({COLUMNS})" for table in range(tables)]
        for script in cut([*created, *procedures(tables, rows)], 10):
            server.sql("; ".join(script), self._name)
        login = broker.auth.model_dump(exclude_unset=True) | {"password": broker.auth.password.get_secret_value()}
        settings = {
            "version": 1,
            "name": self._name,
            "sources": {"main": server.source(f"{self._name}.t*")},
            "sink": {"path": str(work / self._name)},
            "kafka": {"bootstrap_servers": broker.address, "auth": login},
        }
        (path := work / f"{self._name}.yaml").write_text(json.dumps(settings))
        self._command, self._log = [sys.executable, "-m", "lakeflow_cdc", "capture", path], work / "capture.log"
        self._topic = Topic.of(load(settings), "main", broker.address)
        self.capture_once()

    def write(self, changes):
        self._server.sql(f"CALL work({changes // (len(TURNS) * self._tables * self._rows)})", self._name)
        self._changes += changes

    def capture_once(self):
        """The seconds of the whole command, and what it used."""
        started, process = time.monotonic(), self._start("--once")
        usage = Usage.of(process)
        while process.poll() is None:
            with suppress(OSError, KeyError):  # it has just ended
                usage = Usage.of(process)
            time.sleep(0.02)
        if process.returncode:
            raise SystemExit(self._log.read_text()[-3000:])
        return time.monotonic() - started, usage

    def steady(self, seconds):
        """Each table changes every 10 s. Gives capture's share of a core, and the seconds from a commit to Kafka."""
        process, gap = self._start(), STEADY_PERIOD_SECONDS / self._tables
        try:
            with self._server.connect(self._name) as link, link.cursor() as cursor:
                for period in (STEADY_PERIOD_SECONDS, seconds):  # in the first, capture starts and meets each table
                    before, started, since = Usage.of(process), time.monotonic(), time.time()
                    for number in range(int(period / gap)):
                        time.sleep(max(started + number * gap - time.monotonic(), 0))
                        cursor.execute(f"UPDATE t{number % self._tables} SET customer_id = customer_id + 1 LIMIT 1")
                        self._changes += cursor.rowcount
            share = (Usage.of(process).cpu_seconds - before.cpu_seconds) / (time.monotonic() - started)
            time.sleep(1)
        finally:
            process.terminate()
            process.wait()
        self.capture_once()
        commits = ((sent, rows[COMMITTED_AT][0].as_py().timestamp()) for _, rows, sent in self._messages())
        return share, [sent - committed for sent, committed in commits if committed >= since]

    def require_complete(self):
        """Kafka has as many changes as were made, and they add up to each table's rows. Returns how many messages."""
        changes, messages, counts, sums = 0, 0, Counter(), Counter()
        for table, rows, _ in self._messages():
            messages += 1
            for op, sign in SIGNS.items():
                values = rows["customer_id"].filter(pc.equal(rows[OP], op))
                counts[table] += sign * len(values)
                sums[table] += sign * (pc.sum(values).as_py() or 0)
                changes += len(values) * (op != BEFORE)
        if changes != self._changes:
            raise SystemExit(f"Kafka has {changes:,} of {self._changes:,} changes.")
        asked = (f"SELECT 't{n}', COUNT(*), COALESCE(SUM(customer_id), 0) FROM t{n}" for n in range(self._tables))
        for table, *wanted in self._server.sql(" UNION ALL ".join(asked), self._name):
            if [counts[table], sums[table]] != wanted:
                raise SystemExit(f"The changes of {table} add up to {counts[table], sums[table]}, not to {wanted}.")
        return messages

    def _start(self, *flags):
        with self._log.open("wb") as log:
            return subprocess.Popen([*self._command, *flags], stdout=log, stderr=log)

    def _messages(self):
        """Each table's name and rows, and when they were sent."""
        settings = self._topic.settings | {"group.id": "benchmark", "enable.partition.eof": True}
        with closing(Consumer(settings | {"enable.auto.commit": False})) as consumer:
            consumer.assign([TopicPartition(self._topic.name, 0, 0)])
            while (message := consumer.poll(60)) is not None and not message.error():
                if isinstance(header := decode_header(message.key(), self._topic.name), RowsHeader):
                    yield header.table.table, decode_rows(message.value()), message.timestamp()[1] / 1000
            if message is None or message.error().code() != KafkaError._PARTITION_EOF:
                raise SystemExit(f"{self._topic.name} could not be read to its end.")


def options():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--changes", type=int, default=1_000_000)
    parser.add_argument("--tables", type=int, default=1_000)
    parser.add_argument("--rows-per-statement", type=int, default=1)
    parser.add_argument("--steady", type=int, default=30, metavar="SECONDS", help="how long to watch it caught up")
    chosen = parser.parse_args()
    if chosen.tables <= FEW_TABLES or min(chosen.changes, chosen.rows_per_statement) < 1:
        parser.error(f"it takes more than {FEW_TABLES} tables, and some changes")
    if chosen.changes % (cycle := len(TURNS) * lcm(chosen.tables, FEW_TABLES) * chosen.rows_per_statement):
        parser.error(f"--changes must be a multiple of {cycle:,}, so that every table takes each turn")
    return chosen


def main():
    chosen, seconds, peaks = options(), [], []
    with (
        tempfile.TemporaryDirectory() as folder,
        local_mysql((work := Path(folder)) / "mysql", settings=SETTINGS) as server,
        embedded_broker(work / "kafka", work / "kafka.log") as broker,
    ):
        for tables in (FEW_TABLES, chosen.tables):
            spread = Spread(server, broker, work, tables, chosen.rows_per_statement)
            spread.write(chosen.changes)
            taken, usage = spread.capture_once()
            print(
                f"{chosen.changes:,} changes over {tables:,} tables: {taken:.1f} s, "
                f"{usage.cpu_seconds:.1f} s of CPU, {usage.peak_mb} MB, {spread.require_complete():,} messages",
                flush=True,
            )
            seconds.append(taken)
            peaks.append(usage.peak_mb)
        ratio = seconds[0] / seconds[1]
        print(f"ratio {ratio:.2f} (goal {GOAL:.2f}{', MISSED' * (ratio < GOAL)})", flush=True)
        if chosen.steady:
            share, waits = spread.steady(chosen.steady)
            spread.require_complete()
            print(
                f"Caught up, with each table changed every {STEADY_PERIOD_SECONDS} s: {share:.0%} of a core, "
                f"and 95% sent within {quantiles(waits, n=20)[-1]:.2f} s"
            )
    return ratio < GOAL or max(peaks) > MOST_MB


if __name__ == "__main__":
    sys.exit(main())
