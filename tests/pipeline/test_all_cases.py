"""Every case in a database of its own, all in one real pipeline."""

import pytest

from tests.support.cases import CASES
from tests.support.database import Database
from tests.support.pipelines import Rig
from tests.support.sinks import FORMATS


@pytest.fixture(scope="module", params=FORMATS)
def outcome(request, mysql, broker, spark, tmp_path_factory):
    cases = [case for case in CASES if case.runs_here]
    databases = {case.name: Database.create(mysql, f"{request.param}_{case.name.replace('-', '_')}") for case in cases}
    rig = Rig(Database(mysql, request.param), broker, spark, tmp_path_factory.mktemp("cases"), request.param)
    pipeline = rig.pipeline(sources={"main": mysql.source(f"{request.param}_*.*")}, snapshot={"chunk_rows": 500})
    for case in cases:
        databases[case.name].sql(case.before)
    pipeline.run(once=True)
    for case in cases:
        databases[case.name].sql(case.after)
    return rig, databases, pipeline.run(once=True)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_each_table_is_equal_with_no_needless_copy(outcome, case):
    rig, databases, status = outcome
    if case.name not in databases:
        pytest.skip("this server has no such feature")
    db, by_name = databases[case.name], {table.table: table for table in status.tables}
    tables = {name: by_name[f"{db.name}.{name}"] for name in db.tables()}
    for name, table in tables.items():
        assert (table.state, table.copies) == ("live", 1 + case.may_recopy), table
        assert db.differences(name, rig.landed(name, database=db.name)) == []
        assert db.differences(name, rig.landed_without_spark(name, db.name)) == []


def test_comparison_notices_a_changed_a_missing_and_a_doubled_row(db):
    db.fill("t", 3)
    rows = db.read("t")[0]
    assert db.differences("t", rows.take([0, 1, 1, 2])) == ["t: has too many of (2, 0)"]
    assert db.differences("t", rows.take([0, 1])) == ["t: lacks (3, 0)"]
    db.sql("UPDATE t SET v = 1 WHERE id = 1")
    assert db.differences("t", rows) == ["t: lacks (1, 1)", "t: has too many of (1, 0)"]
