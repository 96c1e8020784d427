"""The binlog reader: positions, large transactions, and what it does with events that are not rows."""

from contextlib import closing
from datetime import UTC, datetime

import pyarrow as pa
import pytest

from lakeflow_cdc.config.schema import SourceConfig
from lakeflow_cdc.model.errors import SourceError
from lakeflow_cdc.model.position import Cursor
from lakeflow_cdc.model.tables import TableName
from lakeflow_cdc.sources import open_source
from lakeflow_cdc.sources.mysql.binlog import reader
from lakeflow_cdc.sources.mysql.binlog.charsets import load_charsets
from lakeflow_cdc.sources.mysql.binlog.dump import dump
from lakeflow_cdc.sources.mysql.connection import Connection
from lakeflow_cdc.sources.mysql.packets import Block


def images(segments):
    return pa.concat_tables(changes.rows for segment in segments for changes in segment.changes)


def test_images_carry_their_operation_order_and_commit_time(db):
    db.sql("CREATE TABLE t (id INT PRIMARY KEY, v INT)")
    start, began = db.position(), datetime.now(UTC)
    db.sql("BEGIN; INSERT INTO t VALUES (1, 1), (2, 2); SAVEPOINT s; UPDATE t SET v = 5; COMMIT")
    middle = db.position()
    db.sql("DELETE FROM t WHERE id = 1")
    rows = db.logged(start).to_pydict()
    assert list(zip(rows["_cdc_op"], rows["id"], rows["v"], strict=True)) == [
        *[("c", 1, 1), ("c", 2, 2), ("b", 1, 1), ("u", 1, 5), ("b", 2, 2), ("u", 2, 5)],
        ("d", 1, 5),
    ]
    assert rows["_cdc_offset"] == [start.offset] * 6 + [middle.offset]
    assert rows["_cdc_sequence"][:6] == sorted(set(rows["_cdc_sequence"][:6]))
    assert all(began <= time <= datetime.now(UTC) for time in rows["_cdc_committed_at"])


def test_reading_ends_exactly_at_its_end(db):
    db.sql("CREATE TABLE t (id INT PRIMARY KEY)")
    start = db.position()
    db.sql("INSERT INTO t VALUES (1)")
    end = db.position()
    db.sql("INSERT INTO t VALUES (2)")
    segments = list(db.source.changes(Cursor(start), end, db.source.selection, 0))
    assert (images(segments)["id"].to_pylist(), segments[-1].end.position) == ([1], end)


def test_large_transaction_comes_in_parts_and_resumes_from_any_of_them(db, monkeypatch):
    monkeypatch.setattr(reader, "SEGMENT_BYTES", 100_000)
    db.fill("t", 20_000, "id INT PRIMARY KEY, v CHAR(200)", "n, REPEAT('a', 200)")
    start = db.position()
    db.sql("DELETE FROM t WHERE id = 1; UPDATE t SET v = REPEAT('b', 200); DELETE FROM t WHERE id = 2")
    segments = db.segments(start)
    parts = [index for index, segment in enumerate(segments) if segment.end.delivered]
    assert len(parts) > 2
    assert images(segments).num_rows == 2 * 19_999 + 2
    assert images(segments[: parts[0]])["id"].to_pylist() == [1]
    for index in (parts[0], parts[-1]):
        assert images(db.segments(segments[index].end)) == images(segments[index + 1 :])


def test_idle_log_still_moves_the_time(db):
    began = datetime.now(UTC)
    with closing(db.source.changes(Cursor(db.position()), None, db.source.selection, 0)) as segments:
        assert any(segment.complete_through and segment.complete_through > began for segment in segments)


def test_excluded_tables_are_not_decoded(db):
    db.sql("CREATE TABLE t (id INT PRIMARY KEY); CREATE TABLE no_key (id INT)")
    source, start = open_source("main", SourceConfig(**db.settings, exclude=["*.no_*"])), db.position()
    db.sql("INSERT INTO no_key VALUES (1); INSERT INTO t VALUES (2)")
    segments = list(source.changes(Cursor(start), db.position(), source.selection, 0))
    assert (images(segments)["id"].to_pylist(), [gap for one in segments for gap in one.gaps]) == ([2], [])


