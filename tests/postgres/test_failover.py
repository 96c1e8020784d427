"""Restarts, crashes, restores and failovers, each on a server of its own."""

from contextlib import closing

import pytest

from lakeflow_cdc.capture import job as capture_job
from lakeflow_cdc.model.errors import TransientError
from lakeflow_cdc.sources.postgres.client.connection import connect
from lakeflow_cdc.sources.postgres.position import lsn
from lakeflow_cdc.sources.postgres.position.continuity import last_commit_before
from lakeflow_cdc.telemetry import outages
from tests.support.crashes import crash_at
from tests.support.pipelines import wait_for
from tests.support.postgres import servers
from tests.support.postgres.clusters import base_backup, standby_of
from tests.support.postgres.schema import PostgresSchema
from tests.support.postgres.slots import catch_up, copies, of_slot, when_idle

pytestmark = pytest.mark.slow
needs_17 = pytest.mark.skipif(int(servers.TEST_VERSION.split(".")[0]) < 17, reason="slots are synchronised from 17 on")


@pytest.fixture
def cluster(postgres):
    with base_backup(postgres) as cluster:
        cluster.start()
        yield cluster


@pytest.fixture
def db(cluster):
    db = PostgresSchema.create(cluster.server, "shop")
    db.fill("t", 5)
    db.fill("u", 5)
    return db


@pytest.fixture
def live(rig):
    rig.pipeline().run(once=True)
    return rig


def write(db, value):
    db.sql(f"UPDATE t SET v = {value} WHERE id % 2 = 0; INSERT INTO t VALUES ({100 + value}, 0)")


def pass_checkpoint(rig):
    """Write WAL that has no change of any table."""
    rig.db.sql("SELECT pg_logical_emit_message(true, 'test', repeat('x', 500000))", user="postgres")
    assert lsn.lsn_of(rig.db.position()) > lsn.lsn_of(rig.topic.positions().cursor.position)


def fail_over(db, primary, standby):
    primary.stop()
    standby.promote()
    db.server, db.keys["host"] = standby.server, [primary.address, standby.address]


def synchronise(rig, primary, standby):
    """The standby keeps its copy of the slot only once the slot needs nothing that the standby may have removed."""

    def is_kept():
        primary.admin("CHECKPOINT")
        rig.pipeline().capture(once=True)
        standby.wait_for_replay(primary)
        standby.admin("SELECT pg_sync_replication_slots()")
        return standby.admin("SELECT slot_name FROM pg_replication_slots WHERE NOT temporary") == [(rig.db.slot,)]

    wait_for(is_kept, 60)


def test_restart_needs_no_copy(live, db, cluster):
    write(db, 1)
    catch_up(live)
    write(db, 2)
    cluster.start()
    write(db, 3)
    catch_up(live)
    assert copies(live) == {"t": 1, "u": 1}
    assert live.topic.positions().epoch.number == 0


def test_crash_that_moves_the_slot_back_needs_no_copy(live, db, cluster):
    for value in (1, 2):
        write(db, value)
        catch_up(live)
    confirmed = of_slot(db, "confirmed_flush_lsn")
    with cluster.losing_asynchronous_commits():
        pass
    assert of_slot(db, f"confirmed_flush_lsn < '{confirmed}'")
    write(db, 3)
    live.pipeline().run(once=True)
    assert copies(live) == {"t": 1, "u": 1}


def test_last_commit_is_found_in_a_database_with_no_encoding(db, cluster):
    cluster.admin("CREATE DATABASE bytes OWNER app ENCODING SQL_ASCII TEMPLATE template0")
    cluster.server.sql("CREATE SCHEMA shop CREATE TABLE t (a TEXT PRIMARY KEY)", dbname="bytes")
    db.keys["database"] = "bytes"
    db.source.beginning()
    cluster.server.sql("INSERT INTO shop.t VALUES (E'\\xff')", dbname="bytes")
    with closing(connect(db.config)) as connection:
        assert last_commit_before(connection, db.config, lsn.wal_end(connection)[1])
        assert connection.value("SHOW client_encoding") == "UTF8"


def test_restart_inside_a_large_transaction_needs_no_copy(rig, db, cluster):
    db.sql("CREATE TABLE big (id INT PRIMARY KEY, a TEXT)")
    rig.pipeline().run(once=True)
    db.sql("INSERT INTO big SELECT n, repeat('x', 1500) FROM generate_series(1, 14000) n")
    with crash_at("capture.committed", when=lambda checkpoint: checkpoint.cursor.delivered):
        rig.pipeline().capture(once=True)
    cluster.start()
    catch_up(rig)
    assert copies(rig) == {"t": 1, "u": 1, "big": 1}


