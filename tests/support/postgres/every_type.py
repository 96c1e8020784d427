"""A table with a column of each type for which Debezium's PostgreSQL connector has a form."""

# Each column's type, its value, and what that is once a feed has read it back.
EVERY_TYPE = {
    "flag": ("boolean", "true", True),
    "small": ("smallint", "-3", -3),
    "big": ("bigint", "9223372036854775807", 2**63 - 1),
    "object": ("oid", "4294967295", 2**32 - 1),
    "single": ("real", "1.5", 1.5),
    "twice": ("double precision", "'-Infinity'", "-inf"),
    "amount": ("numeric(10,2)", "-123.45", "-123.45"),
    "wide": ("numeric(45,2)", f"{10**42}.5", f"{10**42}.50"),
    "free": ("numeric", "1.2340", "1.2340"),
    "cash": ("money", "1.5", "1.50"),
    "day": ("date", "'2024-03-01'", "2024-03-01"),
    "milli": ("timestamp(3)", "'2024-03-01 12:00:00.123'", "2024-03-01 12:00:00.123000"),
    "never": ("timestamp(3)", "'infinity'", "9999-12-31 23:59:59.999999"),
    "micro": ("timestamp", "'1969-03-01 12:00:00.123456'", "1969-03-01 12:00:00.123456"),
    "zoned": ("timestamptz", "'2024-03-01 12:00:00.5+02'", "2024-03-01 10:00:00.500000+00:00"),
    "coarse": ("timestamptz(2)", "'2024-03-01 12:00:00.5+02'", "2024-03-01 10:00:00.500000+00:00"),
    "clock": ("time", "'12:00:00.25'", "12:00:00.25"),
    "short": ("time(3)", "'01:02:03'", "01:02:03"),
    "zoned_clock": ("timetz", "'01:00:00.5+02:30'", "22:30:00.5Z"),
    "span": ("interval", "'1 year 1 month -1 day 2.5 seconds'", 34_101_002_500_000),
    "words": ("varchar(9)", "'naïve \"'", 'naïve "'),
    "fixed": ("char(3)", "'a'", "a  "),
    "bytes": ("bytea", r"'\x00ff'", r"b'\x00\xff'"),
    "one_bit": ("bit(1)", "B'1'", True),
    "bits": ("bit(9)", "B'100000010'", 258),
    "more_bits": ("varbit", "B'101'", "101"),
    "uid": ("uuid", "'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11'", "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"),
    "doc": ("jsonb", """'{"a":1}'""", '{"a": 1}'),
    "mood": ("mood", "'it''s'", "it's"),
    "address": ("inet", "'10.0.0.1'", "10.0.0.1"),
    "between_": ("int4range", "'[1,3]'", "[1,4)"),
    "spot": ("point", "'(0,2)'", b"\x01\x01" + bytes(18) + b"@"),
    "numbers": ("integer[]", "'{1,NULL,3}'", "[1, null, 3]"),
    "texts": ("text[]", """'{a,"b c"}'""", '["a", "b c"]'),
    "amounts": ("numeric(4,1)[]", "'{1.5}'", '["1.5"]'),
    "days": ("date[]", "'{2024-03-01}'", '["2024-03-01"]'),
}
_COLUMNS = ", ".join(f"{name} {kind}" for name, (kind, *_) in EVERY_TYPE.items())
_REQUIRED = ", ".join(f"{name} {kind} NOT NULL" for name, (kind, *_) in EVERY_TYPE.items())
VALUES = ", ".join(value for _, value, _ in EVERY_TYPE.values())
LARGE = "(SELECT string_agg(md5(n::text), '') FROM generate_series(1, 300) n)"  # It is stored apart from its row.

TABLES = f"""
CREATE TYPE mood AS ENUM ('ok', 'it''s'); CREATE TABLE every (id int PRIMARY KEY, {_COLUMNS});
CREATE TABLE required (id int PRIMARY KEY, {_REQUIRED});
CREATE TABLE large (id int PRIMARY KEY, v int, body text, data bytea, texts text[], numbers int[]);
CREATE TABLE whole (id int PRIMARY KEY, v int, body text); ALTER TABLE whole REPLICA IDENTITY FULL;
CREATE TABLE keyless (v int); ALTER TABLE keyless REPLICA IDENTITY FULL
"""
CHANGES = f"""
INSERT INTO every VALUES (1, {VALUES}); INSERT INTO every (id) VALUES (2); UPDATE every SET id = 3 WHERE id = 2;
INSERT INTO required VALUES (1, {VALUES}); DELETE FROM required;
INSERT INTO large VALUES (1, 0, {LARGE}, {LARGE}::bytea, ARRAY[{LARGE}],
  ARRAY(SELECT hashint4(n) FROM generate_series(1, 3000) n));
UPDATE large SET v = 1; UPDATE large SET id = 2;
INSERT INTO whole VALUES (1, 0, {LARGE}), (2, 0, NULL); UPDATE whole SET v = 1; DELETE FROM whole WHERE id = 2;
INSERT INTO keyless VALUES (1); TRUNCATE keyless; INSERT INTO keyless VALUES (2), (2), (3);
UPDATE keyless SET v = 4 WHERE v = 3
"""
