"""Random pairs of DDL and column types, from MySQL's log through each format's change of schema.

A table follows DDL by its metadata, by writing its rows again, or with a new copy, and one clause decides that for its
whole statement. So each pair is first tried on a table of its own, and those that go one way then share a statement.
"""

import os
import random
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import permutations

import pymysql
import pytest

from lakeflow_cdc.apply.merge import modes
from lakeflow_cdc.apply.read.decode import spark_schema
from lakeflow_cdc.apply.schema.policy import altered, halt_for_schema_change, schema_diff
from lakeflow_cdc.apply.steps import Step, Swap
from lakeflow_cdc.apply.write.alter import SchemaChanger
from lakeflow_cdc.apply.write.swap import Swapper
from lakeflow_cdc.context import Context
from lakeflow_cdc.control.control import open_control
from lakeflow_cdc.lake.files.edits import NeedsSparkError
from lakeflow_cdc.model.errors import OutdatedError
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.rules.table_rule import TableRule, TargetSpec
from lakeflow_cdc.model.state.copy import Copy, RecopyHistory
from lakeflow_cdc.model.state.progress import Applied
from lakeflow_cdc.rules.routing import rule_of
from tests.support.oracle import quote
from tests.support.places import PLAIN
from tests.support.random_ddl import FAMILIES, NAMES

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "1"))
WAYS = ("rewrite", "metadata", "copy")
PLACES = (" FIRST", " AFTER id")
KEYS = range(1, 6)
MOST_COMMITS = 3  # of one statement's renames, moves and promotions. The others join the rewrite.
NEW_TABLE = "CREATE TABLE {0} (id INT PRIMARY KEY); INSERT INTO {0} VALUES " + ", ".join(f"({key})" for key in KEYS)


@dataclass
class Pair:
    """A column: how it is added, what it is given, and how it is changed."""

    added: str
    filled: str
    changed: str


def random_pair(dice, number, kind, family, names):
    def definition(kind, values):
        return kind + dice.choice([" NULL", " NULL", " NOT NULL", f" NULL DEFAULT {dice.choice(values)}"])

    old, new = (quote(f"{dice.choice(names)}{number}{end}") for end in ("", "n"))
    kinds, values = family
    # Mostly a later type of its own family, which is the change that a table can follow.
    others, defaults = (kinds[kinds.index(kind) :], values) if dice.random() < 0.8 else dice.choice(FAMILIES)
    other, place = definition(dice.choice(others), defaults), dice.choice([*PLACES, *[""] * 6])
    changes = {
        f"MODIFY {old} {other}{place}": 6,
        f"CHANGE {old} {new} {other}{place}": 2,
        f"RENAME COLUMN {old} TO {new}": 1,
        f"DROP {old}": 1,
        f"DROP {old}, ADD {old} {other}{place}": 1,
    }
    cases = " ".join(f"WHEN {key} THEN {dice.choice(values)}" for key in KEYS[1:])
    [change] = dice.choices(list(changes), list(changes.values()))
    return Pair(f"ADD {old} {definition(kind, values)}{place}", f"{old} = CASE id {cases} END", change)


