"""The replication connection, against real servers."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import pytest

from lakeflow_cdc.model.errors import TableError, TransientError
from lakeflow_cdc.model.log.segment import SEQUENCE
from lakeflow_cdc.sources.postgres.position.lsn import boundary
from lakeflow_cdc.sources.postgres.stream import gathering as gathering_module
from lakeflow_cdc.sources.postgres.stream import wire
from lakeflow_cdc.sources.postgres.stream.wire import ReplicationStream
from lakeflow_cdc.waiting import wait_until
from tests.support.postgres import servers
from tests.support.postgres.schema import PostgresSchema
from tests.support.postgres.streams import decoded, described, flushed, gathering, make_slot, read, slot_state, until

# More than the sockets between the server and capture hold.
BACKLOG = "INSERT INTO t SELECT n, repeat('x', 1000000) FROM generate_series(1, 60) n"


@pytest.fixture
def start(db):
    db.sql("CREATE TABLE t (id INT PRIMARY KEY, v TEXT)")
    return make_slot(db)


def fails(gatherer, match):
    with pytest.raises(TransientError, match=match):
        until(gatherer, 2**63)


def test_an_idle_stream_learns_the_servers_position_unasked(db, start, monkeypatch):
    monkeypatch.setattr(wire, "STATUS_SECONDS", 3600)
    with gathering(db, start) as (stream, gatherer):
        for number in range(2):
            db.sql(f"CREATE TABLE other_{number} AS SELECT 1")
            end = flushed(db)
            assert until(gatherer, end) == []
            stream.confirm(boundary(end))
            assert wait_until(lambda end=end: slot_state(db)[0] == boundary(end), every=0.01, timeout=10)


def test_close_hands_over_the_confirmation_and_frees_the_slot_under_a_backlog(db, start):
    db.sql("INSERT INTO t VALUES (0)")
    confirmed = boundary(flushed(db))
    db.sql(BACKLOG)
    with gathering(db, start) as (stream, _):
        assert wait_until(lambda: stream.receive(0.05).is_full, every=0, timeout=30)
        stream.confirm(confirmed)
    assert slot_state(db) == (confirmed, None)
    stream.confirm(flushed(db))
    stream.close()
    assert slot_state(db) == (confirmed, None)


def test_a_slot_in_use_is_waited_for_and_then_names_its_process(db, start, monkeypatch):
    with gathering(db, start) as (first, _):
        with monkeypatch.context() as patch:
            patch.setattr(wire, "IN_USE_SECONDS", 0.2)
            with pytest.raises(TransientError, match=f"PID {slot_state(db)[1]}.*Stop that process"):
                ReplicationStream(db.config, None, start)
        threading.Timer(0.3, first.close).start()
        assert read(db, start) == []


def test_a_missing_slot_is_transient(db):
    with pytest.raises(TransientError, match="does not exist"):
        ReplicationStream(db.config, None, 8)


def test_a_missing_publication_is_transient(db, start):
    db.sql(f"DROP PUBLICATION {db.slot}")
    db.sql("INSERT INTO t VALUES (1)")
    with gathering(db, start) as (_, gatherer):
        fails(gatherer, f'publication "{db.slot}"')


def test_a_terminated_connection_is_transient(db, start):
    with gathering(db, start) as (_, gatherer):
        db.sql(f"SELECT pg_terminate_backend({slot_state(db)[1]})", user="postgres")
        fails(gatherer, "PostgreSQL at")


def test_a_silent_server_is_noticed(db, start, monkeypatch):
    monkeypatch.setattr(wire, "SILENCE_SECONDS", 0.6)
    monkeypatch.setattr(wire, "QUIET_SECONDS", 0.2)
    with gathering(db, start) as (_, gatherer):
        pid = slot_state(db)[1]
        is_idle = f"SELECT FROM pg_stat_activity WHERE pid = {pid} AND wait_event_type = 'Client'"
        while True:
            os.kill(pid, signal.SIGSTOP)
            if db.sql(is_idle, user="postgres"):
                break
            os.kill(pid, signal.SIGCONT)
        try:
            fails(gatherer, "has sent nothing")
        finally:
            os.kill(pid, signal.SIGCONT)


def test_a_server_that_is_silent_because_it_works_is_waited_for(db, start, monkeypatch):
    monkeypatch.setattr(wire, "SILENCE_SECONDS", 1.5)
    monkeypatch.setattr(wire, "QUIET_SECONDS", 0.2)
    db.sql("INSERT INTO t VALUES (1)")
    end = flushed(db)
    with db.connect(user="postgres") as holder:
        holder.execute("BEGIN; LOCK pg_publication")  # the server reads it to decode the row
        with gathering(db, start) as (_, gatherer):
            for _ in range(int(2.5 / gathering_module.LINGER_SECONDS)):
                assert not len(gatherer.next().batch)
            holder.execute("COMMIT")
            assert len(until(gatherer, end)) == 1


def test_a_publications_name_stays_text(db):
    db.keys["publication"] = f"""{db.name} O'Neil\\, "x"'"""
    db.fill("t", 0)
    start = make_slot(db)
    db.sql("INSERT INTO t VALUES (1)")
    assert decoded(read(db, start), described(db))["id"].to_pylist() == [1]


def test_a_large_transaction_is_resumed_after_any_part(db, start, monkeypatch):
    monkeypatch.setattr(gathering_module, "SEGMENT_BYTES", 100_000)
    monkeypatch.setattr(wire, "BLOCK_BYTES", 20_000)
    for keys in ("0, 0", "1, 5000", "5001, 5001"):
        db.sql(f"INSERT INTO t SELECT generate_series({keys})")
    table, stretches = described(db), read(db, start)
    rows = decoded(stretches, table)
    assert rows["id"].to_pylist() == list(range(5002))
    assert rows[SEQUENCE].to_pylist() == [2, *range(2, 10_001, 2), 2]
    part = [stretch for stretch in stretches if stretch.delivered][1]
    assert decoded(read(db, boundary(part.reached), part.delivered), table) == rows[1 + part.delivered :]


@pytest.fixture
def own_db(request):
    with servers.start(*getattr(request, "param", ())) as server:
        db = PostgresSchema.create(server, "own")
        db.sql("CREATE TABLE t (id INT PRIMARY KEY, v TEXT)")
        yield db


@pytest.mark.slow
def test_bad_bytes_in_a_database_with_no_encoding_do_not_end_the_stream(own_db):
    server = own_db.server
    server.sql("CREATE DATABASE raw OWNER app ENCODING SQL_ASCII TEMPLATE template0", user="postgres")
    own_db.keys["database"], own_db.sql = "raw", partial(server.sql, schema="own", dbname="raw")
    own_db.sql("CREATE SCHEMA own; CREATE TABLE t (id INT PRIMARY KEY, v TEXT)")
    start = make_slot(own_db)
    own_db.sql(r"INSERT INTO t VALUES (1, E'\xff')")
    stretches = read(own_db, start)
    with pytest.raises(TableError, match="not valid UTF-8"):
        decoded(stretches, described(own_db))


def shut_down(db):
    """A fast shutdown, which fails if it is held up."""
    db.server.run("pg_ctl", "stop", "-D", db.server.data, "-m", "fast", "-t", "25")


@pytest.mark.slow
def test_a_server_shuts_down_under_a_capture_that_reads(own_db, monkeypatch):
    monkeypatch.setattr(wire, "QUIET_SECONDS", 3600)
    monkeypatch.setattr(wire, "STATUS_SECONDS", 3600)
    with gathering(own_db, make_slot(own_db)) as (stream, gatherer):
        own_db.sql("INSERT INTO t VALUES (1)")
        stream.confirm(boundary(until(gatherer, flushed(own_db))[-1].reached))
        with ThreadPoolExecutor(1) as pool:
            stopping = pool.submit(shut_down, own_db)
            fails(gatherer, "to shut down")
            stopping.result()


@pytest.mark.slow
@pytest.mark.parametrize("own_db", [["--wal_sender_timeout=2s"]], indirect=True)
def test_a_blocked_capture_keeps_its_connection_but_lets_the_server_shut_down(own_db):
    with gathering(own_db, make_slot(own_db)) as (_, gatherer):
        own_db.sql(BACKLOG)
        outlived = "SELECT FROM pg_stat_replication WHERE reply_time > backend_start + '6 s'"
        assert wait_until(lambda: own_db.sql(outlived, user="postgres"), every=0.2, timeout=30)
        shut_down(own_db)
        fails(gatherer, "PostgreSQL at")


@pytest.mark.slow
@pytest.mark.parametrize("own_db", [["--max_slot_wal_keep_size=0"]], indirect=True)
def test_an_invalidated_slot_is_transient(own_db):
    start = make_slot(own_db)
    for number in range(3):
        own_db.sql(f"INSERT INTO t VALUES ({number}); SELECT pg_switch_wal(); CHECKPOINT", user="postgres")
    with pytest.raises(TransientError, match="slot"), closing(ReplicationStream(own_db.config, None, start)):
        pass
