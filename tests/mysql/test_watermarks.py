"""A chunk is exactly its range at its high watermark, wherever a write falls."""

import threading
from bisect import bisect_left
from concurrent.futures import ThreadPoolExecutor

import pytest

from lakeflow_cdc.model.errors import TableError, TransientError
from lakeflow_cdc.model.state.chunks import Chunk
from lakeflow_cdc.snapshot.read import backfill, chunk_reader
from lakeflow_cdc.sources.mysql.snapshot import visibility
from tests.support import racing, servers
from tests.support.pipelines import wait_for
from tests.support.racing import KEYS, POINTS, RacingSource


def contents(rows):
    return sorted(zip(rows["k"].to_pylist(), rows["v"].to_pylist(), strict=True))


def in_range(db, chunk):
    return sorted(db.sql(f"SELECT k, v FROM t WHERE k >= '{chunk.start[0]}' AND k < '{chunk.end[0]}'"))


@pytest.mark.parametrize("point", POINTS)
@pytest.mark.parametrize("write", ["insert", "update", "delete", "key_change"])
@pytest.mark.parametrize("kind", KEYS)
def test_chunk_is_its_range_at_the_high_watermark(db, kind, write, point):
    racing.create(db, "t", kind)
    chunk = Chunk(1, *KEYS[kind][2])
    before = in_range(db, chunk)
    rows, copied = db.read("t", chunk, RacingSource(db, {point: racing.writes("t", kind)[write]}))
    after = in_range(db, chunk)
    assert before != after
    assert contents(rows) == (before if point == "after_high" else after)
    assert (copied.low < copied.high) == (point in ("after_low", "before_select", "before_high"))
    assert copied.replay_after == copied.high
    assert set(rows["_cdc_position"].to_pylist()) == {copied.high.sortable}


def test_window_may_span_a_rotation(db):
    racing.create(db, "t", "integer")
    script = "UPDATE t SET v = 0 WHERE k = 1; FLUSH BINARY LOGS; DELETE FROM t WHERE k = 2; FLUSH BINARY LOGS"
    rows, copied = db.read("t", source=RacingSource(db, {"before_high": script}))
    assert db.differences("t", rows) == []
    assert copied.replay_after == copied.high
    assert copied.high.major == copied.low.major + 2


@pytest.mark.parametrize("why", ["backfill off", "window too large", "chunk too large", "ddl", "cascade", "purged"])
def test_window_that_is_not_backfilled_is_left_to_the_stream(db, monkeypatch, why):
    racing.create(db, "t", "integer")
    write = "UPDATE t SET v = 0"

    def write_and_purge():
        db.sql(f"{write}; FLUSH BINARY LOGS")
        newest = db.sql("SHOW BINARY LOGS")[-1][0]
        wait_for(lambda: len(db.sql(f"PURGE BINARY LOGS TO '{newest}'; SHOW BINARY LOGS")) == 1)

    actions = {
        "ddl": f"{write}; ALTER TABLE t ADD x INT",
        "cascade": f"{write}; DELETE FROM parent WHERE id = 99",
        "purged": write_and_purge,
    }
    if why == "cascade":
        if not servers.has("silent-cascades"):
            pytest.skip("this server logs them")
        db.fill("parent", 99)
        db.sql(
            "INSERT INTO parent VALUES (0, 0); "
            "ALTER TABLE t ADD FOREIGN KEY (v) REFERENCES parent (id) ON DELETE CASCADE"
        )
    if why == "window too large":
        monkeypatch.setattr(backfill, "WINDOW_BYTES", 10)
    if why == "chunk too large":
        monkeypatch.setattr(chunk_reader, "MAX_BUFFERED_BYTES", 10)
    source = RacingSource(db, {"before_high": actions.get(why, write)})
    rows, copied = db.read("t", source=source, backfill=why != "backfill off")
    assert copied.replay_after == copied.low < copied.high
    assert copied.rows == rows.num_rows == 24
    assert 0 not in rows["v"].to_pylist()


def test_column_added_before_the_low_watermark_is_noticed(db):
    racing.create(db, "t", "integer")
    with pytest.raises(TableError, match="changed during its copy"):
        db.read("t", source=RacingSource(db, {"before_low": "ALTER TABLE t ADD extra INT"}))


@pytest.fixture(params=["gtids on", "gtids off"])
def slow_commits(request, mysql):
    """A commit stays in the binlog, unseen by readers, for a second."""
    if request.param == "gtids on" and not servers.has("gtids"):
        pytest.skip("this server has no GTIDs")
    turned = request.param == "gtids off" and servers.has("gtids")
    modes = ["ON", "ON_PERMISSIVE", "OFF_PERMISSIVE", "OFF"] if turned else []

    def change(delay, steps):
        mysql.sql(
            "".join(f"SET GLOBAL gtid_mode = {mode}; " for mode in steps)
            + f"SET GLOBAL binlog_group_commit_sync_delay = {delay}"
        )

    yield lambda: change(1_000_000, modes)
    change(0, modes[::-1])


def read_while_a_commit_is_logged_but_unseen(db, begin_slow_commits):
    racing.create(db, "t", "integer")
    begin_slow_commits()
    writer, start = threading.Thread(target=db.sql, args=["INSERT INTO t VALUES (99, 99)"]), db.position()

    def log_a_commit():
        writer.start()
        wait_for(lambda: db.position() > start)

    rows, copied = db.read("t", source=RacingSource(db, {"before_low": log_a_commit}))
    writer.join()
    assert copied.replay_after == db.position()  # so the stream will never bring the row
    return rows


@pytest.mark.needs("mysql")
def test_commit_before_the_low_watermark_is_waited_for(db, slow_commits):
    assert db.differences("t", read_while_a_commit_is_logged_but_unseen(db, slow_commits)) == []


