"""A table with a column whose name starts with `_cdc` sends no row, and hurts no other."""

import pytest

from lakeflow_cdc.capture.group import messages_of
from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.log.position import Cursor, Epoch
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.topic.messages import Checkpoint, RowsHeader, decode_rows
from tests.support.changes import TIME
from tests.support.memory import replay

NAMES = ["_cdc_file", "_cdc_offset", "_cdc_op", "_CDC_Sequence", "_cdcsecret"]


def sent(segments, start):
    """The tables and ids of the rows that capture makes messages of."""
    checkpoint = Checkpoint(epoch=Epoch.first("server"), cursor=Cursor(start), periods=(), after=start)
    messages = [message for segment in segments for message in messages_of(segment, checkpoint, TIME, 10**6)[0]]
    batches = [(header.table.table, decode_rows(value)) for header, value in messages if isinstance(header, RowsHeader)]
    return [(table, key) for table, rows in batches for key in rows["id"].to_pylist()]


def gaps_in(segments):
    return {(gap.table, gap.cascades) for segment in segments for gap in segment.gaps}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("arrives", ["before capture", "by DDL"])
def test_its_rows_are_sent_only_once_the_column_is_renamed(db, no_names, name, arrives):
    db.sql("CREATE TABLE t (id INT PRIMARY KEY); CREATE TABLE other (id INT PRIMARY KEY)")
    add = f"ALTER TABLE t ADD {name} INT DEFAULT 7"
    db.sql(add if arrives == "before capture" else "DO 0")
    start, known = db.position(), db.definitions()
    db.sql(add if arrives == "by DDL" else "DO 0")
    db.sql("BEGIN; INSERT INTO t VALUES (1, 1), (2, 2); INSERT INTO other VALUES (3); DELETE FROM t LIMIT 1; COMMIT")
    with pytest.raises(TableError, match=f"{name} starts with _cdc"):
        db.read("t")
    db.sql(f"ALTER TABLE t RENAME COLUMN {name} TO fine")
    (rows, copied), schema = db.read("t"), db.task("t").schema
    db.sql("INSERT INTO t VALUES (4, 4)")
    segments = db.segments(start, known)
    assert sent(segments, start) == [("other", 3), ("t", 4)]
    assert (gaps_in(segments), [schema_change for segment in segments for schema_change in segment.schema_changes]) == (
        {("t", False)},
        [],
    )
    assert all(gap.position < copied.replay_after for segment in segments for gap in segment.gaps)
    assert db.differences("t", replay(db, rows, segments, TableName(db.name, "t"), schema)) == []


@pytest.mark.needs("silent-cascades")
@pytest.mark.parametrize("name", NAMES)
def test_cascades_from_it_are_still_told(db, name):
    db.sql(
        f"CREATE TABLE parent ({name} INT PRIMARY KEY, secret INT); INSERT INTO parent VALUES (7, 1), (8, 1);"
        f"CREATE TABLE child (id INT PRIMARY KEY, up INT, FOREIGN KEY (up) REFERENCES parent ({name}) "
        "ON DELETE CASCADE ON UPDATE CASCADE)"
    )
    start, known = db.position(), db.definitions()
    db.sql(f"DELETE FROM parent WHERE {name} = 7; UPDATE parent SET {name} = 9; INSERT INTO child VALUES (1, 9)")
    segments, [key] = db.segments(start, known), db.task("child").schema.foreign_keys
    told = [
        (parent_changes.cause, row["_cdc_old"], row["_cdc_new"])
        for segment in segments
        for parent_changes in segment.parent_changes
        for row in parent_changes.rows.to_pylist()
    ]
    assert told == [(key.causes[0], {"c0": 7}, None), (key.causes[1], {"c0": 8}, {"c0": 9})]
    assert (sent(segments, start), gaps_in(segments)) == ([("child", 1)], {("parent", False)})
