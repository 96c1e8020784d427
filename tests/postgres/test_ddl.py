"""DDL, which the WAL does not hold: while capture is stopped, and while it runs."""

import os
import random
from collections import Counter

import pytest

from lakeflow_cdc.topic.messages import GapHeader, RowsHeader, SchemaChangeHeader
from tests.support.crashes import at, crash_at, failing_at
from tests.support.postgres.schema import PostgresSchema

TABLE = "CREATE TABLE t (id int PRIMARY KEY, a text, b numeric(6,2)); INSERT INTO t VALUES (1, 'one', 1), (2, 'two', 2)"
PARTITIONED = """
CREATE TABLE t (id int PRIMARY KEY, a text) PARTITION BY RANGE (id);
CREATE TABLE p0 PARTITION OF t FOR VALUES FROM (0) TO (10); CREATE TABLE p1 PARTITION OF t FOR VALUES FROM (10) TO (20);
INSERT INTO t VALUES (1, 'one'), (11, 'eleven')
"""
ENUM = "CREATE TYPE m AS ENUM ('x', 'y'); CREATE TABLE t (id int PRIMARY KEY, a m); INSERT INTO t VALUES (1, 'x')"
WRITE = "INSERT INTO t (id) SELECT max(id) + 1 FROM t"
LARGE = "INSERT INTO big SELECT n, repeat('x', 1500) FROM generate_series({0}, {0} + 14000) n"

