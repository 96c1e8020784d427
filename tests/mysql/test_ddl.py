"""What the log reader makes of DDL, judged by the server's own rows and catalog."""

import os
import random
from collections import Counter
from dataclasses import replace

import pytest

from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.sources.mysql.binlog.schema_entries import SchemaEntry
from tests.support.cases import CASES
from tests.support.following import follow
from tests.support.random_ddl import RandomDdl

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "1"))
pytestmark = pytest.mark.usefixtures("no_names")


@pytest.mark.parametrize("seed", range(4 * ROUNDS))
def test_random_ddl_is_followed_exactly_or_is_a_gap(db, seed):
    migrator, outcomes = RandomDdl(db, random.Random(seed)), Counter()
    migrator.create("t")
    for _ in range(40):
        migrator.write("t")
        migrator.done.clear()
        try:
            gaps, _ = follow(db, lambda: (migrator.alter("t"), migrator.write("t", 2)))
            assert not [gap for gap in gaps if "leads to" in gap.reason or "not understood" in gap.reason]
        except AssertionError as error:
            raise AssertionError(f"{migrator.done}\n{db.sql('SHOW CREATE TABLE t')}") from error
        outcomes[bool(gaps)] += 1
    assert outcomes[False] > outcomes[True]


@pytest.mark.parametrize("seed", range(3 * ROUNDS))
def test_backlog_of_ddl_is_read_with_the_definitions_of_its_time(db, seed):
    migrator, start = RandomDdl(db, random.Random(seed)), db.position()
    migrator.create("t")
    shapes = []
    for _ in range(25):
        migrator.alter("t")
        before = db.position()
        migrator.write("t")
        shapes.append((before, db.task("t").schema.fingerprint))
    segments, read = db.segments(start), 0
    for changes in (changes for segment in segments for changes in segment.changes):
        offset = changes.rows["_cdc_offset"][0].as_py()
        assert changes.fingerprint == [shape for position, shape in shapes if position.minor <= offset][-1]
        read += 1
    assert read >= 20
    assert not [
        gap.reason
        for segment in segments
        for gap in segment.gaps
        if "definition" in gap.reason or "names" in gap.reason
    ]


TABLE = """
CREATE TABLE p (id INT PRIMARY KEY, n INT); INSERT INTO p VALUES (1, 1);
CREATE TABLE t (id INT AUTO_INCREMENT PRIMARY KEY, n INT, s VARCHAR(5), e ENUM('a', 'b'), KEY i (n), g INT AS (n + 1));
INSERT INTO t (n, s, e) VALUES (1, 'x ', 'b'), (NULL, 'é', 'a')
"""
GHOST = (
    "CREATE TABLE _t_gho LIKE t; ALTER TABLE _t_gho {}; "
    "INSERT IGNORE INTO _t_gho (id, n, {}, e) SELECT id, n, s, e FROM t {};"
)
SWAP = "RENAME TABLE t TO _t_del, _t_gho TO t"


