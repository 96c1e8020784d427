"""Writes and DDL at each point around a chunk's watermarks. The lake must equal the source, with no needless copy."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from threading import Event

import pytest
from pydantic import SecretStr

from lakeflow_cdc.model.errors import RetryableTableError
from lakeflow_cdc.model.names import Route, SourceTable, TableName
from lakeflow_cdc.model.state.chunks import Chunk
from lakeflow_cdc.snapshot.read.chunk_reader import ChunkReader, ChunkTask
from lakeflow_cdc.sources.postgres.position import lsn
from lakeflow_cdc.sources.postgres.snapshot import exact
from lakeflow_cdc.telemetry.failpoints import armed
from tests.support.copies import counted_copies
from tests.support.crashes import at, crash_at, of_table
from tests.support.in_memory.rig import in_memory
from tests.support.pipelines import started, wait_for
from tests.support.postgres import servers
from tests.support.postgres.schema import PostgresSchema

ONE_READER = {"snapshot": {"chunk_rows": 10, "parallelism": 1}}
# In the order in which a chunk passes them: before and after the low watermark, under the lock, before the high one.
POINTS = ("snapshot.task", "postgres.lock", "postgres.select", "postgres.selected", "snapshot.commit")
KEYS = {"integer": ("int", "{}"), "text": ("text", "lpad({}::text, 2, '0')")}


@contextmanager
def once_at(point, action, table="t", chunk=None):
    done = []

    def act(**_):
        if not done:
            done.append(True)
            action()

    with at(point, act, lambda **facts: of_table(table)(**facts) and chunk in (None, facts.get("chunk", chunk))):
        yield


@pytest.fixture
def copies():
    with counted_copies() as counts:
        yield counts


def slots(db):
    return [name for (name,) in db.sql(f"SELECT slot_name FROM pg_replication_slots WHERE slot_name ~ '{db.name}'")]


def keyless(db, table="t"):
    db.fill(table, 6, "v int", "n / 2")
    db.sql(f"ALTER TABLE {table} REPLICA IDENTITY FULL")


def writes(table, key):
    """Each kind of write, in the second chunk and in both others. Keys move within it, into it and out of it."""
    moves = (
        f"UPDATE {table} SET k = {key(new)} WHERE v = {old}" for old, new in [(12, 18), (25, 12), (15, 8), (2, 28)]
    )
    return (
        f"INSERT INTO {table} VALUES ({key(13)}, -1), ({key(3)}, -1), ({key(23)}, -1); "
        f"UPDATE {table} SET v = -v WHERE v IN (9, 10, 19, 20); DELETE FROM {table} WHERE v IN (6, 11, 16, 21); "
        + "; ".join(moves)
    )


@pytest.mark.parametrize(
    "capturing", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["slot stands still", "slot moves on"]
)
def test_writes_at_each_point(rig, db, capturing, copies):
    pipeline, tables = rig.pipeline(**ONE_READER), []
    with ExitStack() as stack:
        for kind, (column, key) in KEYS.items():
            for number, point in enumerate(POINTS):
                tables.append(table := f"{kind}_{number}")
                db.fill(table, 30, f"k {column} PRIMARY KEY, v int", f"{key.format('n')}, n")
                db.sql(f"DELETE FROM {table} WHERE v % 5 = 3")

                def write(script=writes(table, key.format)):  # noqa: B008
                    db.sql(script)
                    if capturing:
                        rig.pipeline().capture(once=True)

                stack.enter_context(once_at(point, write, table, chunk=1))
        pipeline.snapshot()
    pipeline.run(once=True)
    assert (rig.differences(), set(copies.values())) == ([], {1})
    for table in tables:
        chunks = rig.copy(table).chunks
        assert len(chunks) == 3
        assert all(copied.replay_after == copied.low <= copied.high for copied in chunks)
        assert table.endswith("_4") or (chunks[0].low < chunks[2].low) == capturing


@pytest.mark.slow
def test_high_watermark_is_past_an_asynchronous_commit(rig, db, copies):
    db.fill("t", 5)
    rig.pipeline().capture(once=True)
    with db.connect() as writer, db.source.connect() as session:
        writer.execute("SET synchronous_commit = off")
        for _ in range(50):
            with writer.transaction():
                writer.execute("UPDATE t SET v = v + 1")
                [(before_commit,)] = writer.execute("SELECT pg_current_wal_insert_lsn()::text")
            assert lsn.lsn_of(session.position()) > lsn.parse(before_commit)
        with once_at("postgres.select", lambda: writer.execute("UPDATE t SET v = -v")):
            rig.pipeline().run(once=True)
    assert (rig.differences(), copies) == ([], {"t": 1})


@pytest.mark.parametrize("unit", [8192, pytest.param(16 << 20, marks=pytest.mark.slow)], ids=["page", "segment"])
def test_high_watermark_at_the_start_of(rig, db, unit, copies):
    """The insert position is then past a header, where the stream never gets while the server is idle."""
    db.fill("t", 5)
    rig.pipeline().capture(once=True)
    pad = (  # An empty message takes 56 bytes.
        "SELECT pg_logical_emit_message(false, '', repeat('x', CASE WHEN room > 250 THEN 100 ELSE room - 56 END)) "
        "FROM (SELECT 8192 - ((pg_current_wal_insert_lsn() - '0/0') % 8192)::int AS room) page"
    )
    reached = []
    with db.connect(user="postgres") as other, db.source.connect() as session:

        def ends_there():
            other.execute(pad if unit == 8192 else "SELECT pg_logical_emit_message(false, '', ''), pg_switch_wal()")
            return lsn.aligned(lsn.lsn_of(session.position())) % unit == 0

        with once_at("postgres.selected", lambda: reached.append(any(ends_there() for _ in range(500)))):
            rig.pipeline().run(once=True)
    assert reached == [True]
    assert (rig.differences(), copies) == ([], {"t": 1})


@pytest.mark.slow
def test_slot_that_is_behind_its_checkpoint_costs_no_copy(rig, db, copies):
    """A restart can move a slot back, and capture can die before it confirms."""
    db.fill("t", 5)
    rig.pipeline().capture(once=True)
    db.sql("UPDATE t SET v = 1")
    written = db.position()
    with crash_at("capture.committed", when=lambda checkpoint: checkpoint.after >= written):
        rig.pipeline().capture(once=True)
    with db.source.connect() as session:
        assert session.low_watermark() < written
    rig.pipeline().run(once=True)
    assert (rig.differences(), copies) == ([], {"t": 1})


def test_commit_that_is_logged_but_unseen_is_not_lost(tmp_path, copies):
    """A commit waits for a synchronous standby that never comes. This fails without capture's wait for visibility."""
    with servers.start("--synchronous_standby_names=absent", "--synchronous_commit=local") as server:
        db, is_held_up = PostgresSchema.create(server, "stalled"), Event()
        db.fill("t", 5)
        stalled = "FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
        with in_memory(db, tmp_path) as rig, ThreadPoolExecutor(1) as pool:
            rig.pipeline().capture(once=True)
            pool.submit(db.sql, "SET synchronous_commit = on; INSERT INTO t VALUES (99, 99)")
            try:
                wait_for(lambda: db.sql(f"SELECT {stalled}"), every=0.01)
                logged, holds = db.position(), []

                def note(**_):
                    holds.append(True)
                    if len(holds) > 3:
                        is_held_up.set()

                with armed("postgres.invisible", note), started(rig.pipeline(), "capture"):
                    with db.source.connect() as session:
                        wait_for(lambda: is_held_up.is_set() or session.low_watermark() >= logged, every=0.01)
                    rig.pipeline().snapshot()
            finally:
                db.sql(f"SELECT pg_cancel_backend(pid) {stalled}")
            wait_for(lambda: db.sql("SELECT FROM t WHERE id = 99"), every=0.01)
            rig.pipeline().run(once=True)
            assert (rig.differences(), copies) == ([], {"t": 1})


