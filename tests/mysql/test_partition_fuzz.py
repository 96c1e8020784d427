"""Random partitions, rows and DDL. Each statement that the server accepts must be followed, or cost a new copy."""

import os
import random
from contextlib import suppress

import pymysql
import pytest

from lakeflow_cdc.model.names import TableName
from tests.support.memory import replay
from tests.support.partitions import is_in_doubt

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "1"))
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 10 * ROUNDS))]
ZONES = ["+00:00", "+05:45", "-11:00"]
DAYS = ["0001-01-01", "1582-10-10", "1969-12-31", "2023-12-31", "2024-01-01", "2024-02-29", "2024-03-01", "9999-12-31"]
TIMES = [f"{day} {time}" for day in DAYS for time in ("00:00:00", "12:00:00", "23:59:59")]
STAMPS = [time for time in TIMES if time.startswith("202")]


def quoted(texts, function=""):
    return [f"{function}('{text}')" if function else f"'{text}'" for text in texts]


def numbers(*values):
    return [str(value) for value in values]


# Each type's values, in order.
VALUES = {
    "TINYINT": numbers(-128, -1, 0, 1, 127),
    "INT UNSIGNED": numbers(0, 1, 2**31 - 1, 2**31, 2**32 - 1),
    "BIGINT": numbers(-(2**63), -1, 0, 1, 2**63 - 2, 2**63 - 1),
    "BIGINT UNSIGNED": numbers(0, 1, 2**63 - 1, 2**63, 2**63 + 1, 2**64 - 2, 2**64 - 1),
    "DATE": quoted(DAYS),
    "DATETIME(3)": quoted(sorted([*TIMES, *(f"{time}.999" for time in TIMES[::4])])),
    "TIMESTAMP(3) NULL": quoted(sorted([*STAMPS, *(f"{time}.999" for time in STAMPS[::2])])),
    "VARCHAR(3) COLLATE utf8mb4_general_ci": quoted(["", "a", "A", "a ", "ä", "b", "ss", "ß"]),
    "CHAR(3) COLLATE utf8mb4_bin": quoted(["", "a", "A", "a ", "ä", "b"]),
}
INTEGERS = [kind for kind in VALUES if "INT" in kind]
# A column's type, an expression of it, and the bounds to choose from.
EXPRESSIONS = [
    *((kind, "a", VALUES[kind]) for kind in INTEGERS),
    *(
        (kind, f"{function}(a)", bounds)
        for kind in ("DATE", "DATETIME(3)")
        for function, bounds in {
            "YEAR": numbers(0, 1, 2, 1970, 2024, 9999, 10000),
            "TO_DAYS": ["0", "1", *quoted(DAYS, "TO_DAYS")],
            "TO_SECONDS": ["0", *quoted(TIMES, "TO_SECONDS")],
            "MONTH": numbers(0, 1, 2, 3, 12),
            "WEEKDAY": numbers(*range(7)),
        }.items()
    ),
    *[("TIMESTAMP(3) NULL", "FLOOR(UNIX_TIMESTAMP(a))", ["0", "1", *quoted(STAMPS, "UNIX_TIMESTAMP")])] * 3,
]


