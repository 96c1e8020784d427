"""`pause` holds a table, whatever it is doing, and `resume` lets it catch up."""

from datetime import UTC, datetime, timedelta

import pytest

from lakeflow_cdc import ConfigError
from lakeflow_cdc.apply.read import kept_headers
from tests.support.crashes import at, crash_at, of_table


@pytest.fixture
def live(rig):
    for table in ("t", "other"):
        rig.db.fill(table, 3)
    rig.pipeline().run(once=True)
    return rig


def change_both(rig):
    rig.db.sql("UPDATE t SET v = v + 1; UPDATE other SET v = v + 1")


def expire_all(rig):
    log = rig.kafka.log(rig.topic.name)
    log.start = log.committed()[-1].offset


def test_paused_table_stays_through_restarts_and_catches_up_with_no_new_copy(live):
    version = live.target("t").version()
    live.pipeline().pause("*.t")
    for statement in (
        "DELETE FROM t WHERE id = 1",
        "ALTER TABLE t ADD w INT DEFAULT 4",
        "INSERT INTO t VALUES (9, 9, 9)",
    ):
        live.db.sql(statement)
        change_both(live)
        status = live.pipeline().run(once=True)
        assert (live.status("t").state, status.stopped, live.differences("other")) == ("paused", (), [])
    assert live.target("t").version() == version
    live.pipeline().resume("*.t")
    live.pipeline().run(once=True)
    assert (live.differences(), live.status("t").copies) == ([], 1)


def test_running_jobs_hold_an_idle_table_and_keep_neither_cuts_nor_headers_for_it(live, monkeypatch):
    live.usual, trimmed, needed = {"apply": {"interval": "50ms"}}, kept_headers.trimmed, []
    monkeypatch.setattr(kept_headers, "trimmed", lambda *given: needed.append(given[1]) or trimmed(*given))
    with live.running() as until:
        assert live.catches_up(until)
        live.pipeline().pause("*.t")
        rows = live.rows("t", "id", "v")
        for _ in range(3):
            change_both(live)
            assert live.catches_up(until, "other")
        version = live.target("other").version()
        until(lambda: any(row["target"].endswith(".other") and row["version"] == version for row in live.cuts()))
        assert (live.rows("t", "id", "v"), len(needed[-1])) == (rows, 1)
        live.pipeline().resume("*.t")
        assert live.catches_up(until)
    assert live.status("t").copies == 1


def test_run_is_idle_beside_the_backlog_of_a_paused_table(live):
    live.pipeline().pause("*.t")
    change_both(live)
    live.pipeline().run(once=True)
    reads = live.spark.kafka_reads
    live.pipeline().run(once=True)
    assert live.spark.kafka_reads == reads


def test_every_table_may_be_paused_and_twice(live):
    live.pipeline().pause("*.*")
    live.pipeline().pause("*.t")
    change_both(live)
    assert {table.state for table in live.pipeline().run(once=True).tables} == {"paused"}
    live.pipeline().resume("*.*")
    live.pipeline().run(once=True)
    assert live.differences() == []
    with pytest.raises(ConfigError, match="has no table"):
        live.pipeline().pause("no.such")


def test_step_that_a_crash_cut_short_ends_and_no_later_one_begins(live):
    live.db.sql("UPDATE t SET v = 1")
    live.pipeline().capture(once=True)
    with crash_at("apply.write"):
        live.pipeline().apply(once=True)
    live.pipeline().pause("*.t")
    live.db.sql("UPDATE t SET v = 2")
    live.pipeline().run(once=True)
    assert (set(live.rows("t", "v")), live.status("t").state) == ({(1,)}, "paused")
    assert not any(applied.merging_to for applied in live.control.applied.read().values())


def test_copy_that_is_paused_reads_no_chunk_until_it_goes_on_where_it_was(rig):
    rig.db.fill("t", 200)
    with at("snapshot.recorded", lambda **_: rig.pipeline().pause("*.t")):
        rig.pipeline().run(once=True)
    begun = rig.copy("t")
    assert begun.chunks
    assert not begun.finished
    rig.db.sql("UPDATE t SET v = 1")
    rig.pipeline().run(once=True)
    assert rig.copy("t") == begun
    rig.pipeline().resume("*.t")
    rig.pipeline().run(once=True)
    assert (rig.differences(), rig.copy("t").id) == ([], begun.id)


def test_new_copy_waits_for_the_end_of_the_pause(live):
    first = live.copy("t").id
    live.pipeline().pause("*.t")
    live.pipeline().resnapshot("*.t")
    live.pipeline().run(once=True)
    assert (live.copy("t").id, live.status("t").state, live.status("t").resume_by) == (first, "paused", None)
    assert "It then gets a new copy." in live.status("t").reason
    live.pipeline().resume("*.t")
    live.pipeline().run(once=True)
    assert (live.differences(), live.status("t").copies) == ([], 2)


