"""COPY, where its framing is awkward and where it ends early."""

import uuid
from contextlib import closing
from dataclasses import replace

import pytest

from lakeflow_cdc.model.errors import SourceError, TableError, TransientError
from lakeflow_cdc.sources.postgres.client.connection import connect
from lakeflow_cdc.sources.postgres.schema.definition import PgColumn, PgType
from lakeflow_cdc.sources.postgres.snapshot import copy_out
from lakeflow_cdc.sources.postgres.snapshot.copy_out import read_blocks

TEXT = PgColumn(1, "t", PgType("text"), 25, -1, "text", 0)
AWKWARD = [
    "\ufeffa",
    None,
    None,
    "",
    "\\.",
    "\n",
    "a\r\nb",
    "\r",
    '"',
    ",",
    "-",
    "\\N",
    " ",
    "x" * 3_000_000,
    "\ufeff",
    None,
]
ENDLESS = "SELECT generate_series(1, 1e15::bigint)::text"


@pytest.fixture
def connection(db):
    with closing(connect(db.config)) as connection:
        yield connection


def texts_in(blocks):
    return [text for block in blocks for text in block.rows["t"].to_pylist()]


@pytest.mark.parametrize("width", [1, 2])
@pytest.mark.parametrize("block_bytes", [3, copy_out.BLOCK_BYTES])
def test_awkward_texts_survive_wherever_a_block_begins(connection, monkeypatch, width, block_bytes):
    monkeypatch.setattr(copy_out, "BLOCK_BYTES", block_bytes)
    connection.query("CREATE TEMP TABLE awkward AS SELECT unnest($1::text[]) t", AWKWARD)
    columns = [TEXT, replace(TEXT, name="u")][:width]
    blocks = list(read_blocks(connection, f"SELECT {', '.join('t' * width)} FROM awkward", columns))
    assert texts_in(blocks) == AWKWARD
    assert all(block.rows[0].equals(block.rows[width - 1]) for block in blocks)


def test_every_escape_is_undone(connection):
    texts = ["".join(map(chr, range(1, 128))), "\\", "\\\\n\\\n", "\\t\t\\", None, "\\\\N", ""]
    connection.query("CREATE TEMP TABLE escaped AS SELECT unnest($1::text[]) t", texts)
    assert texts_in(read_blocks(connection, "SELECT t FROM escaped", [TEXT])) == texts


def test_row_that_does_not_fit_its_columns_is_not_quoted(connection):
    with pytest.raises(TableError, match="does not fit its columns") as raised:
        texts_in(read_blocks(connection, "SELECT 'secret'", [replace(TEXT, type=PgType("int4"))]))
    assert raised.value.__suppress_context__


def test_no_rows_give_no_block_and_one_null_gives_one_row(connection):
    assert list(read_blocks(connection, "SELECT 'a' WHERE false", [TEXT])) == []
    assert texts_in(read_blocks(connection, "SELECT NULL::text", [TEXT])) == [None]


def test_blocks_stay_small_when_rows_grow(connection):
    select = "SELECT repeat('x', CASE WHEN n > 50000 THEN 100000 ELSE 1 END) FROM generate_series(1, 50200) n"
    sizes = [(len(block.rows), block.rows.nbytes) for block in read_blocks(connection, select, [TEXT])]
    assert sum(rows for rows, _ in sizes) == 50_200
    assert max(size for _, size in sizes) < 2 * copy_out.BLOCK_BYTES


@pytest.mark.parametrize(
    "select", ["SELECT (1 / 0)::text", "SELECT repeat('x', 1000 + 1 / (5000 - n)) FROM generate_series(1, 5000) n"]
)
def test_error_is_raised_and_leaves_the_connection_usable(connection, select):
    with pytest.raises(SourceError, match="division by zero"):
        texts_in(read_blocks(connection, select, [TEXT]))
    assert connection.value("SELECT 1") == 1


def test_connection_that_ends_in_the_middle_is_an_outage(db, connection):
    pid, blocks = connection.value("SELECT pg_backend_pid()"), read_blocks(connection, ENDLESS, [TEXT])
    next(blocks)
    db.sql(f"SELECT pg_terminate_backend({pid})", user="postgres")
    with pytest.raises(TransientError):
        texts_in(blocks)


def test_closing_early_ends_the_query_and_leaves_the_connection_usable(connection):
    with closing(read_blocks(connection, ENDLESS, [TEXT])) as blocks:
        assert next(blocks).rows["t"][0].as_py() == "1"
    assert texts_in(read_blocks(connection, "SELECT 'next'", [TEXT])) == ["next"]


@pytest.mark.parametrize(("encoding", "stored"), [("SQL_ASCII", "ff"), ("WIN1252", "81")])
def test_text_with_no_form_in_utf8_stops_its_table(db, encoding, stored):
    name = f"db_{uuid.uuid4().hex[:8]}"
    db.server.sql(f"CREATE DATABASE {name} TEMPLATE template0 ENCODING {encoding}", user="postgres")
    try:
        with closing(connect(db.config.model_copy(update={"database": name}))) as connection:
            assert texts_in(read_blocks(connection, "SELECT 'é'", [TEXT])) == ["é"]
            with pytest.raises(TableError, match="not valid UTF-8"):
                texts_in(read_blocks(connection, f"SELECT convert_from('\\x{stored}', '{encoding}')", [TEXT]))
    finally:
        db.server.sql(f"DROP DATABASE {name} WITH (FORCE)", user="postgres")
