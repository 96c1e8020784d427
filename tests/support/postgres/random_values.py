"""Random values of every type, as texts that PostgreSQL takes. Edge values come often."""

import json
import struct
import uuid
from functools import partial

from psycopg.sql import Identifier

TYPES = """
CREATE TYPE mood AS ENUM ('', 'NULL', 'so so', 'a,b', '"', 'é');
CREATE TYPE pair AS (n int, t text);
CREATE DOMAIN price AS numeric(7,2);
CREATE DOMAIN counts AS int[]
"""
_PIECES = [
    "",
    "NULL",
    "null",
    "\\",
    '"',
    '""',
    ",",
    ";",
    "{",
    "}",
    "[1:2]=",
    " ",
    "\n",
    "\r",
    "\r\n",
    "\t",
    "\\.",
    "\\N",
]
_PIECES += ["'", "a", "NaN", "é", "\ufeff", "🧪", "\x01", "\x7f"]


def _one_of(*texts):
    return lambda dice: dice.choice(texts)


def _integer(bits, dice):
    limit = 1 << bits - 1
    return str(dice.choice([-limit, limit - 1, 0, dice.randrange(-limit, limit) >> dice.randrange(bits)]))


def _float(code, dice):
    if dice.random() < 0.2:
        # The last is the shortest text of a float4 that becomes another if it is first rounded to a double.
        return dice.choice(["NaN", "Infinity", "-Infinity", "-0", "0", "1e-45", "3.4028235e38", "7.038531e-26"])
    return repr(struct.unpack(code, dice.randbytes(struct.calcsize(code)))[0])


def _numeric(digits, scale, dice):
    if dice.random() < 0.1:
        return "NaN"
    number = dice.choice([10**digits - 1, 1, 0, dice.randrange(10 ** dice.randint(1, digits))])
    return f"{dice.choice('+-')}{number}e{-scale}"


def _money(dice):
    cents = int(_integer(64, dice))
    return f"{'-' * (cents < 0)}{abs(cents) // 100}.{abs(cents) % 100:02}"


def _time(dice):
    fraction = str(dice.randrange(10**6, 2 * 10**6))[1 : dice.randint(2, 7)]
    usual = f"{dice.randrange(24)}:{dice.randrange(60)}:{dice.randrange(60)}.{fraction}"
    return dice.choice(["00:00:00", "23:59:59.999999", usual, usual])


def _moment(has_time, has_zone, dice):
    if dice.random() < 0.1:
        return dice.choice(["infinity", "-infinity"])
    year, era = dice.choice(
        [(dice.randint(1, 9999), "")] * 6 + [(dice.randint(1, 4700), " BC"), (dice.randint(10000, 294000), "")]
    )
    day = f"{year:04}-{dice.randint(1, 12):02}-{dice.randint(1, 28):02}"
    if not era and dice.random() < 0.4:
        day = dice.choice(["0001-01-01", "9999-12-31", "1582-10-10", "1969-12-31"])
    zone = dice.choice(["+00", "+05:45", "-08", "+14"]) * has_zone
    return f"{day} {_time(dice) * has_time}{zone}{era}"


def _text(dice):
    return "".join(dice.choices(_PIECES, k=dice.randrange(4)))


def _vector(dice):
    numbers = [
        dice.choice([-0.0, 65504.0, dice.uniform(-1, 1), dice.uniform(-1e-5, 1e-5)]) for _ in range(dice.randint(1, 4))
    ]
    return str(numbers)


def _array(element, delimiter, dice):
    def nested(lengths):
        if lengths:
            return "{" + delimiter.join(nested(lengths[1:]) for _ in range(lengths[0])) + "}"
        return "NULL" if dice.random() < 0.2 else '"' + element(dice).replace("\\", "\\\\").replace('"', '\\"') + '"'

    if dice.random() < 0.1:
        return "{}"
    lengths = [dice.randint(1, 3) for _ in range(dice.choice([1, 1, 1, 2, 3]))]
    starts = [dice.randint(-2, 2) for _ in lengths]
    bounds = "".join(f"[{start}:{start + length - 1}]" for start, length in zip(starts, lengths, strict=True)) + "="
    return bounds * (dice.random() < 0.2) + nested(lengths)