IN_PARTS = "between the parts of a transaction"
IN_PLACE = {
    "added": (
        TABLE,
        f"{WRITE}; ALTER TABLE t ADD c int DEFAULT 5; {WRITE}; ALTER TABLE t ALTER c SET DEFAULT 6; {WRITE}",
    ),
    "added in a transaction": (
        TABLE,
        f"BEGIN; {WRITE}; ALTER TABLE t ADD c date DEFAULT '2020-01-01'; {WRITE}; COMMIT",
    ),
    "added and dropped": (TABLE, f"ALTER TABLE t ADD c int; {WRITE}; ALTER TABLE t DROP c; {WRITE}"),
    "dropped and added again": (TABLE, "ALTER TABLE t DROP a; ALTER TABLE t ADD a text DEFAULT 'new'"),
    "swapped": (
        "CREATE TABLE t (id int PRIMARY KEY, a text, b text); INSERT INTO t VALUES (1, 'a', 'b')",
        "ALTER TABLE t RENAME a TO c; ALTER TABLE t RENAME b TO a; INSERT INTO t VALUES (2, 'c', 'a');"
        "ALTER TABLE t RENAME c TO b; INSERT INTO t VALUES (3, 'b', 'a')",
    ),
    "key renamed": (TABLE, f"{WRITE}; ALTER TABLE t RENAME id TO n; UPDATE t SET n = n + 10"),
    "widened": (TABLE, f"{WRITE}; ALTER TABLE t ALTER b TYPE numeric(12,2); UPDATE t SET b = 1234567890 WHERE id = 1"),
    "identity": (TABLE, f"ALTER TABLE t REPLICA IDENTITY FULL; UPDATE t SET a = 'x'; {WRITE}; VACUUM FULL t; {WRITE}"),
    "new label": (ENUM, "ALTER TYPE m ADD VALUE 'z' BEFORE 'x'; INSERT INTO t VALUES (2, 'z')"),
    "new label and column": (
        ENUM,
        "ALTER TYPE m ADD VALUE 'z'; INSERT INTO t VALUES (2, 'z'); ALTER TABLE t ADD c int",
    ),
    "partitions vacuumed": (
        PARTITIONED,
        "CREATE TABLE p2 PARTITION OF t FOR VALUES FROM (20) TO (30); INSERT INTO t VALUES (21); VACUUM FULL t",
    ),
    "renamed and back": (TABLE, "ALTER TABLE t RENAME TO u; UPDATE u SET a = 'u'; ALTER TABLE u RENAME TO t"),
    "new partition": (
        PARTITIONED,
        "ALTER TABLE t ADD b int DEFAULT 3; CREATE TABLE p2 PARTITION OF t FOR VALUES FROM (20) TO (30);"
        "UPDATE t SET id = 21 WHERE id = 1",
    ),
    "all partitions truncated": (PARTITIONED, "TRUNCATE t; INSERT INTO t VALUES (2, 'two')"),
    "no key": (
        "CREATE TABLE t (a int); ALTER TABLE t REPLICA IDENTITY FULL; INSERT INTO t VALUES (1), (1), (2)",
        "DELETE FROM t WHERE a = 2; ALTER TABLE t ADD b text DEFAULT 'b'; UPDATE t SET a = 3",
    ),
    IN_PARTS: (
        f"{TABLE}; CREATE TABLE big (id int PRIMARY KEY, a text)",
        f"BEGIN; {WRITE}; {LARGE.format(0)}; ALTER TABLE t ADD c int DEFAULT 5; {WRITE}; COMMIT",
    ),
}
COPIED_AGAIN = {
    "using": (TABLE, f"{WRITE}; ALTER TABLE t ALTER b TYPE numeric(6,2) USING b * 2; {WRITE}"),
    "bigint": (TABLE, f"{WRITE}; ALTER TABLE t ALTER id TYPE bigint; {WRITE}"),
    "no bounds": (TABLE, "ALTER TABLE t ALTER b TYPE numeric"),
    "ambiguous": (
        "CREATE TABLE t (id int PRIMARY KEY, a text); INSERT INTO t VALUES (1, 'old')",
        "ALTER TABLE t DROP a; ALTER TABLE t ADD a text; INSERT INTO t VALUES (2, 'new')",
    ),
    "key": (TABLE, "ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (a); UPDATE t SET id = 7"),
    "key for a time": (
        TABLE,
        "CREATE UNIQUE INDEX i ON t (a); ALTER TABLE t ALTER a SET NOT NULL, REPLICA IDENTITY USING INDEX i;"
        "UPDATE t SET id = id + 10; ALTER TABLE t REPLICA IDENTITY DEFAULT",
    ),
    "label renamed and back": (
        ENUM,
        "ALTER TYPE m RENAME VALUE 'x' TO 'w'; INSERT INTO t VALUES (2, 'w'); ALTER TYPE m RENAME VALUE 'w' TO 'x'",
    ),
    "new label renamed": (
        ENUM,
        "ALTER TYPE m ADD VALUE 'z'; INSERT INTO t VALUES (2, 'z'); ALTER TYPE m RENAME VALUE 'z' TO 'w'",
    ),
    "composite type": (
        "CREATE TYPE c AS (x int); CREATE TABLE t (id int PRIMARY KEY, a c[]); INSERT INTO t VALUES (1, '{(1)}')",
        "ALTER TYPE c ADD ATTRIBUTE y int",
    ),
    "unpublished for a time": (
        TABLE,
        "ALTER PUBLICATION {slot} DROP TABLE t; UPDATE t SET a = 'unseen'; ALTER PUBLICATION {slot} ADD TABLE t",
    ),
    "detached": (PARTITIONED, "ALTER TABLE t DETACH PARTITION p0; DROP TABLE p0"),
    "detached for a time": (
        PARTITIONED,
        "ALTER TABLE t DETACH PARTITION p0; UPDATE p0 SET a = 'unseen';"
        "ALTER TABLE t ATTACH PARTITION p0 FOR VALUES FROM (0) TO (10)",
    ),
    "attached": (
        PARTITIONED,
        "CREATE TABLE p2 (a text, id int PRIMARY KEY); INSERT INTO p2 VALUES ('late', 21);"
        "ALTER TABLE t ATTACH PARTITION p2 FOR VALUES FROM (20) TO (30)",
    ),
    "partition unlogged for a time": (
        PARTITIONED,
        "ALTER TABLE p0 SET UNLOGGED; UPDATE p0 SET a = 'unseen'; ALTER TABLE p0 SET LOGGED",
    ),
    "partition loaded unlogged": (
        PARTITIONED,
        "CREATE UNLOGGED TABLE p2 PARTITION OF t FOR VALUES FROM (20) TO (30); INSERT INTO t VALUES (21, 'unseen');"
        "ALTER TABLE p2 SET LOGGED",
    ),
    "retyped and then replaced": (
        "CREATE TABLE t (id int PRIMARY KEY, a varchar(9)); INSERT INTO t VALUES (1, 'old')",
        "ALTER TABLE t ALTER a TYPE text; UPDATE t SET a = 'gone'; ALTER TABLE t DROP a, ADD b text",
    ),
    "one partition truncated": (PARTITIONED, "TRUNCATE p0"),
    "partitions rewritten": (PARTITIONED, "ALTER TABLE t ALTER a TYPE text USING upper(a)"),
}


def run(rig):
    rig.pipeline().run(once=True)


