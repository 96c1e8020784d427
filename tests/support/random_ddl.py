"""Random DDL and writes. What MySQL refuses is passed over."""

import re

import pymysql

from tests.support.oracle import quote

_NUMBERS = ["0", "1", "-1", "7", "127", "200", "'42'", "TRUE", "-0", "+5"]
_FRACTIONS = [*_NUMBERS, "1.5", "-0.25", "0.1", "1.005", "'2.50'", ".5", "1e2", "1.5e-3"]
_TEXTS = [
    "''",
    "'a'",
    "'b'",
    "'it''s'",
    r"'\\ \n\%'",
    "'é'",
    "'pad  '",
    "'x' 'y'",
    '"q"',
    "'${a}'",
    "12",
    "'🧪'",
    "('e')",
]
_TIMES = ["'2020-02-03 04:05:06'", "'2020-02-03'", "'2020-02-03 04:05:06.5'", "0", "'0000-00-00 00:00:00'"]
# Within a family, the later types are mostly wider. Each has values for defaults and for rows.
FAMILIES = [
    (
        [
            "BOOL",
            "TINYINT UNSIGNED",
            "SMALLINT",
            "INT(5) ZEROFILL",
            "INTEGER",
            "BIGINT",
            "BIGINT UNSIGNED",
            "DECIMAL(30,2)",
        ],
        _NUMBERS,
    ),
    (
        [
            "DEC",
            "DECIMAL(5,1)",
            "NUMERIC(9,1)",
            "DECIMAL(12,4)",
            "DECIMAL(40,4)",
            "DECIMAL(45,4) ZEROFILL",
            "DECIMAL(50,4)",
        ],
        _FRACTIONS,
    ),
    (["FLOAT(7,2)", "FLOAT", "FLOAT(30)", "DOUBLE(9,3)", "REAL", "DOUBLE PRECISION"], _FRACTIONS),
    (
        [
            *(
                "CHAR",
                "CHAR(8) CHARSET latin1",
                "NCHAR(8)",
                "VARCHAR(4)",
                "VARCHAR(9) CHARACTER SET latin1",
                "CHAR(12)",
            ),
            *("VARCHAR(20) BINARY", "TINYTEXT", "VARCHAR(300) COLLATE utf8mb4_bin", "TEXT(100)", "LONGTEXT"),
        ],
        _TEXTS,
    ),
    (["BINARY(3)", "VARBINARY(3)", "BINARY(5)", "VARBINARY(9)", "BLOB"], ["''", "'a'", "X'00FF'", "0x01", "'é'"]),
    (
        [
            "ENUM('a')",
            "ENUM('a','b ')",
            "ENUM('b','é','a')",
            "ENUM('A','b','é','it''s')",
            "ENUM('b','é','a','c')",
            "VARCHAR(9)",
        ],
        ["'a'", "'b'", "'é'", "'B'", "1"],
    ),
    (["SET('a')", "SET('a','b')", "SET('a','c','b')", "SET('b','a','c')"], ["''", "'a'", "'b,a'", "1"]),
    (["DATE", "DATETIME", "DATETIME(3)", "DATETIME(6)"], [*_TIMES, "NOW()", "CURRENT_TIMESTAMP(3)", "'0001-01-01'"]),
    (["TIMESTAMP", "TIMESTAMP(3)", "TIMESTAMP(6)"], [*_TIMES, "CURRENT_TIMESTAMP", "NOW(3)", "NOW(6)"]),
    (["TIME", "TIME(2)"], ["'01:02:03'", "'01:02:03.5'", "'-100:00:00'", "0"]),
    (["YEAR"], ["2020", "'1999'", "0", "'0'", "69"]),
    (["BIT", "BIT(4)", "BIT(64)"], ["0", "1", "b'1'", "0b101", "x'0A'"]),
    (["JSON"], ["'[]'", "('{}')", '(\'{"b":1,"a":2}\')']),
]
NAMES = ["a", "b", "c", "d", "e", "A", "f g", "é", "x`y", "key", "a.b"]
_SESSIONS = [
    "SET sql_mode = DEFAULT, time_zone = DEFAULT",
    "SET sql_mode = DEFAULT, time_zone = '+05:45'",
    "SET sql_mode = '', time_zone = '-03:00'",
    "SET sql_mode = 'ANSI_QUOTES,NO_BACKSLASH_ESCAPES'",
]
_OTHERS = [
    "ADD INDEX ({column})",
    "ADD UNIQUE ({column}, id)",
    "DROP INDEX {column}",
    "COMMENT 'DROP COLUMN a'",
    "ENGINE = InnoDB",
    "ALTER COLUMN {column} SET DEFAULT NULL",
    "DEFAULT CHARSET latin1",
    "CONVERT TO CHARACTER SET utf8mb4",
    "ALGORITHM = COPY",
]
# CONVERT TO beside a column's definition, and MariaDB's change to a column that the statement adds.
_BEYOND_THE_PARSER = re.compile(
    r"^(?=.*CONVERT TO)(?=.*(ADD (COLUMN )?|MODIFY |CHANGE )`)"
    r"|^(?=.*ADD (COLUMN )?(?P<name>`([^`]|``)+` ))(?=.*(MODIFY|CHANGE) (?P=name))"
)


