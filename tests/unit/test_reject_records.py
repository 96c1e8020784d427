"""The state's record of each route's rejected rows."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from lakeflow_cdc.apply.merge.rejected_rows import RejectedRows, step_name
from lakeflow_cdc.control.rejects import RejectRecord, RejectRecords, RejectsVersion
from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.model.names import Route, SourceTable, TableName
from lakeflow_cdc.storage.folder import Folder

OLD, NEW = TableName("shop", "_cdc_rejects_1"), TableName("shop", "_cdc_rejects_2")
# The two are written alike, as a.b.c.
FIRST, SECOND = (Route(SourceTable("main", name), name) for name in (TableName("a.b", "c"), TableName("a", "b.c")))


@pytest.fixture
def records(tmp_path):
    records = RejectRecords(Folder(str(tmp_path / "rejects")))
    assert records.counts() == {}
    for route, rows in ((FIRST, 3), (SECOND, 5)):
        current, before = RejectsVersion(NEW, 2, rows), RejectsVersion(OLD, 1, 1)
        records.write(RejectRecord(route, "copy", current, "step", before, (OLD, NEW)))
    return records


def test_each_route_has_its_own_count(records):
    assert records.counts() == {FIRST: 3, SECOND: 5}
    assert list(records.read([SECOND])) == [SECOND]


def test_clearing_that_is_cut_short_shows_no_rows_and_forgets_no_table(records):
    def fail(_):
        raise TimeoutError

    with pytest.raises(TimeoutError):
        records.clear([FIRST], fail)
    assert records.counts() == {SECOND: 5}
    dropped = []
    records.clear([FIRST], dropped.append)
    assert (dropped, list(records.read())) == ([OLD, NEW], [SECOND])


@pytest.mark.parametrize(
    ("start", "end", "starts_from", "recorded", "dropped"),
    [(10, 30, 1, 3, []), (10, 20, 1, 1, [NEW]), (20, 40, 1, 1, [NEW]), (30, 40, 3, 3, [OLD])],
    ids=["the same step", "the step with an earlier end", "a step from within it", "the next step"],
)
def test_step_starts_from_the_rows_at_its_start(records, monkeypatch, start, end, starts_from, recorded, dropped):
    monkeypatch.setattr(RejectRecords, "of", lambda _: records)
    records.write(replace(records.read()[FIRST], step=step_name(Position(1, 10), Position(1, 30))))
    drops = []
    lake = SimpleNamespace(table=lambda name: SimpleNamespace(drop=lambda: drops.append(name)))
    context = SimpleNamespace(config=None, lake=lake)
    rejected = RejectedRows.of(context, FIRST, step_name(Position(1, start), Position(1, end)))
    rejected.begin_step()
    assert (rejected.count, records.counts()[FIRST], drops) == (starts_from, recorded, dropped)
