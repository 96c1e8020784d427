"""A primary and its replica, each behind a proxy that stands for its address."""

import shutil
from dataclasses import dataclass

import pytest

from lakeflow_cdc.capture import job as capture_job
from tests.support import servers
from tests.support.crashes import crash_at
from tests.support.database import Database
from tests.support.pipelines import Rig, wait_for
from tests.support.proxies import Proxy

pytestmark = [pytest.mark.needs("gtids"), pytest.mark.slow]


@dataclass
class Pair:
    primary: Database
    replica: Database
    first: Proxy
    second: Proxy
    rig: Rig  # which judges by the replica

    def settings(self, *proxies):
        hosts = [f"127.0.0.1:{proxy.port}" for proxy in proxies]
        rule = {"match": "*.t", "target": ["d.t", {"target": "d.changes", "mode": "append"}]}
        return {"sources": {"main": self.primary.settings | {"host": hosts}}, "rules": [rule]}

    def write(self, script):
        self.primary.sql(script)
        [(executed,)] = self.primary.sql("SELECT @@gtid_executed")
        wait_for(lambda: self.replica.sql(f"SELECT WAIT_FOR_EXECUTED_GTID_SET('{executed}', 1)") == [(0,)])

    def lose_primary(self):
        self.first.refuses = True
        self.first.drop()
        self.replica.sql("STOP REPLICA")

    def outcome(self, status):
        assert self.replica.differences("t", self.rig.landed("t")) == []
        return {(table.state, table.copies) for table in status.tables}


@pytest.fixture
def pair(db, broker, spark, tmp_path, monkeypatch):
    monkeypatch.setattr(capture_job, "BREAK_TIMEOUT_SECONDS", 1)
    with (
        servers.start(tmp_path / "primary") as primary,
        servers.start(tmp_path / "replica", more=["--server-id=2"]) as replica,
        Proxy(primary.port) as first,
        Proxy(replica.port) as second,
    ):
        replica.sql(
            f"SET sql_log_bin = 0; ALTER USER cdc IDENTIFIED BY '{primary.password}'; FLUSH LOCAL BINARY LOGS; "
            f"CHANGE REPLICATION SOURCE TO SOURCE_HOST = '127.0.0.1', SOURCE_PORT = {primary.port}, "
            f"SOURCE_USER = 'cdc', SOURCE_PASSWORD = '{primary.password}', GET_SOURCE_PUBLIC_KEY = 1, "
            "SOURCE_AUTO_POSITION = 1; START REPLICA"
        )
        written, read = Database.create(primary, "d"), Database(replica, "d")
        written.fill("t", 40)
        yield Pair(written, read, first, second, Rig(read, broker, spark, tmp_path, "iceberg", name=db.name))


@pytest.mark.parametrize("address", ["the same", "the next", "the next, while the former primary still answers"])
def test_capture_goes_on_from_a_promoted_replica(pair, address):
    pipeline = pair.rig.pipeline(**pair.settings(pair.first, *[pair.second] * (address != "the same")))
    pipeline.run(once=True)
    pair.write("UPDATE t SET v = 1 WHERE id = 1; SET gtid_next = 'AUTOMATIC:tag'; UPDATE t SET v = 2 WHERE id = 1")
    pipeline.capture(once=True)
    pair.write("UPDATE t SET v = 3 WHERE id = 1; ALTER TABLE t ADD x INT")
    pair.lose_primary()
    if address == "the same":
        pair.first.upstream = pair.second.upstream
    pair.first.refuses = address == "the next"
    pair.replica.sql("UPDATE t SET v = 4 WHERE id = 1")
    assert pair.outcome(pipeline.run(once=True)) == {("live", 1)}
    changes = pair.rig.landed("changes").sort_by("_cdc_position").to_pylist()
    assert [(row["v"], row["_cdc_position"][:3]) for row in changes if row["id"] == 1] == [
        (n, f"00{n // 3}") for n in range(5)
    ]
    assert pipeline.verify().ok