class Scheme:
    def __init__(self, dice):
        self.dice, self.method, self.made = dice, dice.choice(["RANGE", "RANGE", "LIST"]), 0
        if dice.random() < 0.6:
            kind, expression, bounds = dice.choice(EXPRESSIONS)
            self.kinds, self.bounds, self.by = [kind], [bounds], f"({expression})"
        else:
            # With bounds past 2**63 in COLUMNS, MySQL makes a table that it cannot open.
            unfit = ["STAMP", "BIGINT UNSIGNED", *["CHAR"] * (self.method == "RANGE")]
            usable = [kind for kind in VALUES if not any(word in kind for word in unfit)]
            self.kinds = dice.choices(usable, k=dice.randint(1, 3))
            self.bounds = [VALUES[kind] for kind in self.kinds]
            self.by = f"COLUMNS ({', '.join('abc'[: len(self.kinds)])})"
        self.by += dice.choice(["", "", " SUBPARTITION BY HASH (id) SUBPARTITIONS 2"])
        self.listed = []  # the rows that a list of several columns names, which chance would seldom meet

    def create(self):
        columns = ", ".join(f"{name} {kind}" for name, kind in zip("abc", self.kinds, strict=False))
        return f"CREATE TABLE t (id INT, {columns}) PARTITION BY {self.method} {self.by} {self.partitions(4)}"

    def partitions(self, count):
        choices = [[*bounds, "MAXVALUE" if self.method == "RANGE" else "NULL"] for bounds in self.bounds]
        places = sorted({tuple(self.dice.randrange(len(values)) for values in choices) for _ in range(count * 2)})
        entries = [", ".join(map(list.__getitem__, choices, place)) for place in places]
        if self.method == "RANGE":
            chosen = sorted(self.dice.sample(range(len(entries)), min(count, len(entries))))
            values = [f"LESS THAN ({entries[index]})" for index in chosen]
        else:
            self.listed += entries * ("COLUMNS" in self.by)
            entries = [f"({entry})" if len(choices) > 1 else entry for entry in entries]
            values = [f"IN ({', '.join(entries[start::count])})" for start in range(min(count, len(entries)))]
        self.made += len(values)
        return f"({', '.join(f'PARTITION p{self.made - n} VALUES {value}' for n, value in enumerate(values))})"

    def insert(self):
        odd = ["NULL", "0", "'2024-00-00'"] if self.dice.random() < 0.2 else []
        rows = [", ".join(self.dice.choice(VALUES[kind] + odd) for kind in self.kinds) for _ in range(30)]
        return f"INSERT IGNORE INTO t VALUES {', '.join(f'({n}, {row})' for n, row in enumerate(rows + self.listed))}"

    def alter(self, names):
        start = self.dice.randrange(len(names))
        some = ", ".join(self.dice.sample(names, min(self.dice.randint(1, 2), len(names))))
        clauses = [f"DROP PARTITION {some}", f"TRUNCATE PARTITION {some}", f"ADD PARTITION {self.partitions(1)}"]
        if self.method == "RANGE":  # for a list it is always a copy, and may crash MySQL 8.4
            clauses += [f"REORGANIZE PARTITION {', '.join(names[start:])} INTO {self.partitions(n)}" for n in (1, 2)]
        return f"ALTER TABLE t {self.dice.choice(clauses)}"


@pytest.mark.parametrize("seed", SEEDS)
def test_every_change_to_partitions_leaves_the_right_rows_or_a_copy(db, seed):
    dice, table, deletes = random.Random(seed), TableName(db.name, "t"), 0
    while deletes < 8:
        scheme, script = Scheme(dice), []

        def accepts(statement, script=script):
            with suppress(pymysql.DatabaseError):
                db.sql(sql := f"SET sql_mode = '', time_zone = '{dice.choice(ZONES)}'; {statement}")
                script.append(sql)
                return True

        db.sql("DROP TABLE IF EXISTS t")
        start, known = db.position(), db.definitions()
        for _ in range(5 if accepts(scheme.create()) else 0):
            accepts(scheme.insert())
            for segment in db.segments(start, known):
                start, known = segment.end, known | segment.definitions
            with db.source.connect() as session:
                rows, schema = db.whole(session, table)
            names = db.sql(
                "SELECT DISTINCT partition_name, partition_ordinal_position FROM information_schema.partitions "
                f"WHERE table_schema = '{db.name}' ORDER BY 2"
            )
            if not accepts(scheme.alter([name for name, _ in names])):
                continue
            segments = db.segments(start, known)
            deletions = [change.deleted for segment in segments for change in segment.schema_changes if change.deleted]
            in_doubt = any(is_in_doubt(row, deletion) for deletion in deletions for row in rows.to_pylist())
            if not in_doubt and not any(segment.gaps for segment in segments):
                assert db.differences("t", replay(db, rows, segments, table, schema)) == [], script
                deletes += len(deletions)