@pytest.mark.parametrize(
    "script",
    [
        "ALTER TABLE t ADD INDEX (s), DROP INDEX i, COMMENT 'x', AUTO_INCREMENT = 99, ALGORITHM = INPLACE, LOCK = NONE",
        "CREATE INDEX j USING BTREE ON t (s(2) DESC); DROP INDEX j ON t; CREATE UNIQUE INDEX u ON t (s)",
        "CREATE FULLTEXT INDEX f ON t (s); OPTIMIZE TABLE t; ANALYZE TABLE t",
        "ALTER TABLE t ENGINE = InnoDB ROW_FORMAT = COMPACT; ALTER TABLE t FORCE; "
        "/*!40000 ALTER TABLE t DISABLE KEYS */;",
        "ALTER TABLE t ALTER s SET DEFAULT 'a,b', RENAME INDEX i TO j, "
        "ADD CONSTRAINT c CHECK (n > 0 OR s IN ('a', 'b'))",
        "ALTER TABLE t MODIFY s VARCHAR(50) COMMENT 'wider', MODIFY e ENUM('c', 'b', 'a') NOT NULL",
        "ALTER TABLE t ADD CONSTRAINT k FOREIGN KEY (n) REFERENCES p (id); ALTER TABLE t DROP FOREIGN KEY k",
        "ALTER TABLE t PARTITION BY RANGE (id) (PARTITION a VALUES LESS THAN (9)); "
        "ALTER TABLE t ADD PARTITION (PARTITION b VALUES LESS THAN (99)); "
        "ALTER TABLE t REORGANIZE PARTITION a, b INTO (PARTITION c VALUES LESS THAN MAXVALUE); "
        "ALTER TABLE t REMOVE PARTITIONING",
        "ALTER TABLE t DEFAULT CHARACTER SET = latin1; ALTER DATABASE CHARACTER SET latin1",
        "ALTER TABLE t /*!999999 DROP COLUMN s, */ COMMENT '' /* , DROP e */",
        "ALTER TABLE p MODIFY n TEXT; TRUNCATE p; RENAME TABLE p TO q; DROP TABLE q",
        "RENAME TABLE t TO u, u TO t",
    ],
)
def test_ddl_that_changes_no_data_changes_nothing(db, script):
    db.sql(TABLE)
    assert follow(db, f"{script.rstrip(';')}; INSERT INTO t (s, e) VALUES ('after', 'b')") == ([], [])


@pytest.mark.parametrize(
    "script",
    [
        "ALTER TABLE t MODIFY id BIGINT UNSIGNED AUTO_INCREMENT",
        "ALTER TABLE t ADD (x INT NOT NULL, y JSON, KEY (x)), DROP g",
        "ALTER TABLE t RENAME COLUMN id TO pk",
        "SET time_zone = '+05:45'; ALTER TABLE t ADD a TIMESTAMP(6) NOT NULL DEFAULT NOW(6) ON UPDATE NOW(6), "
        "ADD b DATETIME DEFAULT CURRENT_TIMESTAMP, ADD c TIMESTAMP NULL DEFAULT '2001-01-01 00:00:00'",
        'SET sql_mode = \'ANSI_QUOTES\'; /*!50000 ALTER TABLE "t" ADD "a\\" INT DEFAULT 1 */',
        "ALTER TABLE t DROP g; ALTER TABLE t ADD CONSTRAINT k FOREIGN KEY (n) REFERENCES p (id) ON DELETE CASCADE; "
        "ALTER TABLE p RENAME COLUMN id TO pk; RENAME TABLE p TO q",
        GHOST.format("CHANGE s text VARCHAR(9), ADD x INT DEFAULT 3", "text", "") + SWAP,
    ],
)
def test_ddl_that_is_followed_in_place(db, script):
    db.sql(TABLE)
    gaps, schema_changes = follow(db, script)
    assert (gaps, bool(schema_changes)) == ([], True)


