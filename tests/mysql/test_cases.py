"""Every case, from MySQL into tables in memory: each ends equal, or the log says that it needs a new copy."""

import pytest

from lakeflow_cdc.model.names import TableName
from tests.support.cases import CASES
from tests.support.memory import Held, replay_all


def differences(db, tables):
    return [found for name, held in tables.items() for found in db.differences(name.table, held.rows)]


def reasons_to_copy(name, schema, segments):
    """Its gaps, those of the tables that cascade into it, and cascades after which MySQL computes a column."""
    gaps = (gap for segment in segments for gap in segment.gaps)
    causes = {parent_changes.cause for segment in segments for parent_changes in segment.parent_changes}
    computed = (key for key in schema.own_foreign_keys(name) if key.feeds_generated)
    return [
        *(gap for gap in gaps if gap.touches(name) or (gap.cascades and any(map(gap.touches, schema.ancestors)))),
        *(key for key in computed if causes & set(key.causes) and (key.on_update or key.on_delete == "set null")),
    ]


@pytest.mark.usefixtures("no_names")  # tests/pipeline runs them with the names
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case_lands_equal_or_gives_its_reason(db, case):
    if not case.runs_here:
        pytest.skip("this server has no such feature")
    db.sql(case.before)
    copied = {name: Held.of(*whole) for name, whole in db.whole_tables().items()}
    assert copied
    assert differences(db, copied) == []
    start, known = db.position(), db.definitions()
    db.sql(case.after)
    segments, names = db.segments(start, known), [TableName(db.name, table) for table in db.tables()]
    gaps = [gap for segment in segments for gap in segment.gaps]
    kept = {name: held for name, held in copied.items() if name in names}
    again = {name: found for name, held in kept.items() if (found := reasons_to_copy(name, held.schema, segments))}
    assert bool(again) == case.may_recopy, again
    assert all(any(gap.touches(name) and gap.kind == "dropped" for gap in gaps) for name in copied.keys() - kept)
    created = {
        schema_change.table
        for segment in segments
        for schema_change in segment.schema_changes
        if schema_change.schema and schema_change.empties
    }
    followed = {name: held for name, held in kept.items() if name not in again}
    followed |= {name: None for name in created - copied.keys() if not any(gap.touches(name) for gap in gaps)}
    assert differences(db, replay_all(db, followed, segments)) == []
