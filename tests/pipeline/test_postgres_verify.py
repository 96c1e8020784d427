"""`verify` on PostgreSQL, whose recent changes it reads from the topic."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from threading import Event

import pytest

from lakeflow_cdc.capture.masking import SegmentMasker
from lakeflow_cdc.topic import clearing
from tests.support.crashes import at
from tests.support.scenarios import SharedPipeline
from tests.support.sinks import on_iceberg

pytestmark = pytest.mark.slow
shared = SharedPipeline(server="postgres", hash_key="k", snapshot={"chunk_rows": 500})


@pytest.fixture
def db(pg):
    return pg


def fill_with_large_values(db, table, rows):
    db.sql(
        f"CREATE TABLE {table} (id int PRIMARY KEY, v int, body text); "
        f"ALTER TABLE {table} ALTER body SET STORAGE EXTERNAL; "
        f"INSERT INTO {table} SELECT n, 0, repeat('a', 3000) FROM generate_series(1, {rows}) n"
    )


@contextmanager
def lost(rig):
    """The changes that the block makes to its schema never reach the topic."""
    rig.pipeline().capture(once=True)
    yield
    hide = SegmentMasker.hide
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SegmentMasker, "hide", lambda masker, segment: hide(masker, replace(segment, changes=())))
        rig.pipeline().capture(once=True)


def findings(verified):
    return [(row.key, row.kind, *row.columns) for row in verified.examples]


@shared.scenario
def test_with_no_capture_running_faults_are_repaired_and_rows_in_flight_stay_where_they_are(rig):
    db = rig.db
    fill_with_large_values(db, "t", 9)
    yield
    with lost(rig):
        db.sql("UPDATE t SET body = repeat('b', 3000) WHERE id IN (1, 2, 3, 9); DELETE FROM t WHERE id = 4")
    db.sql(
        "UPDATE t SET v = 1 WHERE id IN (2, 5); UPDATE t SET v = 2 WHERE id = 2; UPDATE t SET id = 16 WHERE id = 6; "
        "UPDATE t SET v = 1 WHERE id IN (3, 7); UPDATE t SET body = repeat('c', 3000) WHERE id IN (3, 7); "
        "DELETE FROM t WHERE id = 8"
    )
    with at("verify.confirmed", lambda **_: db.sql("UPDATE t SET v = 3 WHERE id = 9")):
        [found] = rig.pipeline().verify(f"{db.name}.t", repair=True).tables
    assert (found.outcome, found.in_flight) == ("repaired", 6), found
    assert findings(found) == [
        ('{"id":1}', "changed", "body"),
        ('{"id":2}', "changed", "body"),
        ('{"id":4}', "extra"),
        ('{"id":9}', "changed", "body"),
    ]
    landed = [(key, v, body[0]) for key, v, body in rig.rows("t", "id", "v", "body")]
    assert landed == [(key, 0, "b" if key in (1, 2, 9) else "a") for key in (1, 2, 3, 5, 6, 7, 8, 9)]
    yield
    assert (rig.differences(), rig.status("t").copies) == ([], 1)


@shared.scenario
def test_large_values_are_repaired_with_their_hashes_and_derived_columns_in_a_history(rig):
    db = rig.db
    fill_with_large_values(db, "t", 3)
    db.sql("ALTER TABLE t ADD note text; ALTER TABLE t ALTER note SET STORAGE EXTERNAL; UPDATE t SET note = body || ''")
    derive = {"tag": "CONCAT(LEFT(body, 1), v)"}
    rig.rules = [{"match": "*.t", "mode": "history", "columns": {"hash": "note"}, "derive": derive}]
    yield
    with lost(rig):
        db.sql("UPDATE t SET body = repeat('b', 3000), note = repeat('n', 3000) WHERE id = 1")
    db.sql("UPDATE t SET v = id WHERE id < 3")
    [found] = rig.pipeline().verify(f"{db.name}.t", repair=True).tables
    assert ([row.columns for row in found.examples], found.in_flight) == ([("body", "note", "tag")], 1), found
    yield
    assert [tag for (tag,) in rig.rows("t", "tag")] == ["a0", "a0", "a0", "a2", "b0", "b1"]


@shared.scenario
def test_table_with_no_key_is_compared_and_ddl_that_has_not_landed_is_no_difference(rig):
    db = rig.db
    db.fill("keyless", 4, "v int", "n")
    for table in ("emptied", "rewritten"):
        db.fill(table, 2)
    db.sql("ALTER TABLE keyless REPLICA IDENTITY FULL")
    yield
    with lost(rig):
        db.sql("DELETE FROM keyless WHERE v = 1")
    db.sql("UPDATE keyless SET v = 9 WHERE v = 2; TRUNCATE emptied; ALTER TABLE rewritten ALTER v TYPE int USING id")
    emptied, keyless, rewritten = sorted(rig.pipeline().verify(f"{db.name}.*").tables, key=lambda table: table.table)
    assert (findings(keyless), keyless.in_flight) == ([('{"v":1}', "extra")], 2), keyless
    assert "catch up first" in emptied.unverified
    assert "catch up first" in rewritten.unverified


@on_iceberg
def test_beside_a_running_pipeline_writes_raise_no_alarm_and_hide_no_fault_until_kafka_lacks_them(rig):
    db, done = rig.db, Event()
    fill_with_large_values(db, "t", 1000)
    rig.usual = {"snapshot": {"chunk_rows": 500}}
    rig.pipeline().run(once=True)
    with lost(rig):
        db.sql("UPDATE t SET body = repeat('b', 3000) WHERE id = 1; DELETE FROM t WHERE id = 2")

    def write():
        dice = random.Random(1)
        while not done.wait(0.1):
            updated, moved = dice.sample(range(3, 1000), 2)
            db.sql(f"UPDATE t SET v = v + 1 WHERE id IN (1, {updated}); UPDATE t SET id = -id WHERE id = {moved}")

    with ThreadPoolExecutor(1) as pool, rig.running() as until:
        writing, position = pool.submit(write), db.position()
        try:
            until(lambda: rig.has_reached(position, "t"))
            [found] = rig.pipeline().verify(repair=True).tables
        finally:
            done.set()
        writing.result()
        assert findings(found) == [('{"id":1}', "changed", "body"), ('{"id":2}', "extra")], found
        assert found.in_flight
        assert rig.catches_up(until)

    db.sql("DELETE FROM t WHERE id = 1")
    rig.pipeline().capture(once=True)
    clearing.drop_before(rig.topic, rig.topic.offsets().stop)
    assert "further behind than Kafka reaches" in rig.pipeline().verify().tables[0].unverified