def test_crash_voids_just_the_copy_that_has_read_a_lost_commit(live, db, cluster):
    live.pipeline().resnapshot("shop.u")
    live.pipeline().apply(once=True)
    with cluster.losing_asynchronous_commits():
        db.sql("SET synchronous_commit = off; UPDATE u SET v = 9")
        live.pipeline().snapshot()
        assert (live.copy("u").number, live.copy("u").finished) == (2, True)
    assert db.sql("SELECT max(v) FROM u") == [(0,)]
    write(db, 1)
    pass_checkpoint(live)
    catch_up(live)
    assert copies(live) == {"t": 1, "u": 3}


def test_invalidated_slot_is_replaced(live, db, cluster, caplog):
    cluster.start("--max_slot_wal_keep_size=1MB")
    for value in (1, 2, 3):
        write(db, value)
        cluster.admin("SELECT pg_switch_wal()")
    when_idle(db, "CHECKPOINT")
    assert of_slot(db, "wal_status") == "lost"
    catch_up(live)
    assert "has invalidated the slot" in caplog.text
    assert copies(live) == {"t": 2, "u": 2}


@pytest.mark.parametrize("afterwards", ["nothing", "other changes", "no changes", "a crash at the new slot"])
def test_cold_restore_is_noticed_though_it_has_the_slot(live, db, cluster, afterwards, caplog):
    cluster.back_up()
    write(db, 1)
    db.sql("SELECT pg_logical_emit_message(true, 'test', repeat('x', 100000))", user="postgres")
    catch_up(live)
    cluster.restore()
    if afterwards == "other changes":
        write(db, 2)
    if afterwards == "a crash at the new slot":  # which then lies between the lost commit and the checkpoint
        db.sql("SELECT pg_logical_emit_message(true, 'test', repeat('x', 50000))", user="postgres")
        with crash_at("slot.ready"):
            live.pipeline().capture(once=True)
    if afterwards != "nothing":
        pass_checkpoint(live)
    catch_up(live)
    assert "has been restored from a backup" in caplog.text
    assert copies(live) == {"t": 2, "u": 2}


def test_point_in_time_restore_is_noticed(live, db, cluster, caplog):
    with base_backup(cluster.server) as restored:
        write(db, 1)
        catch_up(live)
        cluster.stop()
        (restored.server.data / "recovery.signal").touch(0o644)
        restored.start("--restore_command=false", "--recovery_target=immediate", "--recovery_target_action=promote")
        wait_for(lambda: restored.admin("SELECT pg_is_in_recovery()") == [(False,)])
        db.server = restored.server
        write(db, 2)
        restored.admin("SELECT pg_switch_wal()")  # as the backup has made the earlier server do
        pass_checkpoint(live)
        catch_up(live)
        assert "lacks WAL that capture has read" in caplog.text
        assert copies(live) == {"t": 2, "u": 2}


def test_failover_without_the_slot_costs_one_copy(live, db, cluster, caplog):
    with standby_of(cluster) as standby:
        write(db, 1)
        catch_up(live)
        write(db, 2)
        standby.wait_for_replay(cluster)
        fail_over(db, cluster, standby)
        write(db, 3)
        catch_up(live)
        assert "has no slot" in caplog.text
        assert copies(live) == {"t": 2, "u": 2}


@needs_17
def test_failover_with_a_synchronised_slot_needs_no_copy(rig, db, cluster):
    with standby_of(cluster) as standby:
        rig.pipeline().run(once=True)
        synchronise(rig, cluster, standby)
        write(db, 1)
        catch_up(rig)
        before = rig.topic.positions().epoch
        write(db, 2)
        standby.wait_for_replay(cluster)
        fail_over(db, cluster, standby)
        write(db, 3)
        cluster.start()  # The old primary answers again, and is the first host.
        catch_up(rig)
        assert copies(rig) == {"t": 1, "u": 1}
        after = rig.topic.positions().epoch
        assert (after.number, after.timeline, after.host) == (1, before.timeline, standby.address)


@needs_17
def test_failover_to_a_standby_behind_the_checkpoint_costs_one_copy(rig, db, cluster, caplog):
    with standby_of(cluster) as standby:
        rig.pipeline().run(once=True)
        synchronise(rig, cluster, standby)
        standby.promote()
        write(db, 1)
        catch_up(rig)
        cluster.stop()
        db.server = standby.server
        pass_checkpoint(rig)
        catch_up(rig)
        assert "lacks WAL that capture has read" in caplog.text
        assert copies(rig) == {"t": 2, "u": 2}


def test_another_server_gets_a_slot_only_once_the_earlier_one_stays_away(live, db, monkeypatch):
    monkeypatch.setattr(outages, "OUTAGE_TIMEOUT_SECONDS", -1)
    with servers.start() as other:
        db.server = other
        other.sql("CREATE SCHEMA shop")
        db.fill("t", 2)
        db.fill("u", 7)
        with pytest.raises(TransientError, match="is another server"):
            live.pipeline().capture(once=True)
        assert db.source.holdings() == []
        monkeypatch.setattr(capture_job, "BREAK_TIMEOUT_SECONDS", 0)
        catch_up(live)
        assert copies(live) == {"t": 2, "u": 2}