@pytest.mark.parametrize("is_plain", [True, False], ids=["files from tasks", "Spark's writer"])
def test_table_with_no_key_under_writes(rig, db, is_plain, copies):
    rig.lake.is_plain, held = is_plain, []
    with ExitStack() as stack:
        for number, point in enumerate(POINTS):
            keyless(db, table := f"t{number}")
            script = f"INSERT INTO {table} VALUES (1), (9); UPDATE {table} SET v = 1 WHERE v = 2"
            stack.enter_context(once_at(point, lambda script=script: db.sql(script), table))
        stack.enter_context(at("postgres.lock", lambda **_: held.append(slots(db)), of_table("t0")))
        rig.pipeline(**ONE_READER).run(once=True)
    assert (rig.differences(), set(copies.values())) == ([], {1})
    assert held == [[db.slot]]
    [copied] = rig.copy("t0").chunks
    assert copied.low == copied.high == copied.replay_after


@pytest.mark.parametrize("ddl", ["TRUNCATE t; INSERT INTO t VALUES (7)", "ALTER TABLE t ALTER v TYPE int USING v + 1"])
@pytest.mark.slow
def test_table_with_no_key_is_rewritten_after_its_snapshot_began(rig, db, ddl):
    keyless(db)
    with once_at("postgres.lock", lambda: db.sql(ddl)):
        rig.pipeline().run(once=True)
    assert rig.differences() == []