@pytest.mark.parametrize(
    ("script", "kind", "reason"),
    [
        ("ALTER TABLE t MODIFY s CHAR(5)", "recopy", "converted the values of s"),
        ("ALTER TABLE t MODIFY n BIGINT", "recopy", "converted the values of n"),  # g depends on it
        ("SET sql_mode = ''; ALTER TABLE t MODIFY s VARCHAR(5) NOT NULL", "recopy", "converted"),
        ("ALTER TABLE t CONVERT TO CHARACTER SET latin1", "recopy", "converted"),
        ("ALTER TABLE t ADD x INT AS (n * 2)", "recopy", "new column x"),
        ("ALTER TABLE t ADD x INT DEFAULT (1 + 1)", "recopy", "new column x"),
        ("ALTER TABLE t ADD x VARCHAR(3) CHARACTER SET binary", "recopy", "not understood"),
        ("ALTER TABLE t ADD x TEXT CHARSET latin1, CONVERT TO CHARACTER SET utf8mb4", "recopy", "not understood"),
        ("ALTER TABLE t ENGINE = MyISAM, DROP g; REPAIR TABLE p, t", "recopy", "REPAIR"),
        (
            "ALTER TABLE t PARTITION BY LIST (id) (PARTITION a VALUES IN (1, 2)); "
            "ALTER TABLE t REORGANIZE PARTITION a INTO (PARTITION b VALUES IN (1, 2, 3))",
            "recopy",
            "REORGANIZE",
        ),
        (
            "SET binlog_format = STATEMENT; CREATE TEMPORARY TABLE t (id INT); TRUNCATE t; DROP TEMPORARY TABLE t",
            "recopy",
            "not understood",
        ),
        (GHOST.format("ADD UNIQUE (e)", "s", "") + SWAP, "recopy", "took its place"),
        (GHOST.format("ADD x DATETIME DEFAULT NOW()", "s", "") + SWAP, "recopy", "took its place"),
        (GHOST.format("DROP s, ADD s TEXT", "s", "") + SWAP, "recopy", "took its place"),
        (GHOST.format("ADD x INT", "s", "") + "ALTER TABLE t ADD y INT;" + SWAP, "recopy", "took its place"),
        ((GHOST.format("ADD x INT", "s", "") + SWAP).replace("_gho", "_new"), "recopy", "took its place"),
        ("RENAME TABLE t TO u, p TO t", "replaced", "took its name"),
        ("ALTER TABLE t ADD x INT, RENAME TO u", "dropped", "renamed"),
        ("DROP TABLE p, t", "dropped", "DROP TABLE"),
        ("DROP DATABASE {}", "dropped", "DROP DATABASE"),
    ],
)
def test_ddl_that_is_a_gap(db, script, kind, reason):
    db.sql(TABLE)
    [gap, *_], _ = follow(db, script.format(db.name))
    assert (gap.kind, reason in gap.reason) == (kind, True), gap


def test_shadow_is_counted_across_a_restart_and_never_sent(db):
    db.sql(TABLE)
    start, known = db.position(), db.definitions()
    db.sql(GHOST.format("ADD x INT", "s", "") + "DELETE FROM _t_gho WHERE id = 1")
    first = db.segments(start, known)
    known |= {name: text for segment in first for name, text in segment.definitions.items()}
    db.sql(f"INSERT INTO _t_gho (id) VALUES (7), (8); UPDATE _t_gho SET x = 1; {SWAP}")
    second = db.segments(first[-1].end, known)
    assert [schema_change.rows for segment in second for schema_change in segment.schema_changes] == [3]
    assert [changes for segment in first + second for changes in segment.changes] == []


@pytest.mark.parametrize(
    "column",
    [
        "s text VARCHAR(9)",
        "s text VARCHAR(9) DEFAULT 'none'",
        "s text VARCHAR(50) DEFAULT (UUID())",
        "s text VARCHAR(9); INSERT INTO _t_gho (id, n, e) SELECT id, n, e FROM t LIMIT 1; "
        "ALTER TABLE _t_gho ALTER text SET DEFAULT 'later'",
    ],
)
def test_renamed_column_that_a_tool_did_not_copy_costs_a_copy(db, column):
    """As gh-ost leaves it under --skip-renamed-columns."""
    db.sql(TABLE)
    copy = "INSERT IGNORE INTO _t_gho (id, n, e) SELECT id, n, e FROM t"
    [gap], _ = follow(db, f"CREATE TABLE _t_gho LIKE t; ALTER TABLE _t_gho CHANGE {column}; {copy}; {SWAP}")
    assert (gap.kind, "took its place" in gap.reason) == ("recopy", True)


def test_renamed_column_that_was_copied_is_remembered_across_a_restart(db):
    db.sql(TABLE)
    start, known = db.position(), db.definitions()
    db.sql(GHOST.format("CHANGE s text VARCHAR(9)", "text", ""))
    first = db.segments(start, known)
    known |= {name: text for segment in first for name, text in segment.definitions.items()}
    db.sql(SWAP)
    assert [
        schema_change.rows for segment in db.segments(first[-1].end, known) for schema_change in segment.schema_changes
    ] == [2]