BUILT_IN = {
    "boolean": _one_of("t", "f"),
    "smallint": partial(_integer, 16),
    "integer": partial(_integer, 32),
    "bigint": partial(_integer, 64),
    "oid": _one_of("0", "4294967295"),
    "real": partial(_float, "f"),
    "double precision": partial(_float, "d"),
    **{f"numeric({p},{s})": partial(_numeric, p, s) for p, s in [(1, 0), (12, 2), (38, 0), (38, 38), (39, 3)]},
    "numeric": partial(_numeric, 50, 7),
    "price": partial(_numeric, 7, 2),
    "money": _money,
    "date": partial(_moment, False, False),
    "timestamp": partial(_moment, True, False),
    "timestamp(0)": partial(_moment, True, False),
    "timestamptz": partial(_moment, True, True),
    "time": _time,
    "timetz": lambda dice: _time(dice) + dice.choice(["+00", "-03:30"]),
    "interval": _one_of("0", "-1 year 2 days -00:00:00.000001", "36 hours", "178000000 years"),
    "bytea": lambda dice: "\\x" + dice.randbytes(dice.randrange(6)).hex(),
    **dict.fromkeys(["text", "varchar(30)", "char(20)", "name"], _text),
    '"char"': _one_of("", "a", "\\", '"'),
    "mood": _one_of("", "NULL", "so so", "a,b", '"', "é"),
    "uuid": lambda dice: str(uuid.UUID(bytes=dice.randbytes(16))),
    **dict.fromkeys(["json", "jsonb"], lambda dice: json.dumps({_text(dice): [_text(dice), None, 1.50]}, indent=1)),
    "bit(3)": _one_of("000", "101"),
    "varbit": _one_of("", "0011"),
    "inet": _one_of("::1", "10.0.0.0/8"),
    "int4range": _one_of("empty", "[1,5]", "(,)"),
    "tstzrange": _one_of('["2020-01-01 00:00+05:30",infinity)'),
    "tsvector": _one_of("", "a:1 'b c'"),
    "point": _one_of("(0.1,-0)", "(NaN,1e300)"),
    "box": _one_of("(1,1),(0,0)", "(0.1,2),(-3,4)"),
    "pair": _one_of("(,)", '(1,"")', '(2,"a,""b")'),
    "counts": _one_of("{}", "{1,NULL}", "{{1},{2}}"),
}
_SHAPES = _one_of("SRID=4326;POINT(1.5 -2)", "POINT EMPTY", "LINESTRING Z(0 0 1,1 1 2)", "POLYGON((0 0,0 1,1 1,0 0))")
OF_EXTENSIONS = {"vector": _vector, "halfvec": _vector, "geometry": _SHAPES, "geography": _SHAPES}
_DELIMITERS = {"box": ";", "geometry": ":", "geography": ":"}


def with_arrays(makers):
    """Each type's maker, that of its array, and that of an array which is declared with two dimensions."""
    arrays = {f"{kind}[]": partial(_array, make, _DELIMITERS.get(kind, ",")) for kind, make in makers.items()}
    return makers | arrays | {f"{kind}[]": arrays[kind] for kind in list(arrays)[:1]}


def create(db, table, makers):
    """Each column is named like its type."""
    columns = ", ".join(f"{Identifier(kind).as_string()} {kind}" for kind in makers)
    db.sql(f"CREATE TABLE {table} (id int PRIMARY KEY, {columns})")


def fill(db, table, makers, dice, ids):
    with db.connect() as connection, connection.cursor().copy(f"COPY {table} FROM STDIN") as copy:
        for number in ids:
            copy.write_row([number, *(None if dice.random() < 0.1 else make(dice) for make in makers.values())])