@pytest.mark.parametrize(
    ("ddl", "state"),
    [("ALTER TABLE t ADD w int DEFAULT 4", "live"), ("ALTER TABLE t REPLICA IDENTITY NOTHING", "stopped")],
)
@pytest.mark.slow
def test_ddl_after_the_copy_of_a_table_with_no_key_is_not_skipped(rig, db, ddl, state):
    """Capture sees the DDL in the catalog while its stream is still before the copy's position."""
    keyless(db)
    rig.pipeline().capture(once=True)
    db.sql("INSERT INTO t VALUES (5)")
    rig.pipeline().snapshot()
    db.sql(ddl)
    rig.pipeline().run(once=True)
    assert rig.status("t").state == state
    assert state == "stopped" or rig.differences() == []


def read_whole(db):
    name = TableName(db.name, "t")
    with db.source.connect() as session:
        task = ChunkTask(Route(SourceTable("main", name), name), session.table(name).schema, Chunk(0, None, None))
    return ChunkReader(db.source, task, True, 1, SecretStr(""))


@pytest.mark.slow
def test_table_with_no_key_says_that_no_slot_is_free(rig, db, monkeypatch):
    monkeypatch.setattr(exact, "FREE_SLOT_SECONDS", 0)
    keyless(db)
    rig.pipeline().capture(once=True)
    with db.connect(user="postgres") as other:
        other.execute(
            "SELECT pg_create_physical_replication_slot('filler' || n, false, true) FROM generate_series(1, "
            "current_setting('max_replication_slots')::int - (SELECT count(*) FROM pg_replication_slots)) n"
        )
        with pytest.raises(RetryableTableError, match=r"none is free\. Raise max_replication_slots"):
            list(read_whole(db).read())
        assert sum(map(len, read_whole(db).rows())) == 6


@pytest.mark.slow
def test_table_with_no_key_says_that_a_transaction_is_open(rig, db, monkeypatch):
    monkeypatch.setattr(exact, "TRANSACTION_SECONDS", 0.05)
    keyless(db)
    rig.pipeline().capture(once=True)
    with db.connect() as other:
        other.execute("BEGIN; INSERT INTO t VALUES (1)")
        with pytest.raises(RetryableTableError, match="for an open transaction"):
            list(read_whole(db).read())
        wait_for(lambda: slots(db) == [db.slot], every=0.01)


@pytest.mark.parametrize(
    "ddl",
    [
        "ALTER TABLE t ADD w int DEFAULT 4",
        "ALTER TABLE t ALTER v TYPE int USING v + 1",
        "TRUNCATE t; INSERT INTO t VALUES (3, 3), (25, 25)",
        "CREATE TABLE n (LIKE t INCLUDING ALL); INSERT INTO n SELECT id, 1 FROM t; "
        "DROP TABLE t; ALTER TABLE n RENAME TO t",
        "ALTER PUBLICATION {slot} DROP TABLE t; UPDATE t SET v = 2",
    ],
    ids=["new column", "rewrite", "truncate", "swap", "unpublished"],
)
@pytest.mark.slow
def test_ddl_between_two_chunks(rig, db, ddl, copies):
    db.fill("t", 30)
    with once_at("snapshot.task", lambda: db.sql(ddl.format(slot=db.slot), user="cdc"), chunk=1):
        rig.pipeline(**ONE_READER).run(once=True)
    assert rig.differences() == []
    assert copies == {"t": 1 if ddl.startswith("TRUNCATE") else 2}


@pytest.mark.slow
def test_table_that_loses_its_identity_during_its_copy_stops_until_it_has_one(rig, db):
    db.fill("t", 30)
    with once_at("snapshot.task", lambda: db.sql("ALTER TABLE t REPLICA IDENTITY NOTHING"), chunk=1):
        rig.pipeline(**ONE_READER).run(once=True)
    assert (rig.status("t").state, "REPLICA IDENTITY DEFAULT" in rig.status("t").reason) == ("stopped", True)
    db.sql("UPDATE t SET v = 1; ALTER TABLE t REPLICA IDENTITY DEFAULT")
    rig.pipeline().run(once=True)
    assert rig.differences() == []


def test_planned_chunks_of_sparks_writer_are_recovered_after_a_crash(rig, db, copies):
    """Their watermarks are from before the read, and the low one must not be the end of the WAL."""
    rig.lake.is_plain = False
    db.fill("t", 30)
    rig.pipeline().capture(once=True)
    with db.source.connect() as session:
        confirmed = session.low_watermark()
    db.sql("UPDATE t SET v = 1")
    write = partial(db.sql, "UPDATE t SET v = 2, id = -id WHERE id % 3 = 0")
    with once_at("postgres.selected", write, chunk=0), crash_at("snapshot.committed"):
        rig.pipeline(**ONE_READER).snapshot()
    assert rig.topic.positions().log_fingerprint.position > confirmed
    written = db.position()
    rig.pipeline(**ONE_READER).run(once=True)
    assert (rig.differences(), copies) == ([], {"t": 1})
    first = rig.copy("t").chunks[0]
    assert first.replay_after == confirmed < written <= first.high
