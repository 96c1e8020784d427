"""A table that is new to the stream, or has just changed, is copied only once capture has taken it in."""

import logging

import pytest

from lakeflow_cdc.snapshot.begin import waits
from lakeflow_cdc.sources.postgres.stream import reader
from tests.support.copies import counted_copies
from tests.support.pipelines import started, wait_for


@pytest.fixture
def copies():
    with counted_copies() as counts:
        yield counts


@pytest.fixture
def live(rig, db):
    db.fill("old", 3)
    rig.pipeline().run(once=True)
    return rig


def warnings(caplog):
    """Those about a table."""
    messages = (record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING)
    return [message for message in messages if message.startswith("db_")]


def test_one_run_takes_a_new_table_in_quietly(copies, live, db, caplog):
    db.fill("t", 25)
    live.pipeline().run(once=True)
    assert (live.differences(), copies["t"], warnings(caplog)) == ([], 1, [])


@pytest.mark.parametrize(
    "ddl",
    [
        "ALTER TABLE old ALTER v TYPE bigint USING v + 1",
        "CREATE TABLE n (id int PRIMARY KEY, w text); INSERT INTO n VALUES (1, 'a'); "
        "DROP TABLE old; ALTER TABLE n RENAME TO old",
    ],
    ids=["rewritten", "swapped"],
)
@pytest.mark.slow
def test_one_run_copies_a_table_again(copies, live, db, ddl):
    db.sql(ddl)
    live.pipeline().run(once=True)
    assert (live.differences(), copies["old"]) == ([], 2)


@pytest.mark.slow
def test_first_copy_waits_for_ddl_that_capture_has_not_passed(rig, db, caplog, copies):
    db.fill("t", 3)
    rig.pipeline().capture(once=True)
    db.sql("ALTER TABLE t RENAME v TO w; UPDATE t SET w = 1")
    rig.pipeline().run(once=True)
    assert (rig.differences(), copies["t"], warnings(caplog)) == ([], 1, [])


def test_snapshot_alone_ends_and_says_what_to_do(copies, live, db, caplog):
    db.fill("t", 3)
    live.pipeline().snapshot()
    assert live.status("t").state == "stopped"
    assert "Run `capture`" in live.status("t").reason
    assert "Run `capture`" in warnings(caplog)[0]
    live.pipeline().capture(once=True)
    live.pipeline().snapshot()
    assert live.copy("t").finished
    live.pipeline().run(once=True)
    assert (live.differences(), copies["t"]) == ([], 1)


@pytest.mark.slow
def test_snapshot_waits_for_a_capture_that_runs(live, db, caplog):
    with started(live.pipeline(), "capture"):
        db.sql("UPDATE old SET v = 1")
        written = db.position()
        wait_for(lambda: live.topic.positions().checkpoint.after >= written)
        db.fill("t", 3)
        live.pipeline().snapshot()
    assert (live.copy("t").finished, warnings(caplog)) == (True, [])


@pytest.mark.slow
def test_table_that_is_added_while_a_transaction_is_open(rig, db, monkeypatch, copies):
    """The stream lacks what that transaction wrote before the table was published, and a copy cannot see it yet."""
    monkeypatch.setattr(waits, "QUIET_SECONDS", 0.5)
    db.fill("old", 3)
    db.fill("t", 3)
    rig.pipeline(sources={"main": db.settings | {"exclude": "*.t"}}).run(once=True)
    with db.connect() as writer:
        writer.execute("BEGIN; INSERT INTO t VALUES (98, 0)")
        with rig.running() as until:
            until(lambda: any(table.state == "stopped" for table in rig.pipeline().status().tables))
            assert "older transactions" in rig.status("t").reason
            db.sql("UPDATE old SET v = 1")
            assert rig.catches_up(until, "old")
            writer.execute("INSERT INTO t VALUES (99, 0); COMMIT")
            assert rig.catches_up(until)
    assert copies["t"] == 1


@pytest.mark.slow
def test_one_run_ends_although_the_transaction_does_not(copies, live, db, monkeypatch):
    monkeypatch.setattr(reader, "SETTLE_SECONDS", 0.2)
    db.fill("t", 3)
    with db.connect() as writer:
        writer.execute("BEGIN; INSERT INTO t VALUES (98, 0)")
        db.sql("UPDATE old SET v = 1")
        live.pipeline().run(once=True)
        assert (live.status("t").state, live.differences("old")) == ("stopped", [])
        writer.execute("COMMIT")
    live.pipeline().run(once=True)
    assert (live.differences(), copies["t"]) == ([], 1)


@pytest.mark.slow
def test_table_that_cannot_be_replicated_is_refused_at_once(live, db):
    db.fill("t", 3, "v int", "n")
    live.pipeline().snapshot()
    assert "REPLICA IDENTITY FULL" in live.status("t").reason
    db.sql("ALTER TABLE t REPLICA IDENTITY FULL")
    live.pipeline().run(once=True)
    assert live.differences() == []


@pytest.mark.slow
def test_start_latest_reads_only_a_table_that_capture_took_in_later(rig, db, copies):
    db.keys["start"] = "latest"
    db.fill("old", 3)
    rig.pipeline().capture(once=True)
    db.fill("t", 3)
    db.sql("INSERT INTO old VALUES (9, 9)")
    rig.pipeline().capture(once=True)
    rig.pipeline().run(once=True)
    assert (rig.rows("old", "id"), rig.differences("t"), copies) == ([(9,)], [], {"old": 1, "t": 1})
