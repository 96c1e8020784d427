"""Readers keep to `snapshot.max_rows_per_second`. The clock is the test's own, so nothing here takes time."""

from dataclasses import replace

import pytest
from pydantic import SecretStr

from lakeflow_cdc.snapshot.read import rate_limit
from lakeflow_cdc.snapshot.read.chunk_reader import ChunkReader
from lakeflow_cdc.sources.mysql.snapshot import table_reader


class Clock:
    def __init__(self):
        self.pauses = []

    def monotonic(self):
        return sum(self.pauses)

    def sleep(self, seconds):
        self.pauses.append(seconds)


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(rate_limit, "time", made := Clock())
    monkeypatch.setattr(table_reader, "BLOCK_BYTES", 1)
    return made


def pauses_by_end_of_query(db, clock, rows_per_second):
    task = replace(db.task("t"), rows_per_second=rows_per_second)
    seen = [(len(rows), len(clock.pauses)) for rows in ChunkReader(db.source, task, True, 1, SecretStr("")).rows()]
    assert sum(rows for rows, _ in seen) == 3000
    return clock.pauses[: seen[-1][1]]


def fill(db, key):
    db.fill("t", 3000, f"id INT {key}, pad TEXT", "n, REPEAT('x', 4000)")


def test_chunk_of_the_planned_size_is_read_at_once_and_paid_for_afterwards(db, clock):
    fill(db, "PRIMARY KEY")
    assert pauses_by_end_of_query(db, clock, 3000 / rate_limit.CHUNK_SECONDS) == []
    assert clock.pauses == [pytest.approx(rate_limit.CHUNK_SECONDS)]


@pytest.mark.parametrize("key", ["PRIMARY KEY", ""])
def test_long_read_is_slowed_as_it_comes(db, clock, key):
    fill(db, key)
    assert sum(pauses_by_end_of_query(db, clock, 30)) > 50
    assert clock.monotonic() == pytest.approx(100)


def test_no_pause_outlasts_the_timeout_of_the_source(db, clock):
    fill(db, "")
    assert max(pauses_by_end_of_query(db, clock, 0.001)) == pytest.approx(300)


def test_no_limit_means_no_pause(db, clock):
    fill(db, "PRIMARY KEY")
    pauses_by_end_of_query(db, clock, None)
    assert clock.pauses == []
