"""An error in reading one table costs only that table."""

import pytest

from lakeflow_cdc.model.errors import DeniedError, SourceError, TableError, TransientError
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.sources.mysql.config.keys import MySqlConfig
from lakeflow_cdc.sources.registry import open_source
from tests.support.crashes import failing_at, of_table
from tests.support.database import WHOLE_TABLE
from tests.support.memory import Held, replay_all

pytestmark = pytest.mark.usefixtures("no_names")
POINTS = ["capture.table_map", "capture.rows", "capture.ddl"]
CHANGES = """
BEGIN; INSERT INTO bad VALUES (3, 3); INSERT INTO good VALUES (3, 3); COMMIT;
ALTER TABLE bad ADD x INT; ALTER TABLE good ADD x INT; UPDATE bad SET x = 1; UPDATE good SET x = 1
"""


@pytest.fixture
def changed(db):
    """The tables' rows, the position and the definitions, all from before the changes."""
    db.fill("bad", 2)
    db.fill("good", 2)
    before = db.whole_tables(), db.position(), db.definitions()
    db.sql(CHANGES)
    return before


@pytest.mark.parametrize("point", POINTS)
def test_unknown_error_is_a_gap_in_its_table_alone(db, changed, point):
    (tables, start, known), good = changed, TableName(db.name, "good")
    with failing_at(point, RuntimeError("surprise"), of_table("bad")):
        segments = db.segments(start, known)
    gaps = [gap for segment in segments for gap in segment.gaps]
    assert {gap.table for gap in gaps} == {"bad"}
    assert "RuntimeError: surprise" in gaps[0].reason
    assert db.differences("good", replay_all(db, {good: Held.of(*tables[good])}, segments)[good].rows) == []


def test_table_that_cannot_be_described_is_a_gap_in_it_alone(db, changed):
    _, start, known = changed
    del known[TableName(db.name, "bad")]
    with failing_at("capture.describe", RuntimeError("surprise"), of_table("bad")):
        assert {gap.table for gap in db.gaps(start, known)} == {"bad"}


@pytest.mark.parametrize("error", [TransientError, SourceError])
def test_error_of_the_source_is_no_gap(db, changed, error):
    for point in (*POINTS, "capture.describe"):
        with failing_at(point, error("away")), pytest.raises(error, match="away"):
            db.segments(*changed[1:])


def test_default_that_is_too_deep_to_read_is_a_gap_in_its_table(db, changed):
    start, known = db.position(), db.definitions()
    pieces = "'' " * 2000
    db.sql(f"ALTER TABLE bad ADD s CHAR(1) DEFAULT {pieces}")
    assert [gap.table for gap in db.gaps(start, known)] == ["bad"]


@pytest.mark.needs("mysql")
def test_default_that_the_server_refuses_to_print_is_a_gap_in_its_table(db):
    db.sql("CREATE TABLE t (id INT PRIMARY KEY)")
    start, known = db.position(), db.definitions()
    db.sql(f"ALTER TABLE t ADD j JSON DEFAULT ('{'[' * 200}{']' * 200}')")
    assert [gap.table for gap in db.gaps(start, known)] == ["t"]


def test_definition_that_is_not_text_leaves_the_other_tables_readable(db):
    db.sql(
        "CREATE TABLE bad (e ENUM('é') CHARSET latin1, n INT); CREATE TABLE good (id INT); "
        "ALTER TABLE bad CONVERT TO CHARACTER SET utf8mb4"  # which keeps the label's byte
    )
    assert TableName(db.name, "good") in db.definitions()


def test_denied_select_is_an_error_that_a_grant_ends(db):
    db.sql(
        "CREATE TABLE p (id INT PRIMARY KEY); CREATE TABLE t (id INT, FOREIGN KEY (id) REFERENCES p (id) ON DELETE "
        f"CASCADE); CREATE USER {db.name}; GRANT REPLICATION CLIENT ON *.* TO {db.name}"
    )
    with open_source("main", MySqlConfig(**db.settings | {"user": db.name, "password": ""})).connect() as session:
        for lacking in ("t", "p"):
            with pytest.raises(DeniedError, match=f"denied.*{lacking}"):
                session.table(TableName(db.name, "t"))
            db.sql(f"GRANT SELECT ON {lacking} TO {db.name}")
        assert session.table(TableName(db.name, "t")).schema.foreign_keys


@pytest.mark.needs("mysql")
def test_refusal_with_an_unknown_code_is_the_error_of_the_table(db):
    db.sql("CREATE TABLE t (id INT)")
    with db.source.connect() as session:
        reader = session.table(TableName(db.name, "t"))
        db.sql("DROP TABLE t; CREATE TABLE gone (id INT); CREATE VIEW t AS SELECT id FROM gone; DROP TABLE gone")
        with pytest.raises(TableError, match="error 1356"):
            list(reader.read(WHOLE_TABLE))