class Follower:
    """Does for the table `t` what the jobs would, with no Kafka between."""

    def __init__(self, db, cursor, place, mode):
        self.db, self.cursor, self.place, self.mode, self.copy = db, cursor, place, mode, None
        self.context = Context(place.config, place.lake, open_control(place.config, place.lake.session, rule_of))

    def takes(self, statement):
        try:
            self.cursor.execute(statement)
        except pymysql.MySQLError:
            return False
        return True

    def as_copied(self):
        task, (rows, chunk) = self.db.task("t"), self.db.read("t")
        number = self.copy.number + 1 if self.copy else 1
        landing = TargetSpec(TableRule(mode=self.mode), target_id=None if self.mode == "mirror" else "home")
        return Copy(task.route, f"{number}", number, task.schema, "", 0, 1, (chunk,), spec=landing), rows

    def logged(self, change):
        """By table, the alteration that `change` leads to, or None for a gap."""
        start, known = self.db.position(), self.db.definitions()
        change()
        segments = self.db.segments(start, known)
        found = {change.table.table: change for segment in segments for change in segment.schema_changes}
        return found | {gap.table: None for segment in segments for gap in segment.gaps}

    def sorted_by_way(self, clauses):
        """`clauses` has one for each trial table. What MySQL refuses is taken out."""
        with self.db.source.connect() as session:
            schemas = {table: session.table(TableName(self.db.name, table)).schema for table in clauses}
        ways, commits = defaultdict(list), 0

        def try_each():
            for table, clause in list(clauses.items()):
                if not self.takes(f"ALTER TABLE {table} {clause}"):
                    del clauses[table]

        logged = self.logged(try_each)
        for table, clause in clauses.items():
            copy, way = replace(self.copy, schema=schemas[table]), "metadata"
            if table in logged and (not logged[table] or halt_for_schema_change(copy, logged[table])):
                way = "copy"
            elif table in logged:
                change = schema_diff(copy, logged[table])
                steps = change.clauses([(column.name, column.lake_type) for column in copy.schema.columns])
                # In a table with more columns, any place is a move.
                more_commits = sum(not step.startswith(("ADD", "DROP")) for step in steps) or clause.endswith(PLACES)
                more_commits = 0 if clause.startswith("ADD") else more_commits
                if not change.touches_no_row(self.place.table.promotes) or (more_commits and commits >= MOST_COMMITS):
                    way = "rewrite"
                else:
                    commits += more_commits
            ways[way].append(clause)
        return ways

    def follows(self, clauses):
        """False if it takes a new copy."""
        logged = self.logged(lambda: self.cursor.execute(f"ALTER TABLE t {', '.join(clauses)}"))
        if "t" not in logged:
            return True
        if not (schema_change := logged["t"]) or halt_for_schema_change(self.copy, schema_change):
            return False
        try:
            self.target(schema_change).alter(schema_change)
        except OutdatedError:
            assert self.copy.spec.target_id  # whose past may hold other values under a column's name
            return False
        self.copy = altered(self.copy, schema_change)
        return True

    def copy_again(self):
        (copy, rows), earlier = self.as_copied(), self.copy
        replaces = (earlier.id,) if earlier and not copy.spec.target_id else ()
        self.copy = copy = replace(
            copy, recopy_history=RecopyHistory(replaces=replaces, continues=bool(earlier and not replaces))
        )
        filled = self.place.lake.table(copy.chunk_table)
        filled.create(copy.masked, copy.id, PLAIN)
        if direct := filled.direct_writes():
            direct.append(direct.write([rows]), "note")
        else:
            filled.append(self.place.spark.createDataFrame(rows, spark_schema(rows.schema)), "note")
        if copy.staging:
            self.target(Swap()).swap()

    def target(self, work):
        applied = Applied(self.copy.id, self.db.position(), 0)
        writer = Swapper if isinstance(work, Swap) else SchemaChanger
        return writer(self.context, [Step(self.copy, applied, applied, work)])

    def differences(self):
        table = self.place.lake.table(self.copy.route.target)
        if self.mode != "mirror":
            rows = modes.aligned(modes.current(table.read(), self.copy.shape), self.copy.landed)
            return self.db.differences("t", rows.toArrow())
        # One row is written again, which makes the table's own writer read files of every earlier shape.
        with suppress(NeedsSparkError):
            direct = table.direct_merge(self.copy.landed, {})
            if not (edit := direct.edit(self.db.read("t")[0].slice(0, 1))).is_empty:
                direct.commit(edit)
        return self.db.differences("t", table.read().toArrow())


@pytest.fixture
def cursor(db):
    with db.server.connect(db.name) as connection, connection.cursor() as cursor:
        cursor.execute("SET sql_mode = '', time_zone = '+05:45'")
        yield cursor


def rounds():
    yield from ((sink, "mirror", 0) for sink in ("delta", "iceberg"))
    yield "iceberg", "history", 1
    for seed in range(2, ROUNDS + 1):
        yield from ((sink, ("mirror", "history", "mirror", "append")[seed % 4], seed) for sink in ("delta", "iceberg"))


@pytest.mark.parametrize(("place", "mode", "seed"), list(rounds()), indirect=["place"])
def test_random_ddl_on_every_type_leaves_no_difference(db, cursor, place, mode, seed):
    dice, follower = random.Random(f"{place.sink} {seed}"), Follower(db, cursor, place, mode)
    # A name with a space turns on Delta's column mapping, so some rounds have none.
    names = [name for name in NAMES if seed % 3 == 2 or " " not in name]
    kinds = [(kind, family) for family in FAMILIES for kind in family[0]]
    pairs = {f"trial_{n}": random_pair(dice, n, *kind, names) for n, kind in enumerate(dice.sample(kinds, len(kinds)))}
    db.sql("; ".join(NEW_TABLE.format(table) for table in ("t", *pairs)))
    follower.copy_again()

    def alter(clauses):
        ways = follower.sorted_by_way(clauses)
        # The first way meets a table that has none of the types yet, and so lacks the features that they need.
        for way in (way for way in list(permutations(WAYS))[seed % 6] if ways[way]):
            if not (followed := follower.follows(ways[way])):
                follower.copy_again()
            assert followed == (way != "copy") or mode != "mirror", ways[way]
            assert follower.differences() == [], ways[way]
        assert len(ways["rewrite"]) > 5
        assert len(ways["metadata"]) > 5

    alter(added := {table: pair.added for table, pair in pairs.items()})
    filled = [pairs[table].filled for table in added if follower.takes(f"UPDATE {table} SET {pairs[table].filled}")]
    cursor.execute(f"UPDATE t SET {', '.join(filled)}")
    follower.copy_again()
    alter({table: pairs[table].changed for table in added})
