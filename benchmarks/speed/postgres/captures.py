"""Whole captures, start-up included, beside Debezium. Each reader has a slot of its own before one set of changes."""

from contextlib import closing

from benchmarks.speed.bench import Figure, timed
from benchmarks.speed.postgres import topics
from benchmarks.speed.postgres.workload import Workload
from lakeflow_cdc.sources.postgres.config.keys import PostgresConfig
from lakeflow_cdc.sources.postgres.position.lsn import parse
from lakeflow_cdc.sources.postgres.stream.wire import ReplicationStream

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
    config = PostgresConfig(**server.source(f"{name}.*"), slot=f"{name}_limit", publication=publication)
    limit = timed(lambda: _drain(config, parse(end)))

    topics.require_complete(bench, workload, "Capture", topics.captured(bench, settings))
    topics.require_complete(bench, workload, "Debezium", topics.sent_by_debezium(bench, workload))
    work = f"{bench.changes:,} changes to {len(workload.tables)} tables"
    yield Figure(f"Capture {work}", ours, "Debezium", theirs, 2)
    yield Figure(f"PostgreSQL sends {work} to a reader that drops them", limit)


def _drain(config, end):
    """`pg_recvlogical` would be no limit: it wakes up for each message, and takes longer than capture."""
    with closing(ReplicationStream(config, None, 0)) as stream:
        while not any(position >= end for position, _ in stream.receive(0.05).keepalives()):
            pass
