"""The state's record of each route's rejected rows."""

import pytest

from lakeflow_cdc.control.rejects import RejectRecord, RejectRecords, RejectsVersion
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
