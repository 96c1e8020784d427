"""The row images that a real server's messages become."""

from datetime import UTC, datetime, timedelta

import pytest

from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.log.segment import MAJOR, MINOR, SEQUENCE, UNCHANGED
from lakeflow_cdc.model.schema.table import COMMITTED_AT, OP
from tests.support.postgres.streams import decoded, described, flushed, make_slot, read

LARGE = "x" * 3000
TOASTED = """
CREATE TABLE t (id INT PRIMARY KEY, v INT, body TEXT); ALTER TABLE t ALTER body SET STORAGE EXTERNAL;
INSERT INTO t VALUES (1, 0, repeat('x', 3000))
"""


def images(db, start, **options):
    rows = decoded(read(db, start), described(db), **options)
    own = rows.column_names[: rows.column_names.index(OP)]
    return [(row[OP], *map(row.get, own), row.get(UNCHANGED)) for row in rows.to_pylist()]


def test_each_change_has_its_images_position_and_number(db):
    db.sql("CREATE TABLE t (id INT PRIMARY KEY, v TEXT, d DATE)")
    start = make_slot(db)
    db.sql("""
        INSERT INTO t VALUES (1, 'é', NULL), (2, '', '10000-01-01'); UPDATE t SET v = NULL WHERE id = 1;
        UPDATE t SET id = 3 WHERE id = 1; DELETE FROM t WHERE id = 2""")
    between = flushed(db)
    db.sql("INSERT INTO t VALUES (4)")
    rows = decoded(read(db, start), described(db))
    assert rows.column_names == ["id", "v", "d", OP, COMMITTED_AT, MAJOR, MINOR, SEQUENCE, UNCHANGED, "_cdc_text_d"]
    assert list(zip(*rows.select([OP, SEQUENCE, "id", "v", UNCHANGED]).to_pydict().values(), strict=True)) == [
        ("c", 2, 1, "é", None),
        ("c", 4, 2, "", None),
        ("b", 5, 1, None, ["v", "d"]),
        ("u", 6, 1, None, None),
        ("b", 7, 1, None, ["v", "d"]),
        ("u", 8, 3, None, None),
        ("d", 9, 2, None, ["v", "d"]),
        ("c", 2, 4, None, None),
    ]
    *first, second = (row[MAJOR] << 32 | row[MINOR] for row in rows.to_pylist())
    assert len(set(first)) == 1
    assert start < first[0] < between <= second
    assert abs(rows[COMMITTED_AT][0].as_py() - datetime.now(UTC)) < timedelta(minutes=10)


def test_an_unchanged_large_value_is_listed_and_a_null_is_not(db):
    db.sql(TOASTED)
    start = make_slot(db)
    db.sql("UPDATE t SET v = 1; UPDATE t SET id = 2; UPDATE t SET body = NULL")
    old = (None, None, ["v", "body"])
    assert images(db, start) == [
        *[("b", 1, *old), ("u", 1, 1, None, ["body"])],
        *[("b", 1, *old), ("u", 2, 1, None, ["body"])],
        *[("b", 2, *old), ("u", 2, 1, None, None)],
    ]


@pytest.mark.parametrize("key_names", [("id",), ()])
def test_a_whole_old_row_gives_the_unchanged_value(db, key_names):
    db.sql(f"{TOASTED}; ALTER TABLE t REPLICA IDENTITY FULL")
    start = make_slot(db)
    db.sql("UPDATE t SET v = NULL; DELETE FROM t")
    wanted = [("b", 1, 0, LARGE, None), ("u", 1, None, LARGE, None), ("d", 1, None, LARGE, None)]
    assert images(db, start, key_names=key_names) == wanted
    assert UNCHANGED not in decoded(read(db, start), described(db)).column_names


def test_a_large_key_comes_from_the_old_key(db):
    db.sql("""
        CREATE TABLE t (id TEXT PRIMARY KEY, v INT); ALTER TABLE t ALTER id SET STORAGE EXTERNAL;
        INSERT INTO t VALUES (repeat('x', 2500), 0)""")
    start = make_slot(db)
    db.sql("UPDATE t SET v = 1")
    assert images(db, start) == [("b", "x" * 2500, None, ["v"]), ("u", "x" * 2500, 1, None)]


@pytest.mark.parametrize("key_names", [("v",), ()])
def test_an_old_image_that_cannot_find_its_row_is_refused(db, key_names):
    db.fill("t", 1)
    start = make_slot(db)
    db.sql("UPDATE t SET v = 1")
    with pytest.raises(TableError, match="without the value of v"):
        images(db, start, key_names=key_names)


def test_rows_of_several_layouts_stay_in_order(db):
    db.sql("""
        CREATE TABLE t (id INT PRIMARY KEY, gone INT, v TEXT) PARTITION BY RANGE (id);
        CREATE TABLE low PARTITION OF t FOR VALUES FROM (0) TO (10);
        CREATE TABLE high (v TEXT, gone INT, id INT NOT NULL); ALTER TABLE t ATTACH PARTITION high DEFAULT""")
    start = make_slot(db)
    db.sql("""
        INSERT INTO t VALUES (1, 0, 'a'), (11, 0, 'b'), (2, 0, 'c');
        ALTER TABLE t DROP gone, ADD added INT DEFAULT 7;
        UPDATE t SET id = 12, added = 8 WHERE id = 1; UPDATE t SET v = 'd' WHERE id = 2""")
    assert images(db, start, missing="7") == [
        *[("c", 1, "a", 7, None), ("c", 11, "b", 7, None), ("c", 2, "c", 7, None)],
        *[("d", 1, None, None, ["v", "added"]), ("c", 12, "a", 8, None)],
        *[("b", 2, None, None, ["v", "added"]), ("u", 2, "d", 7, None)],
    ]


def test_origins_types_and_messages_are_passed_over_and_a_truncate_is_numbered(db):
    db.sql("CREATE TYPE mood AS ENUM ('ok'); CREATE TABLE t (id INT PRIMARY KEY, v mood)")
    start = make_slot(db)
    with db.connect(user="postgres") as connection:
        connection.execute(f"SELECT pg_replication_origin_create('{db.name}')")
        connection.execute(f"SELECT pg_replication_origin_session_setup('{db.name}')")
        connection.execute("SELECT pg_logical_emit_message(true, 'a', 'b'); TRUNCATE t; INSERT INTO t VALUES (1, 'ok')")
    [stretch] = read(db, start)
    table = described(db)
    assert stretch.batch.subjects[stretch.batch.subject_numbers[0]] == {table.oid}
    assert decoded([stretch], table).select(["v", SEQUENCE]).to_pylist() == [{"v": "ok", SEQUENCE: 4}]
