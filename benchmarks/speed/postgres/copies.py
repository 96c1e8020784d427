"""A whole copy, start-up included, beside Spark's JDBC reader."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from benchmarks.speed.bench import KEY, Figure, timed
from lakeflow_cdc.config.schema import SparkConfig
from lakeflow_cdc.local import spark

TABLE = "bench.customer"


def copy(bench):
    bench.peer("spark-jdbc")  # builds it
    halves = [(1, bench.rows // 2), (bench.rows // 2 + 1, bench.rows)]
    _at_once(bench.server.sql, [f"INSERT INTO {TABLE} SELECT * FROM {TABLE}({low}, {high})" for low, high in halves])
    bench.server.sql(f"ALTER TABLE {TABLE} ADD PRIMARY KEY ({KEY})")
    bench.server.sql(f"VACUUM ANALYZE {TABLE}")  # or the first reader would pay for marking the rows as committed
    _warm_up(bench)
    bench.settle()

    settings, folder = bench.settings("copy", TABLE, kafka={}), bench.work / "jdbc"
    ours = bench.command("run", settings, "--once")
    theirs = bench.peer("spark-jdbc", "postgres", bench.server.port, folder, bench.rows)
    commands = [
        "SET max_parallel_workers_per_gather = 0; "
        f"COPY (SELECT * FROM {TABLE} WHERE {KEY} BETWEEN {low} AND {high}) TO STDOUT"
        for low, high in halves
    ]
    limit = timed(
        lambda: _at_once(lambda command: bench.client("psql", "-X", "-o", os.devnull, "-c", command), commands)
    )

    config = SparkConfig(conf={"spark.sql.warehouse.dir": str(bench.work / "warehouse")})
    session = spark.start(spark.settings(config, {"iceberg", "sqlite"}, 2), bench.work / "spark.log")
    checking = replace(bench, spark=session)
    checking.require_equal(settings)
    checking.require_same(session.read.format("delta").load(str(folder)), TABLE)
    yield Figure(f"Copy {bench.rows:,} rows", ours, "Spark's JDBC reader", theirs, 3)
    yield Figure(f"PostgreSQL sends {bench.rows:,} rows to two readers that drop them", limit)


def _at_once(action, arguments):
    with ThreadPoolExecutor(len(arguments)) as pool:
        list(pool.map(action, arguments))


def _warm_up(bench):
    """Keeps downloads, and the loading of Spark's classes, out of the times."""
    bench.server.sql(
        f"CREATE SCHEMA warm; CREATE TABLE warm.t (LIKE {TABLE} INCLUDING ALL); "
        f"INSERT INTO warm.t SELECT * FROM {TABLE}(1, 10)"
    )
    bench.command("run", bench.settings("warm", "warm.t", kafka={}), "--once")
