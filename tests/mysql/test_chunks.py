"""Chunks cover every key once, whatever the key is."""

from itertools import pairwise

import pyarrow as pa
import pytest

from lakeflow_cdc.compute.arrow import boundaries_passed
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.rules.table_rule import TableRule
from lakeflow_cdc.model.schema.text_columns import stacked
from lakeflow_cdc.model.state.chunks import Chunk
from tests.support import servers

ROWS, CHUNK_ROWS = 200, 30
KEYS = {
    "dense": ("k INT PRIMARY KEY", "n - 50"),
    "every third": ("k INT PRIMARY KEY", "3 * n"),
    "sparse": ("k BIGINT UNSIGNED PRIMARY KEY", "IF(n < 190, n, 18446744073709551615 - n)"),
    "descending": ("k INT, PRIMARY KEY (k DESC)", "n"),
    "composite": ("a INT, b SMALLINT, PRIMARY KEY (b, a DESC)", "n, n MOD 3"),
    "collated": (
        "k VARCHAR(9) COLLATE utf8mb4_general_ci PRIMARY KEY",
        "CONCAT(ELT(1 + n MOD 6, 'a', 'B', '_', 'É', '''', '\\\\'), n)",
    ),
    "no pad": (
        f"k VARCHAR(9) COLLATE utf8mb4_{'0900_as_cs' if servers.has('mysql') else 'nopad_bin'} PRIMARY KEY",
        "CONCAT(n DIV 4, ELT(1 + n MOD 4, 'a', 'A', 'a ', '🧪'))",
    ),
    "latin1": ("k CHAR(9) CHARSET latin1 PRIMARY KEY", "CONCAT(ELT(1 + n MOD 4, 'ä', 'Z', '€', 'a'), n)"),
    "unique index": ("v INT, k INT NOT NULL, UNIQUE (v), UNIQUE (k)", "NULL, n"),
    "gbk": ("k VARCHAR(9) CHARSET gbk PRIMARY KEY", "CONCAT(ELT(1 + n MOD 4, '仓', 'Z', '库', 'a'), n)"),
    "utf16": ("k CHAR(9) CHARSET utf16 PRIMARY KEY", "CONCAT(ELT(1 + n MOD 4, 'ä', 'Z', '🧪', 'a'), n)"),
    "prefix": ("k TEXT, PRIMARY KEY (k(5))", "CONCAT(n, REPEAT('x', 20))"),
    "enum": ("e ENUM('z', 'it''s', 'a,\\\\', '2'), k INT, PRIMARY KEY (e DESC, k)", "1 + n MOD 4, n"),
    "set": ("s SET('z', 'a', 'm'), k INT, PRIMARY KEY (s, k)", "n MOD 8, n"),
    "binary": ("k VARBINARY(4) PRIMARY KEY", "CONCAT(CHAR(n DIV 2 * 2), IF(n MOD 2, X'00', ''))"),
    "uuid": ("k BINARY(16) PRIMARY KEY", "UNHEX(LEFT(SHA2(n, 256), 30))"),
    "times": (
        "y YEAR, d DATE, t TIMESTAMP(3), PRIMARY KEY (y, d, t)",
        "1990 + n MOD 2, 20200101 + n MOD 3, FROM_UNIXTIME(1e9 + n / 8)",
    ),
    "time": ("k TIME(2) PRIMARY KEY", "SEC_TO_TIME(n * 9000.25 - 900000)"),
    "decimal": ("k DECIMAL(50,25) PRIMARY KEY", "(n - 100) * 0.0000000000000000000000001 + 1000000"),
    "float": ("k FLOAT PRIMARY KEY", "n / 10"),
    "bit": ("a BIT(1), b BIT(64), PRIMARY KEY (a, b)", "n MOD 2, 18446744073709551615 - n"),
}
if servers.has("mariadb"):
    KEYS["address"] = (
        "a UUID, b INET6, PRIMARY KEY (a, b)",
        "INSERT(INSERT(MD5(n DIV 2), 13, 1, '1'), 17, 1, '8'), CONCAT('::', n)",
    )