def test_pause_holds_a_copy_that_began_as_it_was_asked_for(live):
    first = live.copy("t").id
    live.pipeline().resnapshot("*.t")
    with at("snapshot.begin", lambda **_: live.pipeline().pause("*.t"), of_table("t")):
        live.pipeline().run(once=True)
    assert (live.copy("t").id != first, live.copy("t").chunks, live.status("t").state) == (True, (), "paused")


def test_status_gives_the_deadline_without_kafka_and_the_table_is_healed_after_it(live):
    live.usual = {"kafka": {"bootstrap_servers": live.broker, "retention": "3h"}}
    live.pipeline().pause("*.t")
    live.kafka.is_down = True
    status = live.status("t")
    live.kafka.is_down = False
    assert status.resume_by == status.complete_through + timedelta(hours=3) > datetime.now(UTC)
    assert "for another 3.0 hours" in status.reason
    change_both(live)
    live.pipeline().run(once=True)
    expire_all(live)
    live.pipeline().resume("*.t")
    live.pipeline().run(once=True)
    assert (live.differences(), live.status("t").copies, live.status("other").copies) == ([], 2, 1)


def test_other_shards_go_on(rig):
    rig.rules = [{"match": "*.s*", "target": f"{rig.db.name}.shards"}]
    for shard in ("s1", "s2"):
        rig.db.fill(shard, 1)
    rig.pipeline().run(once=True)
    rig.pipeline().pause("*.s1")
    rig.db.sql("UPDATE s1 SET v = 1; UPDATE s2 SET v = 2")
    rig.pipeline().run(once=True)
    assert rig.rows("shards", "v") == [(0,), (2,)]
    rig.pipeline().resume("*.shards")
    status = rig.pipeline().run(once=True)
    assert rig.rows("shards", "v") == [(1,), (2,)]
    assert {(table.state, table.copies) for table in status.tables} == {("live", 1)}


def test_shard_that_is_paused_in_its_first_copy_keeps_no_other_waiting(rig):
    rig.rules = [{"match": "*.s*", "target": f"{rig.db.name}.shards"}]
    rig.db.fill("s1", 1)
    rig.db.fill("s2", 200)
    with at("snapshot.recorded", lambda **_: rig.pipeline().pause("*.s2")):
        rig.pipeline().run(once=True)
    assert (rig.status("s1").state, rig.status("s2").state, len(rig.landed("shards"))) == ("live", "paused", 1)
    rig.pipeline().resume("*.s2")
    rig.pipeline().run(once=True)
    assert (rig.status("s2").state, len(rig.landed("shards"))) == ("live", 201)


def test_table_that_is_dropped_while_paused_still_gets_its_last_changes(live):
    live.pipeline().pause("*.t")
    live.db.sql("UPDATE t SET v = 7; DROP TABLE t")
    live.pipeline().run(once=True)
    assert (live.status("t").state, set(live.rows("t", "v"))) == ("paused", {(0,)})
    live.pipeline().resume("*.t")
    assert [table.table for table in live.pipeline().run(once=True).dropped] == [f"{live.db.name}.t"]
    assert set(live.rows("t", "v")) == {(7,)}


def test_table_that_has_left_the_pipeline_file_can_still_be_resumed(live):
    live.pipeline().pause("*.t")
    live.pipeline(sources={"main": live.db.settings | {"exclude": [f"{live.db.name}.t"]}}).resume("*.t")
    assert (live.control.requests.read().pauses, live.status("t").state) == ({}, "live")


def test_end_of_a_pause_approves_nothing(live):
    live.rules = [{"match": "*.t", "schema_changes": "approve"}]
    live.db.sql("TRUNCATE t")
    live.pipeline().run(once=True)
    assert not live.pipeline().pause("*.t").stopped
    assert "It is also stopped: It waits before the DDL" in live.status("t").reason
    live.pipeline().resume("*.t")
    assert (len(live.pipeline().run(once=True).stopped), len(live.landed("t"))) == (1, 3)


def test_maintenance_changes_no_row_of_a_paused_table(live):
    live.pipeline().pause("*.t")
    change_both(live)
    live.pipeline().run(once=True)
    live.pipeline().maintain()
    assert set(live.rows("t", "v")) == {(0,)}
    live.pipeline().resume("*.t")
    live.pipeline().run(once=True)
    assert (live.differences(), live.status("t").copies) == ([], 1)
