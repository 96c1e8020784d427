"""Whole captures, start-up included, beside Debezium. Each reader has a slot of its own before one set of changes."""

import os

from benchmarks.speed.bench import Figure
from benchmarks.speed.postgres import topics
from benchmarks.speed.postgres.workload import Workload

MANY_TABLES = 200


def changes(bench):
    yield from _capture(bench, Workload("few", 1, bench.changes))


def spread(bench):
    yield from _capture(bench, Workload("many", MANY_TABLES // 2, bench.changes))


def _capture(bench, workload):
    bench.peer("debezium")  # builds it
    server, name = bench.server, workload.schema
    workload.set_up(server)
    settings, publication = bench.settings(name, f"{name}.*"), f"{name}_peers"
    bench.command("capture", settings, "--once")
    server.sql(f"CREATE PUBLICATION {publication} FOR TABLE {', '.join(workload.tables)}")
    for reader in ("debezium", "limit"):
        server.sql(f"SELECT pg_create_logical_replication_slot('{name}_{reader}', 'pgoutput')", user="cdc")
    bench.make_topics([f"peer.{table}" for table in workload.tables])
    workload.write(server)
    bench.settle()
    [(end,)] = server.sql("SELECT pg_current_wal_flush_lsn()::text")

    ours = bench.command("capture", settings, "--once")
    (state := bench.work / f"{name}-debezium").mkdir()
    kafka = bench.work / "kafka" / "client.properties"
    # It ends when it has sent that many.
    theirs = bench.peer("debezium", server.port, state, kafka, bench.changes, name, f"{name}_debezium", publication)
    plugin = ("-o", "proto_version=1", "-o", f"publication_names={publication}")
    stream = ("--start", "--no-loop", f"--slot={name}_limit", f"--endpos={end}", *plugin)
    limit = bench.client("pg_recvlogical", *stream, "--fsync-interval=0", f"--file={os.devnull}")

    topics.require_complete(bench, workload, "Capture", topics.captured(bench, settings))
    topics.require_complete(bench, workload, "Debezium", topics.sent_by_debezium(bench, workload))
    work = f"{bench.changes:,} changes to {len(workload.tables)} tables"
    yield Figure(f"Capture {work}", ours, "Debezium", theirs, 2)
    yield Figure(f"PostgreSQL sends {work} to a reader that drops them", limit)
