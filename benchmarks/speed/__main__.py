"""Measures speed beside the peers and against the goals. Ends with 1 if a goal is missed, or a part fails.

python -m benchmarks.speed [--format delta|iceberg] [--rows ROWS] [PART ...]
"""

import sys
import tempfile
from pathlib import Path

from benchmarks import parts
from benchmarks.speed import adoption, beside_peers, copies, others, production, streams
from benchmarks.speed.bench import HERE, Bench
from lakeflow_cdc.config.schema import SparkConfig
from lakeflow_cdc.local import spark
from lakeflow_cdc.local.broker import embedded_broker
from lakeflow_cdc.local.mysql import TUNED, LocalMySql, local_mysql

# In this order, since the last one changes `bench.customer`.
PARTS = {
    part.__name__: part
    for part in (
        beside_peers.copy,
        copies.limit,
        production.layouts,
        production.scattered,
        production.nothing_to_do,
        adoption.adopt,
        copies.readers,
        copies.tiny,
        copies.uuids,
        copies.shards,
        streams.latency,
        streams.idle,
        others.feed,
        others.subscriber,
        beside_peers.changes,
    )
}
MYSQL = "8.0.33"  # Flink CDC 3.5.0 fails on 8.4, which has no SHOW MASTER STATUS
SETTINGS = [*TUNED, "--innodb-buffer-pool-size=3G", "--innodb-redo-log-capacity=2G", "--default-time-zone=+00:00"]
LEAST_ROWS, MOST_ROWS, MOST_ORDERS = 200_000, 10_000_000, 1_000_000  # what the two scripts can do


def options():
    parser = parts.parser_of(__doc__, PARTS)
    parser.add_argument("--rows", type=int, default=MOST_ROWS)
    chosen = parser.parse_args()
    if not LEAST_ROWS <= chosen.rows <= MOST_ROWS:
        parser.error(f"--rows must be from {LEAST_ROWS} to {MOST_ROWS}")
    return chosen


def filled(server, rows):
    """With the tables, and the password that the peers use."""
    sizes = f"SET @customer_rows = {rows}, @orders_rows = {min(rows, MOST_ORDERS)};"
    server.sql(f"{sizes} {(HERE / 'tables.sql').read_text()} ANALYZE TABLE customer, orders")
    users = server.sql("SELECT user, host FROM mysql.user WHERE user IN ('root', 'cdc')")
    server.sql("; ".join(f"ALTER USER '{user}'@'{host}' IDENTIFIED BY 'cdc'" for user, host in users))
    return LocalMySql(server.port, "cdc")


def warm_up(bench):
    """Keeps downloads, and the loading of Spark's classes, out of the times."""
    bench.customers("warm.t", 1, 10)
    bench.command("run", bench.settings("warm_command", "warm.t", kafka={}), "--once")
    bench.pipeline(bench.settings("warm", "warm.t")).run(once=True)


def main():
    chosen = options()
    with (
        tempfile.TemporaryDirectory() as folder,
        local_mysql((work := Path(folder)) / "mysql", MYSQL, SETTINGS) as server,
        embedded_broker(work / "kafka", work / "kafka.log") as broker,
    ):
        config = SparkConfig(conf={"spark.sql.warehouse.dir": str(work / "warehouse")})
        session = spark.start(spark.settings(config, {"iceberg", "sqlite"}, copies.READERS), work / "spark.log")
        bench = Bench(filled(server, chosen.rows), broker, session, work, chosen.format, chosen.rows)
        warm_up(bench)
        return not parts.run(PARTS, chosen.parts, bench)


if __name__ == "__main__":
    sys.exit(main())
