"""What `status` and `_cdc_status` show of tables that have left the file, are paused, or have rejected rows."""

import json
from datetime import timedelta

from lakeflow_cdc.cli import render
from lakeflow_cdc.control.rejects import RejectRecord, RejectRecords, RejectsVersion
from lakeflow_cdc.lake.metadata.tables import STATUS
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.pipeline_file import load
from lakeflow_cdc.publish.job import PublishJob


def rows_of_status(rig):
    return {row["target"].partition(".")[2]: row for row in rig.landed(STATUS, database="").to_pylist()}


def without(rig, table):
    return rig.pipeline(sources={"main": rig.db.settings | {"exclude": [f"*.{table}"]}})


def test_table_that_leaves_the_file_is_shown_with_its_time_until_it_comes_back(rig):
    for table in ("stays", "leaves"):
        rig.db.fill(table, 2)
    rig.pipeline().run(once=True)
    through, name = rig.status("leaves").complete_through, f"{rig.db.name}.leaves"
    rig.db.sql("UPDATE stays SET v = 1; UPDATE leaves SET v = 1")
    status = without(rig, "leaves").run(once=True)

    assert [table.table for table in status.tables] == [f"{rig.db.name}.stays"]
    assert [(table.table, table.target, table.complete_through) for table in status.unfollowed] == [
        (name, name, through)
    ]
    assert status.is_within(timedelta(hours=1))
    sentence = f"no longer followed. Its rows are complete through {through:%Y-%m-%dT%H:%M:%SZ}."
    assert sentence in render.status(status, False)
    assert sentence in json.loads(render.outcome(status, True))["unfollowed"][0]["reason"]
    rows = rows_of_status(rig)
    assert (rows["leaves"]["state"], rows["leaves"]["complete_through"]) == ("unfollowed", through)
    assert rows["stays"]["complete_through"] > through

    assert rig.pipeline().run(once=True).unfollowed == ()
    assert rows_of_status(rig)["leaves"]["state"] == "live"
    assert rig.differences() == []


def test_shard_that_leaves_the_file_is_named_and_its_target_stays_live(rig):
    rig.rules = [{"match": f"{rig.db.name}.t*", "target": f"{rig.db.name}.all"}]
    for table in ("t1", "t2"):
        rig.db.fill(table, 2)
    rig.pipeline().run(once=True)
    [left] = without(rig, "t2").run(once=True).unfollowed
    assert str(left) == f"{rig.db.name}.t2 -> {rig.db.name}.all"
    [row] = rows_of_status(rig).values()
    assert row["state"] == "live"
    assert row["reason"] == f"It keeps the last rows of tables that are no longer followed: main.{rig.db.name}.t2."


def test_earlier_target_is_no_longer_followed_until_another_table_takes_its_place(rig):
    name = rig.db.name
    for table in ("a", "b"):
        rig.db.fill(table, 2)
    rig.pipeline(rules=[{"match": f"{name}.a", "target": f"{name}.x"}]).run(once=True)
    assert [table.target for table in rig.pipeline().run(once=True).unfollowed] == [f"{name}.x"]
    rig.target("x").drop()
    status = rig.pipeline(rules=[{"match": f"{name}.b", "target": f"{name}.x"}]).run(once=True)
    assert [table.target for table in status.unfollowed] == [f"{name}.b"]
    assert (rows_of_status(rig)["x"]["state"], rows_of_status(rig)["x"]["reason"]) == ("live", None)


def test_paused_table_has_a_deadline_and_is_neither_stopped_nor_behind(rig):
    rig.usual = {"kafka": {"bootstrap_servers": rig.broker, "retention": "3d"}}
    rig.db.fill("t", 2)
    rig.pipeline().run(once=True)
    rig.pipeline().pause(f"{rig.db.name}.t")
    status = rig.pipeline().run(once=True)
    [table] = status.tables
    assert (table.state, table.held_up_by, status.stopped) == ("paused", None, ())
    assert table.resume_by == table.complete_through + timedelta(days=3)
    assert "Kafka keeps its changes for another 3.0 days" in render.status(status, False)
    assert status.is_within(timedelta(0))
    assert rows_of_status(rig)["t"]["state"] == "paused"


def test_rejected_rows_are_counted_and_their_table_stays_live(rig):
    rig.db.fill("t", 2)
    rig.pipeline().run(once=True)
    copy, name = rig.copy("t"), TableName(rig.db.name, "rejects")
    record = RejectRecord(copy.route, copy.id, RejectsVersion(name, 1, rows=1200), tables=(name,))
    RejectRecords.of(load(rig.settings())).write(record)
    status = rig.pipeline().status()
    assert [(table.state, table.rejected_rows) for table in status.tables] == [("live", 1200)]
    assert all(text in render.status(status, False) for text in ("live, 1,200 rejected", "1,200 rows are rejected."))


def test_last_table_that_is_forgotten_leaves_no_row(rig):
    rig.db.fill("t", 2)
    rig.pipeline().run(once=True)
    publisher = PublishJob(load(rig.settings()), lambda: rig.spark)
    publisher.write_status()
    assert list(rows_of_status(rig)) == ["t"]
    rig.control.copies.record(forgotten=[rig.copy("t").route])
    publisher.write_status()
    assert rows_of_status(rig) == {}
