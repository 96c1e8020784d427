"""Whole commands, start-up included, beside Flink CDC, Debezium and Spark's JDBC reader."""

from benchmarks.speed.bench import HERE, Figure

CHANGES, DELETES = 1_000_000, 20_000  # of changes.sql
CHANGED_ROWS = 240_000  # at the least, in each table: its inserts, less all its deletes


def copy(bench):
    for peer in ("flink", "spark-jdbc"):
        bench.peer(peer)  # builds it
    port, settings = bench.server.port, bench.settings("copy", "bench.customer", kafka={})
    ours = bench.command("run", settings, "--once")
    bench.require_equal(settings)

    theirs = bench.peer("flink", "snapshot", port, (folder := bench.work / "flink-copy").as_uri())
    bench.require_same(bench.spark.read.format("iceberg").load(str(folder / "bench" / "customer")), "bench.customer")
    yield Figure(f"Copy {bench.rows:,} rows", ours, "Flink CDC", theirs, 5)

    theirs = bench.peer("spark-jdbc", "mysql", port, folder := bench.work / "jdbc", bench.newest("bench.customer"))
    bench.require_same(bench.spark.read.format("delta").load(str(folder)), "bench.customer")
    yield Figure(f"Copy {bench.rows:,} rows", ours, "Spark's JDBC reader", theirs, 3)


def changes(bench):
    for peer in ("flink", "debezium"):
        bench.peer(peer)
    server, settings = bench.server, bench.settings("changes", "bench.*")
    debezium = ("debezium", server.port, bench.work, bench.work / "kafka" / "client.properties")
    bench.command("run", settings, "--once")
    bench.make_topics(["peer.bench.customer", "peer.bench.orders"])
    bench.peer(*debezium, 0)
    binlog = server.sql("FLUSH BINARY LOGS; SHOW MASTER STATUS")[0][0]
    server.sql((HERE / "changes.sql").read_text())

    captured, applied = (bench.command(job, settings, "--once") for job in ("capture", "apply"))
    bench.require_equal(settings)
    # It ends when it has sent that many.
    yield Figure(f"Capture {CHANGES:,} changes", captured, "Debezium", bench.peer(*debezium, CHANGES), 4)

    folder = bench.work / "flink-changes"
    theirs = bench.peer("flink", "changes", server.port, folder.as_uri(), binlog, CHANGES - DELETES)
    for table in bench.pipeline(settings).status().tables:
        _require_part_of(bench, folder.joinpath(*table.table.split(".")), table)
    yield Figure("Capture and apply them", captured + applied, "Flink CDC", theirs, 2)


def _require_part_of(bench, folder, ours):
    """Flink began with empty tables, so it has only the rows that changed."""
    digest = bench.digest(ours.table)
    changed = bench.spark.read.format("iceberg").load(str(folder)).selectExpr(digest)
    whole = bench.spark.read.format(bench.format).load(ours.location).selectExpr(digest)
    if (wrong := changed.exceptAll(whole).count()) or changed.count() < CHANGED_ROWS:
        raise SystemExit(f"Flink's {ours.table} has {changed.count():,} rows, of which MySQL lacks {wrong:,}.")
