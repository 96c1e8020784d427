"""What capture and the look for new tables ask of the server, as its tables multiply."""

import random

import pytest

from lakeflow_cdc.model.names import Selection, TableName
from lakeflow_cdc.model.text.globs import literal_glob
from lakeflow_cdc.sources.mysql.binlog import reader, schema_history
from lakeflow_cdc.sources.mysql.client.connection import Connection, quote
from lakeflow_cdc.sources.mysql.config.keys import MySqlConfig
from lakeflow_cdc.sources.registry import open_source
from tests.support.crashes import at

NAMES = ["t", "T", "t1", "t.1", "t*", "t[1]", "t`1", "é", "t'1%"]


@pytest.fixture
def answers(monkeypatch):
    """The rows of each answer that the server has given."""
    found, query = [], Connection.query

    def recording(*arguments):
        found.append(rows := query(*arguments))
        return rows

    monkeypatch.setattr(Connection, "query", recording)
    return found


def listed(db, *globs):
    with open_source("main", MySqlConfig(**db.server.source(*globs)), db.rule).connect() as session:
        return session.tables()


def test_server_sends_only_the_names_that_the_globs_spell_out(db, answers):
    db.sql("CREATE TABLE t (id INT); CREATE TABLE u (id INT)")
    for glob, rows in ((f"{db.name}.t", 1), (f"{db.name}.*", 2), (f"{db.name}_other.*", 0)):
        assert len(listed(db, glob)) == len(answers[-1]) == rows


def test_narrowed_list_lacks_no_table_that_a_glob_matches(db):
    db.sql("; ".join(f"CREATE TABLE {quote(name)} (id INT)" for name in NAMES))
    tables, dice = sorted(TableName(db.name, name) for name in NAMES), random.Random(0)
    globs = [glob for table in tables for glob in (str(table), table.quoted, f"{db.name}.{literal_glob(table.table)}")]
    globs += [f"{db.name}.{part}" for part in ("t?", "[tT]", "[!t]", "😀")] + [f"{db.name[:-1]}?.t", f"{db.name}*1"]
    for chosen in [*([glob] for glob in globs), *(dice.sample(globs, 3) for _ in range(10))]:
        assert listed(db, *chosen) == [table for table in tables if table in Selection(tuple(chosen))], chosen


def test_listing_the_tables_again_reads_no_table_map_and_no_definition_again(db, monkeypatch):
    monkeypatch.setattr(schema_history, "_RELIST_SECONDS", -1)
    monkeypatch.setattr(reader, "SEGMENT_BYTES", 1)
    db.fill("t", 1, "id INT PRIMARY KEY, v LONGBLOB")
    start, known = db.position(), db.definitions()
    db.sql("; ".join(f"UPDATE t SET v = REPEAT('{letter}', 1 << 20)" for letter in "abc"))
    with at("capture.table_map", lambda **_: None) as maps:
        segments = db.segments(start, known)
    assert sum(bool(segment.changes) for segment in segments) == 3
    assert len(maps) == 1
    assert not any(segment.definitions for segment in segments)
