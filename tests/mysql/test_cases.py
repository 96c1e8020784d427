"""Every case, from MySQL into a table in memory: it ends equal, or the product says why it cannot."""

import re

import pytest

from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.tables import TableName
from tests.support.cases import CASES
from tests.support.memory import replay


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case_lands_equal_or_gives_its_reason(db, case):
    if not case.runs_here:
        pytest.skip("this server has no such feature")
    db.sql(case.before)
    copied, reasons = {}, []
    for table in db.tables():
        try:
            copied[table] = db.read(table)[0], db.task(table).schema
        except TableError as error:
            reasons.append(str(error))
        else:
            assert db.differences(table, copied[table][0]) == []
    start, known = db.position(), db.definitions()
    db.sql(case.after)
    segments = db.segments(start, known)
    for table, (rows, schema) in copied.items():
        name = TableName(db.name, table)
        if gaps := [gap.reason for segment in segments for gap in segment.gaps if gap.touches(name)]:
            reasons += gaps
            continue
        shapes = {changes.fingerprint for segment in segments for changes in segment.changes if changes.table == name}
        assert shapes <= {schema.fingerprint}
        if not schema.foreign_keys:  # cascades need the lake, so tests/pipeline has those
            assert db.differences(table, replay(db, rows, segments, name, schema)) == []
    assert bool(reasons) == bool(case.stops)
    assert all(re.search(case.stops, reason) for reason in reasons), reasons