def test_definition_that_ddl_does_not_lead_to_is_found_out_by_the_catalog(db):
    db.sql(TABLE)
    unlogged = "SET sql_log_bin = 0; ALTER TABLE t MODIFY x TINYINT UNSIGNED; SET sql_log_bin = 1"
    [gap], _ = follow(db, f"ALTER TABLE t ADD x TINYINT; {unlogged}; INSERT INTO t (x) VALUES (200)")
    assert "leads to" in gap.reason


def test_every_table_of_the_cases_is_predicted_from_its_own_create_statement(db):
    """As pt-online-schema-change makes its shadow."""
    for case in (case for case in CASES if case.runs_here and "enum" not in case.name and "cascad" not in case.name):
        db.server.sql(f"DROP DATABASE {db.name}; CREATE DATABASE {db.name} CHARACTER SET utf8mb4")
        db.sql(case.before)
        described = db.definitions()
        statements = [db.sql(f"SHOW CREATE TABLE `{name.table.replace('`', '``')}`")[0][1] for name in described]
        db.server.sql(f"DROP DATABASE {db.name}; CREATE DATABASE {db.name}")
        start = db.position()
        db.sql("SET sql_mode = ''; " + "; ".join(statements))
        segments = db.segments(start)
        assert [gap for segment in segments for gap in segment.gaps] == [], case.name
        assert {
            schema_change.table for segment in segments for schema_change in segment.schema_changes
        } == described.keys()


@pytest.mark.parametrize("name", ["price", "prix_é", "価格€", "it's", "a\\b"])
@pytest.mark.parametrize("text", ["'#'", "' -- '", r"'it''s \\ `id` /*'"])
def test_inputs_of_a_generated_column_are_read_from_the_catalog_and_from_ddl(db, name, text):
    start = db.position()
    db.sql(
        f"CREATE TABLE t (id INT PRIMARY KEY, `{name}` DECIMAL(6,1), g TEXT AS (CONCAT({text}, `{name}`)) STORED);"
        f"INSERT INTO t (id, `{name}`) VALUES (1, 1.5)"
    )
    logged = [text for segment in db.segments(start) for text in segment.definitions.values()]
    for table in (SchemaEntry.decode(text).table for text in (*logged, *db.definitions().values())):
        assert table.inputs_of(table.column("g")) == (name,)
    [gap], _ = follow(db, f"ALTER TABLE t MODIFY `{name}` DECIMAL(8,2)")
    assert "converted the values" in gap.reason


@pytest.mark.parametrize(("reaction", "copied"), [("SET NULL", ["t"]), ("CASCADE", [])])
def test_stored_key_that_overlooked_a_generated_column_costs_one_copy_if_it_changes_rows(db, reaction, copied):
    db.sql(
        "CREATE TABLE p (id INT PRIMARY KEY); CREATE TABLE t (id INT PRIMARY KEY, up INT, "
        f"g TEXT AS (CONCAT('#', up)), FOREIGN KEY (up) REFERENCES p (id) ON DELETE {reaction})"
    )
    name, start, known = TableName(db.name, "t"), db.position(), db.definitions()
    seen = SchemaEntry.decode(known[name])
    keys = tuple(replace(key, feeds_generated=False) for key in seen.table.foreign_keys)
    known[name] = replace(seen, table=replace(seen.table, foreign_keys=keys)).encode()
    for script, expected in (("DO 0", []), ("INSERT INTO p VALUES (1)", copied), ("INSERT INTO p VALUES (2)", [])):
        db.sql(script)
        segments = db.segments(start, known)  # each time as after a restart
        assert [gap.table for segment in segments for gap in segment.gaps] == expected
        start = segments[-1].end
        known |= {name: text for segment in segments for name, text in segment.definitions.items()}
