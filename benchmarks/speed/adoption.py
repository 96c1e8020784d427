"""Adopts a table that Spark's writer has loaded, in no order and with INT96 times, of which 1,000 rows differ."""

import os
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from pathlib import Path

import pyarrow.parquet as pq

from benchmarks.speed.bench import KEY, Figure, Limit

TABLE = "moved.customer"
DIFFERING, CHANGES = 1000, 10_000
_ROWS_IN_A_FILE = 1_000_000
_TIMES = "spark.sql.parquet.outputTimestampType"
_SAMPLE_SECONDS = 0.05
# Spark's JDBC reader pads a CHAR, so that nearly every row would differ.
_TEXTS = ("c_customer_id", "c_salutation", "c_first_name", "c_last_name", "c_login", "c_email_address")


def adopt(bench):
    _fill(bench)
    plain, adopted = bench.settings("copied", TABLE), bench.settings("adopted", TABLE)
    copy_seconds = bench.command("run", plain, "--once")
    lake = Path(adopted["sink"]["path"])
    _load_and_diverge(bench, bench.pipeline(plain).status().tables[0].location, lake / TABLE.replace(".", "/"))
    bench.command("run", plain, "--once")
    loaded, seconds = _sizes(lake), []

    def move_in():
        seconds.append(bench.command("adopt", adopted, TABLE, "--allow", "deletion-vectors"))
        seconds.append(bench.command("run", adopted, "--once"))

    written, size = _bytes_written(lake, move_in, loaded), sum(loaded.values())
    _require_equal(bench, adopted)
    [rewritten] = bench.pipeline(adopted).sql(f"SELECT COUNT(_cdc_op) FROM {TABLE}").columns
    yield Figure("`adopt`", seconds[0])
    yield Figure(f"Compare {bench.rows:,} rows, of which {DIFFERING:,} differ", seconds[1], "a copy", copy_seconds)
    yield Limit(f"Percent of the table's {size / 1e6:,.0f} MB written, in {written:,} bytes", 100 * written / size, 5)
    yield Limit("Rows written", rewritten[0].as_py(), DIFFERING)
    yield _merge(bench, adopted, plain, "as it was adopted", 1)
    yield Figure("Its first maintenance, which sorts it", bench.command("maintain", adopted))
    yield _merge(bench, adopted, plain, "after maintenance", 2)


def _fill(bench):
    texts = ", ".join(f"MODIFY {name} VARCHAR(50)" for name in _TEXTS)
    bench.server.sql(
        f"SET sql_log_bin = 0; CREATE DATABASE {TABLE.partition('.')[0]}; CREATE TABLE {TABLE} LIKE bench.customer; "
        f"ALTER TABLE {TABLE} {texts}, "
        "ADD balance DECIMAL(12,2), ADD created_at DATETIME(6), ADD seen_at TIMESTAMP NULL; "
        f"INSERT INTO {TABLE} SELECT *, CRC32({KEY}) % 500000 / 100, "
        f"TIMESTAMP'2020-01-01 00:00:00' + INTERVAL {KEY} * 9000017 MICROSECOND, FROM_UNIXTIME(1600000000 + {KEY} * 7) "
        f"FROM bench.customer; ANALYZE TABLE {TABLE}"
    )


def _load_and_diverge(bench, copied, location):
    """Of the scattered keys that differ, 40% have other values in the lake, 30% are surplus, and 30% are missing."""
    step = bench.rows // DIFFERING

    def among(first, last):
        return (
            f"{KEY} % {step} = 0 AND {KEY} <= {step * DIFFERING} AND ({KEY} DIV {step}) % 10 BETWEEN {first} AND {last}"
        )

    rows = bench.spark.read.format(bench.format).load(copied).where(f"NOT ({among(7, 9)})")
    rows = rows.drop("_cdc_position", "_cdc_op", "_cdc_committed_at")
    rows = rows.withColumn("created_at", rows["created_at"].cast("timestamp"))  # as the JDBC reader has a DATETIME
    order = rows.selectExpr("*", f"XXHASH64({KEY}) AS place")
    order = order.repartition(max(bench.rows // _ROWS_IN_A_FILE, 2), "place").sortWithinPartitions("place")
    usual = bench.spark.conf.get(_TIMES)
    bench.spark.conf.set(_TIMES, "INT96")  # Spark's default, which the product's own session changes
    try:
        if bench.format == "delta":
            order.drop("place").write.format("delta").save(str(location))
        else:
            catalog = {
                "": "org.apache.iceberg.spark.SparkCatalog",
                ".type": "hadoop",
                ".warehouse": location.parents[1],
            }
            for key, value in catalog.items():
                bench.spark.conf.set(f"spark.sql.catalog.other_tool{key}", str(value))
            order.drop("place").writeTo(f"other_tool.{TABLE}").using("iceberg").create()
    finally:
        bench.spark.conf.set(_TIMES, usual)
    if bench.format == "delta":  # Iceberg has no INT96.
        schema = pq.ParquetFile(next(location.glob("*.parquet"))).schema
        if schema.column(len(schema) - 1).physical_type != "INT96":
            raise SystemExit("Spark has not written INT96 times.")
    bench.server.sql(f"UPDATE {TABLE} SET balance = -1 WHERE {among(0, 3)}; DELETE FROM {TABLE} WHERE {among(4, 6)}")


def _merge(bench, adopted, plain, when, remainder):
    step = bench.rows // CHANGES
    changed = f"balance = balance + 1, created_at = created_at + INTERVAL 1 DAY WHERE {KEY} % {step} = {remainder}"
    bench.server.sql(f"UPDATE {TABLE} SET {changed}")
    seconds = [bench.command("run", settings, "--once") for settings in (adopted, plain)]
    _require_equal(bench, adopted)
    return Figure(f"Merge {CHANGES:,} scattered changes, {when}", seconds[0], "into a copied table", seconds[1])


def _require_equal(bench, settings):
    """The usual checksum leaves times out."""
    bench.require_equal(settings)
    sums = partial("SELECT SUM({}), SUM({}) FROM {table}".format, table=TABLE)
    names = ("created_at", "seen_at")
    [wanted] = bench.server.sql(sums(*(f"TIMESTAMPDIFF(MICROSECOND, '1970-01-01', {name})" for name in names)))
    landed = bench.pipeline(settings).sql(sums(*(f"CAST(UNIX_MICROS({name}) AS DECIMAL(20))" for name in names)))
    if (landed := [column[0].as_py() for column in landed.columns]) != list(wanted):
        raise SystemExit(f"The times of {TABLE} add up to {landed}, and MySQL's to {wanted}.")


def _bytes_written(lake, action, before):
    """Looks at the lake all the time, since the staging table is gone at the end."""
    seen = {}
    with ThreadPoolExecutor(1) as pool:
        done = pool.submit(action)
        while wait([done], _SAMPLE_SECONDS).not_done:
            seen |= _sizes(lake)
    done.result()
    return sum(size for path, size in (seen | _sizes(lake)).items() if path not in before)


def _sizes(lake):
    """Of the files of all tables, with their logs and metadata. The pipeline's state is left out."""
    sizes = {}
    for folder, folders, names in os.walk(lake):
        folders[:] = [name for name in folders if name != "_cdc"]
        for path in (Path(folder, name) for name in names):
            with suppress(FileNotFoundError):
                sizes[path] = path.stat().st_size
    return sizes
