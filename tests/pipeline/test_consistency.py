"""Reading several tables at one position: `sql`, the metadata tables and views."""

import random
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from threading import Event

import pytest

from lakeflow_cdc import LakeflowError
from lakeflow_cdc.apply import batch
from lakeflow_cdc.apply.cuts import writer as cut_writer
from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.publish.query_reader import NoCutError
from lakeflow_cdc.telemetry.failpoints import armed
from tests.support.sinks import SINKS, both_formats, on_iceberg


def total(db):
    return f"SELECT (SELECT SUM(v) FROM {db.name}.checking) AS c, (SELECT SUM(v) FROM {db.name}.savings) AS s"


def sums(pipeline, db, **how):
    return tuple(pipeline.sql(total(db), **how).to_pylist()[0].values())


def move(db, amount, first=1, second=1):
    db.sql(
        f"BEGIN; UPDATE checking SET v = v - {amount} WHERE id = {first}; "
        f"UPDATE savings SET v = v + {amount} WHERE id = {second}; COMMIT"
    )


def now(db):
    return db.sql("SELECT UTC_TIMESTAMP(6)")[0][0].replace(tzinfo=UTC)


@pytest.fixture
def bank(db, monkeypatch):
    monkeypatch.setattr(cut_writer, "MIN_PAUSE_SECONDS", 0)
    for table in ("checking", "savings"):
        db.fill(table, 5)
    return db


@both_formats
@pytest.mark.parametrize("freshness", ["auto", pytest.param("5s", marks=pytest.mark.slow)])
def test_money_that_moves_between_two_tables_under_load_always_balances(rig, bank, freshness):
    rig.rules = [{"match": "*.savings", "freshness": freshness}]
    done, reader, seen = Event(), rig.pipeline(), set()

    def trade():
        dice = random.Random(1)
        while not done.wait(0.005):
            move(bank, dice.randint(1, 99), dice.randint(1, 5), dice.randint(1, 5))

    def has_seen_enough():
        try:
            seen.add(sums(reader, bank, consistent=True))
        except NoCutError:
            assert not seen
        return len(seen) >= 4

    views = [{"target": f"{bank.name}.balance", "sql": total(bank), "every": "1s"}]
    with ThreadPoolExecutor(1) as pool, rig.running(views=views) as until:
        trading = pool.submit(trade)
        try:
            until(lambda: rig.has_reached(Position(0, 0), "checking", "savings"))
            until(has_seen_enough)
            until(rig.target("balance").exists)
        finally:
            done.set()
        trading.result()
    assert {checking + savings for checking, savings in seen} == {0}
    assert [checking + savings for checking, savings in rig.rows("balance", "c", "s")] == [0]


@on_iceberg
def test_table_that_is_left_behind_still_meets_the_others(rig, bank, monkeypatch):
    reader, held, free = rig.pipeline(), Event(), Event()

    def slow(table, **_):
        if table.target.table == "savings":
            held.set()
            free.wait()

    monkeypatch.setattr(batch, "LEAVE_AFTER_SECONDS", 0)
    with rig.running() as until:
        assert rig.catches_up(until)
        until(lambda: rig.target("_cdc_commits", "").exists())
        with armed("apply.write", slow):
            try:
                for amount in (1, 10):
                    move(bank, amount)
                    assert rig.catches_up(until, "checking")
                assert held.is_set()
                assert sums(reader, bank) == (-11, 0)
                assert sums(reader, bank, consistent=True) == (0, 0)
            finally:
                free.set()
        until(lambda: sums(reader, bank, consistent=True) == (-11, 11))
    cuts = reader.sql(
        "SELECT complete_through AS time FROM _cdc_commits WHERE target LIKE '%.savings' AND version IS NOT NULL"
    )
    assert (-1, 1) in {sums(reader, bank, as_of=time) for time in cuts["time"].to_pylist()}


@pytest.mark.parametrize("rig", SINKS, indirect=True)
def test_status_past_times_and_views(rig, bank):
    view = {"target": f"{bank.name}.balance", "sql": total(bank)}
    bank.fill("other", 1)
    pipeline, before = rig.pipeline(views=[view]), now(bank)
    pipeline.run(once=True)
    first, version = now(bank), rig.target("balance").version()
    bank.sql("UPDATE other SET v = 1")
    pipeline.run(once=True)
    assert rig.target("balance").version() == version
    # The tests of one catalog share the table.
    status = pipeline.sql(f"SELECT * FROM _cdc_status WHERE pipeline = '{bank.name}' ORDER BY target").to_pylist()
    assert [(row["target"].partition(".")[2], row["state"], row["complete_through"] > first) for row in status] == [
        (table, "live", True) for table in ("balance", "checking", "other", "savings")
    ]
    move(bank, 5)
    pipeline.run(once=True)
    pipeline.maintain()
    assert pipeline.sql(f"SELECT * FROM {bank.name}.balance").to_pylist() == [{"c": -5, "s": 5}]
    assert [sums(pipeline, bank, as_of=time) for time in (first.isoformat(), now(bank))] == [(0, 0), (-5, 5)]
    for time, message in (
        (before, "no position at or before"),
        (datetime(2001, 1, 1), "maintain.retain"),
        ("soon", "not a time"),
    ):
        with pytest.raises(LakeflowError, match=message):
            sums(pipeline, bank, as_of=time)
    with pytest.raises(LakeflowError, match="a catalog or a path"):
        pipeline.sql(f"SELECT * FROM {bank.name}.checking, some.{bank.name}.savings", consistent=True)
    with pytest.raises(LakeflowError, match=r"(?s)views were not refreshed.*DIVIDE_BY_ZERO"):
        rig.pipeline(views=[view | {"sql": f"SELECT 1 / (v - 1) AS x FROM {bank.name}.other"}]).run(once=True)
    assert rig.rows("balance", "c", "s") == [(-5, 5)]


@pytest.mark.slow
def test_downstream_stream_follows_the_change_data_feed(rig):
    rig.db.fill("t", 2)
    pipeline = rig.pipeline(rules=[{"match": "*.t", "table_properties": {"delta.enableChangeDataFeed": True}}])
    downstream = {}

    def follow(changes, _):
        for row in changes.orderBy(
            "_commit_version", changes["_change_type"].isin("insert", "update_postimage")
        ).collect():
            gone = row["_change_type"] in ("delete", "update_preimage")
            downstream.pop(row.id) if gone else downstream.update({row.id: row.v})

    for writes in (
        "DO 0",
        "UPDATE t SET v = 1 WHERE id = 1; DELETE FROM t WHERE id = 2; INSERT INTO t VALUES (3, 3)",
        "SET binlog_format = STATEMENT; UPDATE t SET v = v + 1",
    ):
        rig.db.sql(writes)
        pipeline.run(once=True)
        feed = rig.spark.readStream.format("delta").option("readChangeFeed", "true").load(rig.status("t").location)
        writer = feed.writeStream.foreachBatch(follow).option("checkpointLocation", str(rig.folder / "downstream"))
        writer.trigger(availableNow=True).start().awaitTermination()
        assert downstream == dict(rig.db.sql("SELECT id, v FROM t"))
    assert rig.status("t").copies == 2
