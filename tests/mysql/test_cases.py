"""Every case, from MySQL into a table in memory: it ends equal, or the product says why it cannot."""

import re

import pyarrow as pa
import pytest

from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.tables import TableName
from tests.support.cases import CASES


def replay(db, rows, segments, table, key_names):
    by_key = {tuple(row[name] for name in key_names): row for row in rows.to_pylist()}
    for changes in (changes for segment in segments for changes in segment.changes if changes.table == table):
        for row in db.source.decode(changes.rows).to_pylist():
            key = tuple(row[name] for name in key_names)
            if row["_cdc_op"] in "db":
                del by_key[key]
            else:
                assert key not in by_key
                by_key[key] = row
    return pa.Table.from_pylist(list(by_key.values()), rows.schema)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case_lands_equal_or_gives_its_reason(db, case):
    if not case.runs_on(db.server):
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
    start = db.position()
    db.sql(case.after)
    segments = db.segments(start)
    for table, (rows, schema) in copied.items():
        name = TableName(db.name, table)
        if gaps := [gap.reason for segment in segments for gap in segment.gaps if gap.touches(name)]:
            reasons += gaps
            continue
        shapes = {changes.fingerprint for segment in segments for changes in segment.changes if changes.table == name}
        assert shapes <= {schema.fingerprint}
        assert db.differences(table, replay(db, rows, segments, name, schema.key_names)) == []
    assert bool(reasons) == bool(case.stops)
    assert all(re.search(case.stops, reason) for reason in reasons), reasons