class RandomDdl:
    def __init__(self, db, dice):
        self.db, self.dice, self.done = db, dice, []
        self.family = {}  # of a column, as far as its name tells

    def run(self, *statements):
        with self.db.server.connect(self.db.name) as connection, connection.cursor() as cursor:
            try:
                for statement in statements:
                    cursor.execute(statement)
            except pymysql.MySQLError:
                return False
        self.done += statements
        return True

    def columns(self, table):
        return [name for name, *_ in self.db.sql(f"SHOW COLUMNS FROM {table}") if name != "id"]

    def create(self, table):
        while not self.run(
            f"CREATE TABLE {table} (id INT PRIMARY KEY, "
            + ", ".join(f"{quote(name)} {self._definition(name)}" for name in self.dice.sample(NAMES, 3))
            + ")"
        ):
            pass

    def write(self, table, count=4):
        names = self.columns(table)
        for _ in range(count):
            key, values = self.dice.randrange(8), [self._value(name) for name in names]
            assigned = ", ".join([f"id = {key}", *(f"{quote(n)} = {v}" for n, v in zip(names, values, strict=True))])
            write = (
                f"REPLACE INTO {table} SET {assigned}"
                if self.dice.random() < 0.8
                else f"DELETE FROM {table} WHERE id = {key}"
            )
            if not self.run("SET sql_mode = ''", write):
                self.run("SET sql_mode = ''", f"REPLACE INTO {table} SET id = {key}")

    def alter(self, table, shadow=0.1):
        """One statement that MySQL takes, or one change through a shadow table."""
        while True:
            names, session, roll = self.columns(table), self.dice.choice(_SESSIONS), self.dice.random()
            clauses = ", ".join(self._clause(names) for _ in range(self.dice.choice([1, 1, 1, 2, 3])))
            if _BEYOND_THE_PARSER.search(clauses):
                continue
            if roll < shadow:
                if self._through_shadow(table, session, clauses):
                    return
            elif self.run(session, f"ALTER TABLE {table} {clauses}" if roll < 0.98 else f"TRUNCATE {table}"):
                return

    def _through_shadow(self, table, session, clauses):
        shadow, old = f"_{table}_gho", f"_{table}_del"
        swapped = self.run(f"CREATE TABLE {shadow} LIKE {table}", session, f"ALTER TABLE {shadow} {clauses}")
        if swapped := swapped and "CHANGE" not in clauses:
            theirs = {name.lower() for name in self.columns(shadow)}
            shared = ", ".join(["id", *(quote(name) for name in self.columns(table) if name.lower() in theirs)])
            swapped = self.run(
                "SET sql_mode = ''",
                f"INSERT IGNORE INTO {shadow} ({shared}) SELECT {shared} FROM {table}",
                f"RENAME TABLE {table} TO {old}, {shadow} TO {table}",
            )
        self.run(f"DROP TABLE IF EXISTS {shadow}, {old}")
        return swapped

    def _clause(self, names):
        dice = self.dice
        old, new = dice.choice(names or NAMES), dice.choice(NAMES)
        place = dice.choice(["", "", " FIRST", f" AFTER {quote(dice.choice([*names, new, 'id']))}"])
        match dice.choices(["add", "drop", "rename", "modify", "change", "other"], [6, 3, 2, 4, 1, 2])[0]:
            case "add":
                return f"ADD {dice.choice(['', 'COLUMN '])}{quote(new)} {self._definition(new)}{place}"
            case "drop":
                return f"DROP {quote(old)}"
            case "rename":
                self.family[new] = self.family.get(old)
                return f"RENAME COLUMN {quote(old)} TO {quote(new)}"
            case "modify":
                return f"MODIFY {quote(old)} {self._definition(old, self.family.get(old))}{place}"
            case "change":
                return f"CHANGE {quote(old)} {quote(new)} {self._definition(new, self.family.get(old))}{place}"
        return dice.choice(_OTHERS).format(column=quote(old))

    def _definition(self, name, family=None):
        dice = self.dice
        kinds, values = self.family[name] = family or dice.choice(FAMILIES)
        kind = kinds[max(dice.randrange(len(kinds)) for _ in range(3 if family else 1))]
        nulls = dice.choice(["", "", " NULL", " NOT NULL"])
        return (
            kind + nulls + dice.choice(["", f" DEFAULT {dice.choice(values)}"]) + dice.choice(["", " COMMENT 'FIRST'"])
        )

    def _value(self, name):
        return self.dice.choice([*(self.family.get(name) or FAMILIES[0])[1], "NULL", "DEFAULT"])
