"""A job dies just before or just after a durable write, and the same command resumes."""

from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count

import pytest
from pyspark import TaskContext

from lakeflow_cdc import LakeflowError
from lakeflow_cdc.control.applied import AppliedLog
from lakeflow_cdc.control.copies import CopyLog
from lakeflow_cdc.lake.delta import DeltaLakeTable
from lakeflow_cdc.snapshot.wave import Wave
from lakeflow_cdc.sources.mysql.binlog import reader
from lakeflow_cdc.topic.writer import TopicWriter
from tests.support.racing import RacingSource
from tests.support.topics import messages


@contextmanager
def crash(owner, method, after, call=1):
    real, calls = getattr(owner, method), count(1)

    def dying(*arguments, **named):
        if next(calls) != call:
            return real(*arguments, **named)
        if after:
            real(*arguments, **named)
        raise LakeflowError("crash")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, method, dying)
        with pytest.raises(LakeflowError, match="crash"):
            yield


@pytest.mark.parametrize(
    ("owner", "method", "after", "call", "reread"),
    [
        (DeltaLakeTable, "create", False, 1, []),
        (DeltaLakeTable, "create", True, 1, []),
        (DeltaLakeTable, "append", False, 1, [0, 1]),  # not finished, since their rows were never committed
        (DeltaLakeTable, "append", True, 1, []),
        (DeltaLakeTable, "append", True, 2, []),
        (CopyLog, "record", True, 3, []),
    ],
)
def test_snapshot_resumes_in_the_middle_of_a_table(rig, monkeypatch, owner, method, after, call, reread):
    rig.db.fill("t", 100, "id CHAR(3) PRIMARY KEY, v INT")
    read, run = [], Wave.run
    monkeypatch.setattr(
        Wave, "run", lambda wave, spark: read.extend(task.chunk.number for task in wave.tasks) or run(wave, spark)
    )
    pipeline = rig.pipeline(snapshot={"chunk_rows": 10, "parallelism": 2})
    with crash(owner, method, after, call):
        pipeline.snapshot()
    pipeline.run(once=True)
    assert rig.differences() == []
    assert sorted(read) == sorted([*range(10), *reread])
    assert (rig.status("t").copies, rig.status("t").chunks_done) == (1, 10)


@dataclass
class FailsOnce(RacingSource):
    @contextmanager
    def connect(self):
        with self.db.source.connect() as session:
            yield session
        task = TaskContext.get()
        if task and task.attemptNumber() == 0:  # its file is written by now
            self.db.sql("UPDATE t SET v = v + 1")
            raise RuntimeError("the executor was lost")


def test_watermarks_are_those_of_the_attempt_whose_rows_are_committed(rig):
    rig.db.fill("t", 5)
    rig.jobs(FailsOnce(rig.db)).snapshot()
    assert rig.copy("t").replay_after == rig.db.position()
    assert rig.db.differences("t", rig.landed("t")) == []
    assert rig.landed("t")["v"].to_pylist() == [1] * 5


@pytest.mark.parametrize(
    ("owner", "method", "after", "call"),
    [(AppliedLog, "write", True, 1), (DeltaLakeTable, "merge", True, 1)],
)
def test_replayed_batch_takes_no_row_back(rig, owner, method, after, call):
    rig.db.fill("t", 2)
    rig.pipeline().run(once=True)
    for _ in range(3):
        rig.db.sql("UPDATE t SET v = v + 1")
        rig.pipeline().capture(once=True)
    with crash(owner, method, after, call):
        rig.pipeline().apply(once=True)
    rig.pipeline(apply={"max_batch_bytes": 1}).apply(once=True)  # which, left alone, would end after the first update
    assert rig.differences() == []
    assert [rig.landed("t", version)["v"].to_pylist() for version in (1, 2)] == [[0, 0], [3, 3]]
    assert {value for version in rig.versions("t")[2:] for value in rig.landed("t", version)["v"].to_pylist()} == {3}


@pytest.mark.parametrize("inside_kafka_transaction", [False, True])
def test_large_transaction_is_sent_once_and_lands_in_one_commit(rig, monkeypatch, inside_kafka_transaction):
    monkeypatch.setattr(reader, "SEGMENT_BYTES", 100_000)
    rig.db.fill("t", 20_000, "id INT PRIMARY KEY, v CHAR(200)", "n, REPEAT('a', 200)")
    pipeline = rig.pipeline(snapshot={}, apply={"max_batch_bytes": 1})
    pipeline.run(once=True)
    versions = rig.versions("t")
    rig.db.sql("UPDATE t SET v = REPEAT('b', 200)")
    real, parts = TopicWriter.commit, count(1)

    def dying(writer, sent, checkpoint):
        if not checkpoint.cursor.delivered or next(parts) < 3:
            return real(writer, sent, checkpoint)
        if inside_kafka_transaction:  # the messages are on the broker, and the checkpoint is not
            patch.setattr(type(checkpoint), "encode", lambda _: 1 / 0)
        real(writer, sent, checkpoint)
        return 1 / 0

    with monkeypatch.context() as patch:
        patch.setattr(TopicWriter, "commit", dying)
        with pytest.raises(ZeroDivisionError):
            pipeline.capture(once=True)
    pipeline.apply(once=True)
    assert rig.versions("t") == versions

    pipeline.run(once=True)
    assert rig.differences() == []
    assert len(rig.versions("t")) == len(versions) + 1
    assert sum(header.rows for header in messages(rig.topic) if header.kind == "rows") == 40_000
