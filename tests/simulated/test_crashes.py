"""What a job does again after a crash, and what it does not."""

import pytest

from lakeflow_cdc.sources.mysql.binlog import reader
from tests.support.crashes import at, crash_at, failing_at


@pytest.mark.parametrize(
    ("is_plain", "point", "call", "reread"),
    [
        (True, "snapshot.begin", 1, []),
        (True, "snapshot.create", 1, []),
        (True, "snapshot.created", 1, []),
        (True, "snapshot.written", 1, [0, 1]),  # their rows were never committed
        (True, "snapshot.commit", 1, [0, 1]),
        (True, "snapshot.committed", 1, []),
        (True, "snapshot.committed", 2, []),
        (True, "snapshot.recorded", 1, []),
        (False, "snapshot.commit", 1, [0, 1]),
        (False, "snapshot.committed", 1, []),
        (False, "snapshot.committed", 2, []),
    ],
)
def test_snapshot_resumes_in_the_middle_of_a_table(rig, is_plain, point, call, reread):
    rig.lake.is_plain = is_plain
    rig.db.fill("t", 100, "id CHAR(3) PRIMARY KEY, v INT")
    pipeline, read = rig.pipeline(snapshot={"chunk_rows": 10, "parallelism": 2}), []
    with at("snapshot.read", lambda chunks, **_: read.extend(chunks)):
        with crash_at(point, call):
            pipeline.snapshot()
        rig.db.sql("UPDATE t SET v = 1 WHERE id IN ('1', '99')")
        [status] = pipeline.run(once=True).tables
    assert rig.differences() == []
    assert sorted(read) == sorted([*range(10), *reread])
    assert status.copies == 1
    assert status.chunks_done == 10


@pytest.mark.parametrize("is_plain", [True, False])
def test_commit_of_a_wave_that_lands_and_gives_an_error_is_not_made_again(rig, is_plain):
    rig.lake.is_plain = is_plain
    rig.db.fill("t", 5)
    with failing_at("lake.committed", OSError("no answer"), when=lambda operation, **_: operation == "append"):
        rig.pipeline().run(once=True)
    assert rig.differences() == []
    assert len(rig.versions("t")) == 1


@pytest.mark.parametrize(("point", "merges"), [("apply.begun", 1), ("apply.written", 2), ("apply.recorded", 1)])
def test_replayed_batch_takes_no_row_back(rig, point, merges):
    rig.db.fill("t", 2)
    rig.pipeline().run(once=True)
    for _ in range(3):
        rig.db.sql("UPDATE t SET v = v + 1")
        rig.pipeline().capture(once=True)
    with crash_at(point):
        rig.pipeline().apply(once=True)
    rig.pipeline(apply={"max_batch_bytes": 1}).apply(once=True)  # which, left alone, would end after the first update
    assert rig.differences() == []
    assert [rig.landed("t", version)["v"].to_pylist() for version in rig.versions("t")] == [[0, 0], *[[3, 3]] * merges]


@pytest.mark.parametrize("point", ["kafka.commit", "capture.committed"])
def test_large_transaction_is_sent_once_and_lands_in_one_commit(rig, monkeypatch, point):
    monkeypatch.setattr(reader, "SEGMENT_BYTES", 10_000)
    rig.db.fill("t", 2000, "id INT PRIMARY KEY, v CHAR(200)", "n, REPEAT('a', 200)")
    pipeline = rig.pipeline(snapshot={}, apply={"max_batch_bytes": 1})
    pipeline.run(once=True)
    versions = rig.versions("t")
    rig.db.sql("UPDATE t SET v = REPEAT('b', 200)")
    # Only commits within the transaction count, since any number of heartbeats may come before it.
    with crash_at(point, call=2, when=lambda **_: rig.topic.positions().checkpoint.cursor.delivered):
        pipeline.capture(once=True)
    assert rig.topic.positions().checkpoint.cursor.delivered
    pipeline.apply(once=True)
    assert rig.versions("t") == versions

    pipeline.run(once=True)
    assert rig.differences() == []
    assert len(rig.versions("t")) == len(versions) + 1
    assert sum(header.rows for header in rig.headers() if header.kind == "rows") == 4000
