"""Every case, from MySQL into a table in memory: it ends equal, or the log says that it needs a new copy."""

import pytest

from lakeflow_cdc.model.tables import TableName
from tests.support.cases import CASES
from tests.support.memory import replay


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case_lands_equal_or_gives_its_reason(db, case):
    if not case.runs_here:
        pytest.skip("this server has no such feature")
    db.sql(case.before)
    copied, reasons = {table: (db.read(table)[0], db.task(table).schema) for table in db.tables()}, []
    assert [found for table, (rows, _) in copied.items() for found in db.differences(table, rows)] == []
    start, known = db.position(), db.definitions()
    db.sql(case.after)
    segments = db.segments(start, known)
    for table, (rows, schema) in copied.items():
        name = TableName(db.name, table)
        if gaps := [gap.reason for segment in segments for gap in segment.gaps if gap.touches(name)]:
            reasons += gaps
        elif not schema.foreign_keys:  # cascades need the lake, so tests/pipeline has those
            assert db.differences(table, replay(db, rows, segments, name, schema)) == []
    assert bool(reasons) == case.may_recopy, reasons