def play_cases(rig, cases):
    """Each in a schema of its own, and all in one pipeline. Gives what is wrong, by case."""
    schemas = {case: PostgresSchema.create(rig.db.server, f"{rig.db.name}_{index}") for index, case in enumerate(cases)}
    rig.db.keys = {"include": [f"{rig.db.name}_*.*"]}
    for section in (0, 1):
        for case, schema in schemas.items():
            script = (IN_PLACE | COPIED_AGAIN)[case][section]
            schema.play(script.replace("{slot}", rig.db.slot), user="cdc" if "{slot}" in script else "app")
        statuses = {status.table: status for status in rig.pipeline().run(once=True).tables}
    faults = {}
    for case, schema in schemas.items():
        found, wanted = statuses[f"{schema.name}.t"], ("live", 1 if case in IN_PLACE else 2)
        faults[case] = schema.differences("t", rig.landed("t", database=schema.name))
        faults[case] += [found] * ((found.state, found.copies) != wanted)
    return {case: found for case, found in faults.items() if found}


def test_ddl_while_capture_is_stopped(rig):
    assert play_cases(rig, [case for case in IN_PLACE | COPIED_AGAIN if case != IN_PARTS]) == {}


def test_ddl_between_the_parts_of_a_transaction(rig):
    assert play_cases(rig, [IN_PARTS]) == {}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("leaving", "returning"),
    [("t SET UNLOGGED", "t SET LOGGED"), ("t SET SCHEMA {0}_away", "{0}_away.t SET SCHEMA {0}")],
)
def test_table_that_left_a_published_schema_for_a_time_is_copied_again(rig, leaving, returning):
    name = rig.db.keys["publication"] = rig.db.name
    if rig.db.sql("SELECT current_setting('server_version_num')::int < 150000")[0][0]:
        pytest.skip("A publication can have a schema from 15 on.")
    rig.db.play(f"{TABLE}; CREATE SCHEMA {name}_away")
    rig.db.sql(f"CREATE PUBLICATION {name} FOR TABLES IN SCHEMA {name}", user="postgres")
    run(rig)
    unseen = "SET search_path = {0}, {0}_away; UPDATE t SET a = 'unseen'"
    rig.db.play(f"ALTER TABLE {leaving}; {unseen}; ALTER TABLE {returning}".format(name))
    run(rig)
    assert rig.differences("t") == []


def test_partition_that_only_a_chunk_has_seen_leaves_the_lake_once_detached(rig):
    rig.db.play(PARTITIONED)
    rig.pipeline().capture(once=True)
    rig.db.play("CREATE TABLE p2 PARTITION OF t FOR VALUES FROM (20) TO (30); INSERT INTO t VALUES (21)")
    rig.pipeline().snapshot()
    rig.db.play("ALTER TABLE t DETACH PARTITION p2")
    run(rig)
    assert rig.differences("t") == []


def test_no_row_is_sent_after_a_rewrite_that_the_stream_does_not_show(rig):
    rig.db.play(TABLE)
    run(rig)
    rig.db.play("ALTER TABLE t ALTER b TYPE numeric(6,2) USING b * 2; UPDATE t SET a = 'x'; ALTER TABLE t ADD c int")
    run(rig)
    assert not any(isinstance(header, RowsHeader) for header in rig.headers())
    assert rig.differences() == []


def test_rows_from_before_a_drop_land(rig):
    rig.db.play(f"{TABLE}; CREATE TABLE other (id int PRIMARY KEY)")
    run(rig)
    rig.db.play("UPDATE t SET a = 'last'; DROP TABLE t")
    run(rig)
    assert rig.rows("t", "a") == [("last",), ("last",)]


def test_renamed_table_takes_no_later_change_under_its_old_name(rig):
    rig.db.play(TABLE)
    run(rig)
    rig.db.play("UPDATE t SET a = 'last'; ALTER TABLE t RENAME TO u; TRUNCATE u; INSERT INTO u VALUES (5)")
    run(rig)
    assert rig.rows("t", "a") == [("last",), ("last",)]
    assert rig.differences("u") == []


def test_dropped_column_is_followed_only_after_its_last_values(rig):
    rig.rules = [{"match": "*.t", "schema_changes": "keep"}]
    rig.db.play(TABLE)
    run(rig)
    rig.db.play(f"UPDATE t SET a = 'last'; ALTER TABLE t DROP a; {WRITE}")
    run(rig)
    assert rig.rows("t", "id", "a") == [(1, "last"), (2, "last"), (3, None)]


def test_hidden_column_stays_hidden_in_a_renamed_table(rig):
    rig.rules = [{"match": "*.t", "columns": {"exclude": ["a"]}}]
    rig.db.play(f"{TABLE}; CREATE TABLE other (id int PRIMARY KEY)")
    run(rig)
    rig.db.play("ALTER TABLE t RENAME TO u")
    run(rig)
    assert rig.status("u").state == "stopped"
    assert not rig.target("u").exists()


