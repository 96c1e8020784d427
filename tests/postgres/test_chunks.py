"""Splitting a table into chunks and reading them, with no slot and no job."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta
from itertools import pairwise

import pytest

from lakeflow_cdc.compute.arrow import boundaries_passed
from lakeflow_cdc.model.errors import DeniedError, OutdatedError, TableError, TransientError
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.rules.table_rule import TableRule
from lakeflow_cdc.model.schema.table import arrow_schema
from lakeflow_cdc.model.schema.text_columns import stacked
from lakeflow_cdc.model.state.chunks import Chunk
from lakeflow_cdc.sources.postgres.client.connection import connect
from lakeflow_cdc.sources.postgres.session import PostgresSession
from lakeflow_cdc.sources.postgres.snapshot import locks
from tests.support.crashes import at
from tests.support.pipelines import wait_for

WHOLE = Chunk(0, None, None)
TYPES = """
CREATE TYPE mood AS ENUM ('z', 'y', 'x', 'w', 'v', 'u', 't', 's', 'r', 'q', 'p', 'o', 'n', 'm', 'l', 'k', 'j', 'i');
CREATE DOMAIN temper AS mood; CREATE DOMAIN code AS char(5); CREATE DOMAIN small AS int CHECK (VALUE < 1000000);
CREATE TYPE pair AS (a int, b text)
"""
MIXED_CASE = "chr(CASE n % 2 WHEN 0 THEN 96 ELSE 64 END + n)"
# By type: the n-th key, and some keys at the edges.
KEYS = {
    "smallint": ("n * 1000 - 9000", ["-32768", "32767"]),
    "bigint": ("n * 1e15", ["-9223372036854775808", "9223372036854775807"]),
    "oid": ("(n * 200000000::bigint)::oid", ["0", "4294967295"]),
    "small": ("n * 50000", []),
    "numeric(9,3)": ("n / 8.0 - 1", ["NaN"]),
    "numeric": ("n * 1e40 / 7", ["NaN"]),
    "money": ("(n * 999.99 - 5000)::money", []),
    "real": ("n / 3.0", ["NaN", "-Infinity", "Infinity", "-0"]),
    "float8": ("n / 3e-200", ["NaN", "-Infinity", "Infinity"]),
    "date": ("date '1582-10-01' + n", ["-infinity", "0044-03-15 BC", "0001-01-01", "12000-01-01", "infinity"]),
    "timestamp": ("timestamp '2024-01-01' + n * interval '1.000001 s'", ["-infinity", "0001-01-01", "infinity"]),
    "timestamptz": ("timestamptz '2024-03-31 +05:45' + n * interval '1.5 h'", ["-infinity", "12000-01-01"]),
    "time": ("time '00:00' + n * interval '61.5 min'", ["24:00"]),
    "interval": ("n * interval '20 days -1 s'", []),
    "uuid": ("md5(n::text)::uuid", []),
    "bytea": ("decode(md5(n::text), 'hex')", ["", "\\x00", "\\x5c27"]),
    "text": ("md5(n::text) || '''\\%{}$1é'", [""]),
    "varchar(9) COLLATE words": (MIXED_CASE, []),
    "char(4)": ("n", []),
    "code": ("n", []),
    "bit(6)": ("n::bit(6)", []),
    "inet": ("('10.0.' || n * 7 || '.1')::inet", ["::1"]),
    "cidr": ("('10.0.' || n * 7 || '.0/24')::cidr", []),
    "mood": ("(enum_range(NULL::mood))[n]", []),
    "temper": ("(enum_range(NULL::mood))[n]", []),
    "pair": ("(n % 3, n)::pair", ["(,)", "(1,)"]),
    "int4range": ("int4range(n, 99)", ["empty"]),
    "int[]": ("ARRAY[n % 4, n]", ["{}", "{NULL}"]),
    "jsonb": ("to_jsonb(n * 7)", ["null", '"a"']),
}


@pytest.fixture
def session(db):
    """The schema gets a collation `words`, which sorts unlike bytes if the server was built with ICU."""
    has_icu = db.sql("SELECT FROM pg_collation WHERE collname = 'en-x-icu'")
    collation = "en-x-icu" if has_icu else "POSIX"
    db.sql(f'CREATE COLLATION words FROM "{collation}"')
    with closing(connect(db.config)) as connection:
        yield PostgresSession(connection, db.config, db.rule)


def name(db, table="t"):
    return TableName(db.name, table)


def rows_of(reader, chunk=WHOLE):
    return stacked([arrow_schema(reader.schema.columns).empty_table(), *(block.rows for block in reader.read(chunk))])


def split(db, session, chunk_rows, table="t"):
    """The sizes of the chunks. Each row must be in exactly one, and the lake must agree on which."""
    reader = session.table(name(db, table))
    boundaries = list(reader.boundaries(None, chunk_rows))
    chunks = [rows_of(reader, Chunk(number, *ends)) for number, ends in enumerate(pairwise([None, *boundaries, None]))]
    assert db.differences(table, stacked(chunks)) == []
    for number, rows in enumerate(chunks if boundaries and reader.schema.key_is_ordered else []):
        assert set(boundaries_passed(rows.drop_null(), boundaries, reader.schema)) <= {number}, table
    if boundaries:
        assert list(reader.boundaries(boundaries[0], chunk_rows)) == boundaries[1:]
    return [len(rows) for rows in chunks]


def test_keys_of_every_type(db, session):
    db.sql(TYPES)
    for number, (kind, (value, edges)) in enumerate(KEYS.items()):
        db.fill(f"t{number}", 18, f"k {kind} PRIMARY KEY", value)
        db.sql("; ".join(f"INSERT INTO t{number} VALUES ('{edge}')" for edge in edges) or "SELECT")
        sizes = split(db, session, 6, f"t{number}")
        assert len(sizes) >= 3, kind
        assert max(sizes) <= 11, kind


def test_no_boundary_is_a_value_that_lands_otherwise(db, session):
    edges = ["-infinity", "0044-03-15 BC", "0001-01-01", "2000-01-01", "2000-01-02", "12000-01-01", "infinity"]
    db.fill("t", len(edges), "k date PRIMARY KEY", f"(ARRAY{edges}::date[])[n]")
    assert list(session.table(name(db)).boundaries(None, 1)) == [("2000-01-02",)]


def test_citext_is_compared_by_its_own_operators_and_no_others(db, session):
    db.sql(f"CREATE EXTENSION citext SCHEMA {db.name}", user="postgres")
    db.sql(
        "CREATE DOMAIN login AS citext; "
        "CREATE FUNCTION never(login, citext) RETURNS bool LANGUAGE sql AS 'SELECT false'; "
        "CREATE OPERATOR >= (FUNCTION = never, LEFTARG = login, RIGHTARG = citext); "
        "CREATE FUNCTION format(text, citext) RETURNS text LANGUAGE sql AS 'SELECT ''wrong'''"
    )
    db.fill("t", 18, "k login PRIMARY KEY", MIXED_CASE)
    assert split(db, session, 6) == [6, 6, 6]
    db.fill("u", 18, "a citext, b int, PRIMARY KEY (a, b)", "CASE n % 4 WHEN 0 THEN 'A' ELSE 'a' END, n")
    assert split(db, session, 5, "u") == [5, 5, 5, 3]


@pytest.mark.parametrize(
    "index", ["(a, b, c)", "(a, b DESC, c) INCLUDE (v)", "(a DESC NULLS LAST, b NULLS FIRST, c DESC)"]
)
def test_composite_key_is_read_through_its_index(db, session, index):
    columns = "a bool NOT NULL, b text COLLATE words NOT NULL, c int NOT NULL, v int"
    db.fill("t", 6000, columns, "n % 2 = 0, (ARRAY['a', 'B', 'c'])[1 + n % 3], n, n")
    db.sql(f"CREATE UNIQUE INDEX i ON t {index}; ALTER TABLE t REPLICA IDENTITY USING INDEX i; ANALYZE t")
    assert split(db, session, 700) == [700] * 8 + [400]
    with closing(connect(db.config)) as connection, connection.transaction():
        reader = PostgresSession(connection, db.config, db.rule).table(name(db))
        boundaries = reader.boundaries(("false", "a", "5900"), 10)
        chunks = [Chunk(1, *ends) for ends in pairwise(next(boundaries) for _ in range(4))]
        assert [len(rows_of(reader, chunk)) for chunk in chunks] == [10] * 3
        counts = f"SELECT seq_scan FROM pg_stat_xact_user_tables WHERE relid = '{db.name}.t'::regclass"
        assert connection.value(counts) == 0


def test_dense_integers_are_cut_by_calculation(db, session):
    db.fill("t", 30)
    assert session.table(name(db)).integer_keys() == range(1, 31)
    assert split(db, session, 10) == [10, 10, 10]


@pytest.mark.parametrize(
    ("index", "sizes"),
    [("(k, v)", [12, 10, 10]), ("(k COLLATE words)", [32]), ("(k) WHERE v > 1", [32]), ("(v, k)", [32])],
)
def test_key_of_a_rule_is_split_only_by_an_index_in_its_order(db, session, index, sizes):
    db.fill("t", 30, "k text, v int", "n, n")
    db.sql(f"ALTER TABLE t REPLICA IDENTITY FULL; CREATE INDEX ON t {index}; INSERT INTO t VALUES (NULL), (NULL)")
    db.rules["t"] = TableRule(key=("k",))
    assert split(db, session, 10) == sizes


def test_partitions_are_read_and_inheriting_tables_are_not(db, session):
    db.sql(
        "CREATE TABLE t (id int PRIMARY KEY) PARTITION BY HASH (id); "
        "CREATE TABLE t0 PARTITION OF t FOR VALUES WITH (MODULUS 2, REMAINDER 0); "
        "CREATE TABLE t1 PARTITION OF t FOR VALUES WITH (MODULUS 2, REMAINDER 1); "
        "INSERT INTO t SELECT n * n FROM generate_series(1, 30) n"
    )
    db.fill("parent", 5)
    db.sql("CREATE TABLE child () INHERITS (parent); INSERT INTO child VALUES (1, 1), (99, 1)")
    assert (split(db, session, 10), split(db, session, 10, "parent")) == ([10, 10, 10], [5])
    assert [session.size(name(db, table)).rows for table in ("t", "parent")] == [30, 5]
    assert session.tables() == [name(db, table) for table in ("child", "parent", "t")]
    assert session.catalog()[name(db, "child")] == ["id", "v"]


def test_size_needs_no_statistics_and_counts_toast(db, session):
    db.fill("t", 100_000)
    db.sql("CREATE TABLE wide (id int PRIMARY KEY, v text); ALTER TABLE wide ALTER v SET STORAGE EXTERNAL")
    db.sql("INSERT INTO wide SELECT n, repeat('x', 50000) FROM generate_series(1, 20) n")
    assert session.size(name(db)).rows == pytest.approx(100_000, rel=0.25)
    db.sql("ANALYZE t")
    assert session.size(name(db)).rows == 100_000
    assert session.size(name(db, "wide")).row_bytes == pytest.approx(50_000, rel=0.25)
    assert session.size(name(db, "gone")).rows == 0


def test_table_that_cannot_be_replicated_is_listed_and_refused(db, session):
    db.fill("t", 1, "v int", "n")
    db.sql("CREATE TABLE secret (id int PRIMARY KEY); INSERT INTO secret VALUES (1)", user="postgres")
    assert session.tables() == [name(db, "secret"), name(db)]
    with pytest.raises(TableError, match="REPLICA IDENTITY FULL"):
        session.table(name(db))
    with pytest.raises(DeniedError, match="GRANT SELECT"):
        session.table(name(db, "secret"))
    assert session.size(name(db, "secret")).rows == 0


def test_only_the_low_watermark_needs_the_slot(db, session):
    before = session.start_position()
    db.fill("t", 1)
    assert session.oldest_position() < before < session.position()
    with pytest.raises(TransientError, match="slot"):
        session.low_watermark()


def test_restore_is_suspected_after_a_restart(db, session):
    [(started,)] = db.sql("SELECT pg_postmaster_start_time()")
    times = (session.now(), started - timedelta(seconds=1), None)
    assert [session.may_be_restored(session.position(), time) for time in times] == [False, True, True]


def test_chunk_that_waits_behind_a_rewrite_has_its_rows(db, session):
    db.fill("t", 5)
    reader = session.table(name(db))
    with db.connect() as other, ThreadPoolExecutor(1) as pool:
        other.execute("BEGIN; TRUNCATE t; INSERT INTO t VALUES (7, 7)")
        read = pool.submit(rows_of, reader)
        wait_for(lambda: db.sql("SELECT FROM pg_locks WHERE relation = 't'::regclass AND NOT granted"), every=0.01)
        other.execute("COMMIT")
    assert db.differences("t", read.result()) == []
    assert db.sql("SELECT FROM pg_locks WHERE relation = 't'::regclass") == []


@pytest.mark.parametrize(
    "ddl",
    [
        "ALTER TABLE t RENAME v TO x; ALTER TABLE t ADD v int",
        "ALTER TABLE t ALTER v TYPE int USING v + 1",
        "DROP TABLE t",
    ],
)
def test_ddl_just_before_the_lock_voids_the_copy(db, session, ddl):
    db.fill("t", 5)
    with at("postgres.lock", lambda **_: db.sql(ddl)), pytest.raises(OutdatedError):
        rows_of(session.table(name(db)))


def test_boundary_that_is_no_longer_a_label_voids_the_copy(db, session):
    db.sql(f"{TYPES}; CREATE TABLE t (k mood PRIMARY KEY); ALTER TYPE mood RENAME VALUE 'x' TO 'other'")
    with pytest.raises(OutdatedError, match="type of its key"):
        rows_of(session.table(name(db)), Chunk(1, ("x",), None))


def test_key_that_changes_its_type_between_two_boundaries_voids_the_copy(db, session):
    db.fill("t", 9, "k int PRIMARY KEY", "n * n")
    boundaries = session.table(name(db)).boundaries(None, 2)
    assert next(boundaries) == ("9",)
    db.sql("ALTER TABLE t ALTER k TYPE uuid USING md5(k::text)::uuid")
    with pytest.raises(OutdatedError):
        next(boundaries)


def test_locked_table_is_given_up_and_the_session_goes_on(db, session, monkeypatch):
    monkeypatch.setattr(locks, "LOCK_SECONDS", 0.05)
    db.fill("t", 5)
    with db.connect() as other:
        other.execute("BEGIN; LOCK t")
        reader = session.table(name(db))
        for work in (lambda: rows_of(reader), reader.integer_keys, lambda: session.size(name(db))):
            with pytest.raises(TransientError, match="lock timeout"):
                work()
        other.execute("COMMIT")
    assert len(rows_of(reader)) == 5