@pytest.mark.parametrize(("captured", "copies"), [(True, 1), (False, 2)])
def test_failover_in_the_middle_of_a_copy(pair, captured, copies):
    pipeline = pair.rig.pipeline(**pair.settings(pair.first, pair.second) | {"rules": []})
    pipeline.capture(once=True)
    pair.write("UPDATE t SET v = 1")
    with crash_at("snapshot.recorded"):
        pipeline.snapshot()
    if captured:
        pipeline.capture(once=True)
    pair.lose_primary()
    pair.replica.sql("UPDATE t SET v = 2 WHERE id IN (1, 40)")
    assert pair.outcome(pipeline.run(once=True)) == {("live", copies)}


@pytest.mark.parametrize("history", ["lagging replica", "reset binlog"])
def test_server_with_another_history_costs_a_copy(pair, history):
    pipeline = pair.rig.pipeline(**pair.settings(pair.first, pair.second))
    pair.write("DO 0")
    pair.replica.sql("STOP REPLICA")
    pipeline.run(once=True)
    pair.primary.sql("UPDATE t SET v = 1")
    pipeline.run(once=True)
    if history == "lagging replica":
        pair.lose_primary()
    else:
        pair.primary.sql("UPDATE t SET v = 0; RESET BINARY LOGS AND GTIDS; " + "UPDATE t SET v = 1 - v; " * 20)
    assert pair.outcome(pipeline.run(once=True)) == {("live", 2)}
    changes = pair.rig.landed("changes").sort_by("_cdc_position").to_pylist()
    assert [row["v"] for row in changes if row["id"] == 1] == [0, 1, 0]


@pytest.mark.parametrize("primary", ["lost", "made read-only"])
def test_running_pipeline_follows_a_failover_under_writes(pair, primary):
    pair.rig.usual = pair.settings(pair.first, pair.second)
    with pair.rig.running() as until:
        for value, db in enumerate([pair.primary, pair.primary, pair.replica, pair.replica], 1):
            (pair.write if db is pair.primary else db.sql)(f"UPDATE t SET v = {value}")
            if value == 2 and primary == "lost":
                pair.lose_primary()
            elif value == 2:
                pair.primary.sql("SET GLOBAL super_read_only = ON")
                pair.replica.sql("STOP REPLICA; RESET REPLICA ALL")
            else:
                until(
                    lambda value=value: (
                        pair.rig.target("changes").exists() and (value,) in pair.rig.rows("changes", "v")
                    )
                )
        until(lambda: set(pair.rig.rows("t", "v")) == {(4,)})
        causes = [problem.cause for problem in pair.rig.pipeline().check().problems]
        assert any("failover to 127.0.0.1" in cause for cause in causes) == (primary == "lost")
    assert pair.outcome(pair.rig.pipeline().status()) == {("live", 1)}
    assert [v for key, v in pair.rig.rows("changes", "id", "v") if key == 1 and v > 1] == [2, 3, 4]


@pytest.mark.parametrize("undone", ["what capture had read", "only what a copy had read"])
def test_restart_costs_nothing_and_a_restored_backup_costs_a_copy(db, broker, spark, tmp_path, undone):
    folder, backup = tmp_path / "server", tmp_path / "backup"
    with servers.start(folder) as server:
        private_db = Database.create(server, "d")
        private_db.fill("t", 3)
        rig = Rig(private_db, broker, spark, tmp_path, "iceberg", name=db.name)
        rig.pipeline().run(once=True)
    shutil.copytree(folder / "data", backup)
    with servers.again(folder) as private_db.server:
        private_db.sql("UPDATE t SET v = 1 WHERE id = 1")
        if undone == "what capture had read":
            assert (rig.pipeline().run(once=True).tables[0].copies, rig.differences()) == (1, [])
        else:
            rig.pipeline().resnapshot("d.t")
            rig.pipeline().snapshot()
    shutil.rmtree(folder / "data")
    backup.rename(folder / "data")
    with servers.again(folder) as private_db.server:
        private_db.sql(
            "UPDATE t SET v = 1 WHERE id = 2; UPDATE t SET v = 1 WHERE id = 3"
        )  # at the same offsets, and past them
        rig.pipeline().run(once=True)
        assert ("another history" in rig.copy("t").recopy_history.reason, rig.differences()) == (True, [])