def test_restart_between_a_schema_change_and_the_rows_from_before_it(rig):
    rig.db.play(TABLE)
    run(rig)
    rig.db.play(f"ALTER TABLE t ADD c int DEFAULT 5; {WRITE}; ALTER TABLE t ADD d text DEFAULT 'd'; {WRITE}")

    def has_followed(**_):
        return any(isinstance(header, SchemaChangeHeader) for header in rig.headers())

    with crash_at("capture.committed", when=has_followed):
        rig.pipeline().capture(once=True)
    run(rig)
    assert rig.differences() == []
    assert rig.status("t").copies == 1


def test_copy_with_no_key_ahead_of_capture_learns_of_later_ddl(rig):
    rig.db.play("CREATE TABLE t (a int); ALTER TABLE t REPLICA IDENTITY FULL; INSERT INTO t VALUES (1)")
    rig.pipeline().capture(once=True)
    rig.db.play("INSERT INTO t VALUES (2)")
    rig.pipeline().snapshot()
    rig.db.play("ALTER TABLE t REPLICA IDENTITY NOTHING; INSERT INTO t VALUES (3)")
    run(rig)
    assert (rig.status("t").state, "NOTHING" in rig.status("t").reason) == ("stopped", True)


def test_fault_in_one_tables_rows_costs_only_that_table_a_copy(rig):
    rig.db.play(f"{TABLE}; CREATE TABLE u (id int PRIMARY KEY)")
    run(rig)
    rig.db.play(f"{WRITE}; INSERT INTO u VALUES (1)")
    with failing_at("postgres.decode", ValueError("odd"), when=lambda table: table.table == "t"):
        rig.pipeline().capture(once=True)
    run(rig)
    assert rig.differences() == []
    assert (rig.status("t").copies, rig.status("u").copies) == (2, 1)


def test_ddl_right_after_a_reading_of_the_catalog(rig):
    rig.db.play(TABLE)
    run(rig)
    statements = [f"ALTER TABLE t ADD c{number} int DEFAULT {number}; {WRITE}" for number in range(4)]
    with at("postgres.catalog_read", lambda **_: statements and rig.db.play(statements.pop())):
        while statements:
            rig.pipeline().capture(once=True)
    run(rig)
    assert rig.differences() == []
    assert rig.status("t").copies == 1


def test_open_transaction_that_wrote_a_renamed_label_is_waited_for(rig):
    rig.db.play(ENUM)
    with rig.running() as until, rig.db.connect() as writer:
        assert rig.catches_up(until)
        with writer.transaction():
            writer.execute("INSERT INTO t VALUES (2, 'x')")
            rig.db.play("ALTER TYPE m RENAME VALUE 'x' TO 'y2'; ALTER TYPE m RENAME VALUE 'y' TO 'x'")
            until(lambda: any(isinstance(header, GapHeader) for header in rig.headers()))
        assert rig.catches_up(until)


@pytest.mark.parametrize("seed", range(2 * int(os.environ.get("FUZZ_ROUNDS", 1))))
def test_random_ddl_between_writes_while_capture_runs(rig, seed):
    dice, counts, columns = random.Random(seed), Counter(), {"a": "text", "b": "numeric(6,2)"}
    values = {"text": "md5(random()::text)", "int": "random() * 99", "numeric(6,2)": "random() * 99"}

    def statement():
        kind, new, old = dice.randrange(12), f"c{counts.total()}", dice.choice(list(columns) or [None])
        counts[kind] += 1
        if kind == 0 or not old:
            columns[new] = dice.choice(list(values))
            return f"ALTER TABLE t ADD {new} {columns[new]} DEFAULT '{dice.randrange(9)}'"
        if kind == 1:
            del columns[old]
            return f"ALTER TABLE t DROP {old}"
        if kind == 2:
            columns[new] = columns.pop(old)
            return f"ALTER TABLE t RENAME {old} TO {new}"
        if kind == 3 and counts[3] == 1:
            return f"ALTER TABLE t ALTER {old} TYPE {columns[old]} USING {values[columns[old]]}"
        if kind == 4:
            return "TRUNCATE t; INSERT INTO t (id) VALUES (1)"
        return WRITE if kind < 8 else f"UPDATE t SET {old} = {values[columns[old]]} WHERE id % 2 = {kind % 2}"

    rig.db.play(TABLE)
    with rig.running() as until:
        assert rig.catches_up(until)
        for _ in range(3):
            for _ in range(6):
                rig.db.sql("; ".join(statement() for _ in range(dice.randint(1, 3))))
            assert rig.catches_up(until)