@pytest.mark.needs("mysql")
@pytest.mark.parametrize("slow_commits", ["gtids off"], indirect=True)
def test_performance_schema_serves_a_server_that_is_always_committing(db, slow_commits):
    with db.server.connect() as connection, connection.cursor() as cursor:

        def begin():
            slow_commits()
            cursor.execute("SET gtid_next = 'ANONYMOUS'")  # the server counts that as a commit under way

        assert db.differences("t", read_while_a_commit_is_logged_but_unseen(db, begin)) == []
        assert db.sql("SHOW GLOBAL STATUS LIKE 'Ongoing_anonymous_transaction_count'")[0][1] == "1"
        cursor.execute("ROLLBACK")


def test_under_many_writers_every_logged_commit_is_seen_after_the_wait(db):
    db.sql("CREATE TABLE t (id INT AUTO_INCREMENT PRIMARY KEY)")
    start, done, samples = db.position(), threading.Event(), []

    def write():
        with db.server.connect(db.name) as connection, connection.cursor() as cursor:
            while not done.is_set():
                cursor.execute("INSERT INTO t VALUES ()")

    with ThreadPoolExecutor(6) as pool, db.source.connect() as session, db.server.connect(db.name) as connection:
        writers, cursor = [pool.submit(write) for _ in range(6)], connection.cursor()
        try:
            for _ in range(150):
                low = session.position()
                assert session.wait_until_visible()
                cursor.execute("SELECT COUNT(*) FROM t")
                samples.append((low.minor, cursor.fetchone()[0]))
        finally:
            done.set()
    assert [writer.result() for writer in writers] == [None] * 6
    logged = db.logged(start)["_cdc_offset"].to_pylist()
    assert [(low, seen) for low, seen in samples if seen < bisect_left(logged, low)] == []


def test_xa_transaction_is_backfilled_where_it_commits(db):
    racing.create(db, "t", "integer")
    script = "XA START 'a'; UPDATE t SET v = 0; XA END 'a'; XA PREPARE 'a'; XA COMMIT 'a'"
    rows, copied = db.read("t", source=RacingSource(db, {"before_high": script}))
    assert (db.differences("t", rows), copied.replay_after) == ([], copied.high)


@pytest.mark.needs("mariadb")
@pytest.mark.parametrize("rotated", [False, True])
def test_xa_commit_that_stalls_is_waited_for_and_one_that_is_undecided_is_not(db, monkeypatch, rotated):
    racing.create(db, "t", "integer")
    for xid, key in (("'stalls', 'é', 7", 99), ("'undecided'", 98)):
        db.sql(f"XA START {xid}; INSERT INTO t VALUES ({key}, 0); XA END {xid}; XA PREPARE {xid}")
    db.sql("FLUSH BINARY LOGS" if rotated else "DO 0")
    assert db.differences("t", db.read("t")[0]) == []
    # Semi-synchronous replication holds the commit between the binlog and InnoDB. It holds back the snapshots'
    # position too, which a stall within InnoDB does not.
    monkeypatch.setattr(visibility, "wait_until_visible", lambda _: True)
    semi = "GLOBAL rpl_semi_sync_master"
    db.sql(f"SET {semi}_wait_point = AFTER_SYNC, {semi}_timeout = 3000, {semi}_enabled = ON")
    writer, start = threading.Thread(target=db.sql, args=["XA COMMIT 'stalls', 'é', 7"]), db.position()
    try:
        writer.start()
        wait_for(lambda: db.position() > start)
        rows, copied = db.read("t")
        writer.join()
        assert (copied.replay_after, db.differences("t", rows)) == (db.position(), [])
    finally:
        db.sql(f"SET {semi}_enabled = OFF; XA ROLLBACK 'undecided'")


@pytest.mark.parametrize("engine", ["InnoDB", "MyISAM"])
@pytest.mark.parametrize("point", POINTS)
def test_table_with_no_key_is_exactly_itself_at_its_watermark(db, point, engine):
    db.sql(f"CREATE TABLE t (v INT) ENGINE = {engine}; INSERT INTO t VALUES (1), (1)")
    writes = ["INSERT INTO t VALUES (1)"] * 2  # so the first tries fail
    rows, copied = db.read("t", source=RacingSource(db, {point: lambda: writes and db.sql(writes.pop())}))
    later = sum(len(changes.rows) for segment in db.segments(copied.replay_after) for changes in segment.changes)
    assert len(rows) + later == db.sql("SELECT COUNT(*) FROM t")[0][0] > 2


def test_table_with_no_key_and_no_quiet_moment_stops(db, monkeypatch):
    db.sql("CREATE TABLE t (v INT)")
    monkeypatch.setattr(chunk_reader, "QUIET_SECONDS", 0.3)
    with pytest.raises(TableError, match="nothing writes to it"):
        db.read("t", source=RacingSource(db, {"before_high": "INSERT INTO t VALUES (1)"}))


@pytest.mark.needs("mysql")
def test_that_commit_is_lost_without_the_wait(db, slow_commits, monkeypatch):
    """Shows that the test above has hold of the race."""
    monkeypatch.setattr(visibility, "wait_until_visible", lambda _: True)
    assert db.differences("t", read_while_a_commit_is_logged_but_unseen(db, slow_commits)) == ["t: lacks (99, 99)"]


def test_nothing_is_read_if_the_wait_never_ends(db, monkeypatch):
    racing.create(db, "t", "integer")
    monkeypatch.setattr(visibility, "wait_until_visible", lambda _: False)
    with pytest.raises(TransientError, match="did not become visible"):
        db.read("t")