@pytest.mark.parametrize(
    ("script", "touched"),
    [
        ("CREATE TABLE made AS SELECT * FROM t; TRUNCATE made", ["made"]),
        ("CREATE TABLE IF NOT EXISTS t (id INT)", []),
        ("SET NAMES latin1; ALTER TABLE other COMMENT 'é'", ["other"]),
        ("SET sql_mode = 'ANSI_QUOTES'; /*!50000 TRUNCATE \"t\" */", ["t"]),
        (
            "CREATE VIEW v AS TABLE t; ANALYZE TABLE t; CREATE TRIGGER g BEFORE INSERT ON t FOR EACH ROW DO 0",
            [],
        ),
        ("XA START 'x'; INSERT INTO other VALUES (1); XA END 'x'; XA PREPARE 'x'; XA COMMIT 'x'", ["other"]),
        ("SET binlog_rows_query_log_events = ON; INSERT INTO t VALUES (1)", []),
        ("SET binlog_format = 'STATEMENT'; SET @v = 1; INSERT INTO other VALUES (@v)", ["t", "other", "made"]),
    ],
)
def test_statement_is_a_gap_in_just_the_tables_that_it_may_change(db, script, touched):
    db.sql("CREATE TABLE t (id INT PRIMARY KEY); CREATE TABLE other (id INT PRIMARY KEY)")
    start = db.position()
    db.sql(script)
    gaps = [gap for segment in db.segments(start) for gap in segment.gaps]
    assert [
        name for name in ("t", "other", "made") if any(gap.touches(TableName(db.name, name)) for gap in gaps)
    ] == touched


def test_xa_commit_whose_prepare_was_not_seen_is_a_gap_in_every_table(db):
    db.sql("CREATE TABLE t (id INT PRIMARY KEY)")
    db.sql("XA START 'early'; INSERT INTO t VALUES (1); XA END 'early'; XA PREPARE 'early'")
    start = db.position()
    db.sql("XA COMMIT 'early'")
    assert [(gap.database, gap.table) for segment in db.segments(start) for gap in segment.gaps] == [(None, None)]


@pytest.mark.parametrize(
    ("setting", "value", "usual", "gaps"),
    [("binlog_checksum", "NONE", "CRC32", 0), ("binlog_row_metadata", "MINIMAL", "FULL", 1)],
)
def test_setting_changed_while_reading(db, setting, value, usual, gaps):
    db.sql("CREATE TABLE t (id INT PRIMARY KEY)")
    start = db.position()
    db.sql(
        f"SET GLOBAL {setting} = {value}; INSERT INTO t VALUES (1); "
        f"SET GLOBAL {setting} = {usual}; INSERT INTO t VALUES (2)"
    )
    segments = db.segments(start)
    assert sum(len(segment.gaps) for segment in segments) == gaps
    assert images(segments)["id"].to_pylist() == [1, 2][gaps:]


def test_damaged_event_names_its_place(db):
    db.sql("CREATE TABLE t (v CHAR(9) PRIMARY KEY)")
    start = db.position()
    db.sql("INSERT INTO t VALUES ('untouched')")
    with closing(Connection(db.source.config)) as connection:
        log = reader.LogReader(
            Cursor(start), db.position(), db.source.selection, load_charsets(connection), datetime.now
        )
        blocks = (
            Block(one.data.replace(b"untouched", b"corrupted"), one.bounds, False) for one in dump(connection, start, 7)
        )
        with pytest.raises(SourceError, match=rf"offset \d+ of binlog file {start.file} is damaged: its checksum"):
            list(log.segments(blocks))


def test_another_file_under_the_same_number_is_refused(db):
    db.sql("CREATE TABLE t (id INT PRIMARY KEY)")
    start = db.position()
    db.sql("INSERT INTO t VALUES (1)")
    created = db.segments(start)[-1].end.file_created
    assert images(db.segments(Cursor(start, 0, created))).num_rows == 1
    with pytest.raises(SourceError, match="the binlog was reset"):
        db.segments(Cursor(start, 0, created - 1))
