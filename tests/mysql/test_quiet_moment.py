"""A table with no key is read only when nothing writes to it."""

from types import SimpleNamespace

import pytest

from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.snapshot.read import chunk_reader
from tests.support.racing import RacingSource


def test_busy_table_is_tried_at_growing_pauses(db, monkeypatch):
    db.sql("CREATE TABLE t (v INT)")
    pauses, tries = [], []

    def write():
        assert len(tries) == len(pauses), "it tried again at once"
        tries.append(db.sql("INSERT INTO t VALUES (1)"))

    monkeypatch.setattr(chunk_reader, "QUIET_SECONDS", 1.5)
    monkeypatch.setattr(chunk_reader, "time", SimpleNamespace(monotonic=lambda: sum(pauses), sleep=pauses.append))
    with pytest.raises(TableError, match="nothing writes to it"):
        db.read("t", source=RacingSource(db, {"before_high": write}))
    assert pauses[0] <= 0.05
    assert pauses[-1] >= 0.25