@pytest.mark.parametrize("key", KEYS)
def test_chunks_hold_each_row_once_and_know_which_is_theirs(db, key):
    db.fill("t", ROWS, *KEYS[key])
    db.sql("ANALYZE TABLE t")
    boundaries = db.boundaries("t", CHUNK_ROWS)
    chunks = [Chunk(number, *limits) for number, limits in enumerate(pairwise([None, *boundaries, None]))]
    parts = [db.read("t", chunk)[0] for chunk in chunks]
    whole = pa.concat_tables(parts)
    assert db.differences("t", whole) == []
    assert max(map(len, parts)) <= CHUNK_ROWS
    assert len(parts) <= ROWS // CHUNK_ROWS + 2

    owners = [chunk.number for chunk, part in zip(chunks, parts, strict=True) for _ in range(len(part))]
    with db.source.connect() as session:
        table = session.table(TableName(db.name, "t"))
        for chunk in chunks:
            assert table.keys_in_chunk(chunk, whole).tolist() == [owner == chunk.number for owner in owners]
    if table.schema.key_is_ordered:
        assert boundaries_passed(whole, boundaries, table.schema).tolist() == owners
    assert db.boundaries("t", CHUNK_ROWS, after=boundaries[1]) == boundaries[2:]


@pytest.mark.parametrize(
    ("table", "rule", "key", "enforced", "chunks"),
    [
        ("a INT NOT NULL, b INT NOT NULL, UNIQUE (a, b), UNIQUE (b)", None, ["b"], True, 4),
        ("a INT UNIQUE, b INT", None, [], True, 1),
        ("a INT UNIQUE, b INT", ("A",), ["a"], True, 4),
        ("a INT, b INT, KEY (b, a)", ("a", "b"), ["b", "a"], False, 4),
        ("a INT PRIMARY KEY, b INT", ("b",), ["b"], False, 1),
        ("a INT PRIMARY KEY, b INT", (), [], True, 1),
    ],
)
def test_choice_of_key(db, table, rule, key, enforced, chunks):
    db.fill("t", 40, table, "n, n")
    db.rules["t"] = TableRule(rule)
    schema = db.task("t").schema
    assert (schema.key_names, schema.key_is_enforced, len(db.boundaries("t", 10)) + 1) == (key, enforced, chunks)


@pytest.mark.parametrize(
    ("table", "values"),
    [
        ("a INT, b INT, UNIQUE (a, b)", "NULLIF(n DIV 9, 2), NULLIF(n MOD 9, 3)"),
        (
            "a DATE, b INT, PRIMARY KEY (a, b)",
            "ELT(1 + n MOD 5, 0, '2020-02-31', '2020-03-00', '2020-03-01', 20200101), n",
        ),
    ],
)
def test_chunks_hold_keys_that_land_with_null_in_them(db, table, values):
    db.fill("numbers", 90, "n INT", "n")
    db.sql(
        f"SET sql_mode = 'ALLOW_INVALID_DATES'; CREATE TABLE t ({table}); INSERT INTO t SELECT {values} FROM numbers"
    )
    db.rules["t"] = TableRule(("a", "b"))
    boundaries = db.boundaries("t", 10)
    whole = stacked(db.read("t", Chunk(0, *limits))[0] for limits in pairwise([None, *boundaries, None]))
    assert db.differences("t", whole) == []
    assert max(boundaries_passed(whole, boundaries, db.task("t").schema)) == len(boundaries) > 2


def test_empty_table_is_one_chunk(db):
    db.sql("CREATE TABLE t (id INT PRIMARY KEY)")
    rows, copied = db.read("t")
    assert (db.boundaries("t", 10), rows.num_rows, copied.rows) == ([], 0, 0)


@pytest.mark.parametrize("key", ["composite", "collated", "enum", "latin1", "times"])
def test_a_chunk_reads_only_its_part_of_the_index(db, key):
    db.fill("t", 5000, *KEYS[key])
    chunk = Chunk(1, *db.boundaries("t", 100)[20:22])

    def index_reads():
        return sum(
            int(value)
            for _, value in db.sql(
                "SHOW GLOBAL STATUS WHERE variable_name IN ('Handler_read_next', 'Handler_read_prev')"
            )
        )

    before = index_reads()
    assert db.read("t", chunk)[0].num_rows == 100
    assert index_reads() - before < 1000
