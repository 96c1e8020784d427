"""The jobs apart, in whatever order."""

from dataclasses import replace
from itertools import permutations

import pytest

from lakeflow_cdc.apply.read import topic_reader
from lakeflow_cdc.snapshot.read.wave_reader import WaveReader


@pytest.mark.parametrize("order", list(permutations(["snapshot", "capture", "apply"])), ids="-".join)
def test_jobs_start_in_any_order(rig, order):
    rig.db.fill("t", 25)
    pipeline = rig.pipeline()
    for number, job in enumerate(order):
        pipeline.snapshot() if job == "snapshot" else getattr(pipeline, job)(once=True)
        rig.db.sql(f"UPDATE t SET id = id + 100, v = {number} WHERE id IN ({number + 1}, {number + 21})")
    pipeline.capture(once=True)
    pipeline.apply(once=True)
    assert rig.differences() == []


def test_table_added_later_catches_up_from_behind_the_stream(rig, monkeypatch):
    monkeypatch.setattr(topic_reader, "WINDOW_OFFSETS", 3)
    rig.db.fill("old", 3)
    rig.db.fill("new", 3)
    narrow, wide = rig.pipeline(sources={"main": rig.db.settings | {"exclude": "*.new"}}), rig.pipeline()
    assert [table.table for table in narrow.run(once=True).tables] == [f"{rig.db.name}.old"]
    wide.snapshot()
    for _ in range(2):
        rig.db.sql("UPDATE new SET v = v + 1")
        wide.capture(once=True)
    narrow.apply(once=True)
    wide.apply(once=True)
    assert rig.differences() == []
    assert [table.copies for table in wide.status().tables] == [1, 1]


def test_readers_share_the_limit_on_rows(rig, monkeypatch):
    rig.db.fill("t", 30)
    shares, read = [], WaveReader.read

    def recording_read(self, wave, *rest):
        shares.append([task.rows_per_second for task in wave.tasks])
        # The pauses have a test of their own.
        return read(self, replace(wave, tasks=[replace(task, rows_per_second=None) for task in wave.tasks]), *rest)

    monkeypatch.setattr(WaveReader, "read", recording_read)
    rig.pipeline(snapshot={"parallelism": 2, "max_rows_per_second": 4}).run(once=True)
    assert shares == [[2, 2], [4]]
    assert rig.differences() == []
