"""A chunk is exactly its range at its high watermark, wherever a write falls."""

import threading

import pytest

from lakeflow_cdc.model.chunks import Chunk
from lakeflow_cdc.model.errors import TableError, TransientError
from lakeflow_cdc.snapshot import fold, reading
from lakeflow_cdc.sources.mysql import visibility
from tests.support import racing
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
    assert copied.high.file == copied.low.file + 2


@pytest.mark.parametrize("why", ["backfill off", "window too large", "chunk too large", "ddl", "xa", "purged"])
def test_window_that_is_not_folded_is_left_to_the_stream(db, monkeypatch, why):
    racing.create(db, "t", "integer")
    write = "UPDATE t SET v = 0"

    def write_and_purge():
        db.sql(f"{write}; FLUSH BINARY LOGS")
        newest = db.sql("SHOW BINARY LOGS")[-1][0]
        wait_for(lambda: len(db.sql(f"PURGE BINARY LOGS TO '{newest}'; SHOW BINARY LOGS")) == 1)

    actions = {
        "ddl": f"{write}; ALTER TABLE t COMMENT 'changed'",
        "xa": f"XA START 'a'; {write}; XA END 'a'; XA PREPARE 'a'; XA COMMIT 'a'",
        "purged": write_and_purge,
    }
    if why == "window too large":
        monkeypatch.setattr(fold, "WINDOW_BYTES", 10)
    if why == "chunk too large":
        monkeypatch.setattr(reading, "HELD_BYTES", 10)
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
    modes = ["ON_PERMISSIVE", "OFF_PERMISSIVE", "OFF"] if request.param == "gtids off" else []
    yield lambda: mysql.sql(
        "".join(f"SET GLOBAL gtid_mode = {mode}; " for mode in modes)
        + "SET GLOBAL binlog_group_commit_sync_delay = 1000000"
    )
    back = [*modes[-2::-1], "ON"]
    mysql.sql(
        "SET GLOBAL binlog_group_commit_sync_delay = 0" + "".join(f"; SET GLOBAL gtid_mode = {mode}" for mode in back)
    )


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


def test_commit_before_the_low_watermark_is_waited_for(db, slow_commits):
    assert db.differences("t", read_while_a_commit_is_logged_but_unseen(db, slow_commits)) == []


def test_that_commit_is_lost_without_the_wait(db, slow_commits, monkeypatch):
    """Shows that the test above has hold of the race."""
    monkeypatch.setattr(visibility, "wait_until_visible", lambda _: True)
    assert db.differences("t", read_while_a_commit_is_logged_but_unseen(db, slow_commits)) == ["t: lacks (99, 99)"]


def test_nothing_is_read_if_the_wait_never_ends(db, monkeypatch):
    racing.create(db, "t", "integer")
    monkeypatch.setattr(visibility, "wait_until_visible", lambda _: False)
    with pytest.raises(TransientError, match="did not become visible"):
        db.read("t")
