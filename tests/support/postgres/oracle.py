"""What a landed table should hold, worked out from a plain SELECT with none of the product's decoding."""

import json
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from functools import partial

import pyarrow as pa
from psycopg.sql import Identifier

PRINTING = "SET TimeZone = UTC; SET DateStyle = ISO; SET IntervalStyle = iso_8601; SET extra_float_digits = 3"
# A table can be replicated if it is logged, and the log names its old rows. FULL cannot name a virtual column.
_TABLES = """
SELECT relname, relpersistence = 'p' AND ((relreplident = 'f' AND relkind = 'r') OR EXISTS (
  SELECT FROM pg_index WHERE indrelid = c.oid AND indimmediate
    AND CASE relreplident WHEN 'i' THEN indisreplident WHEN 'n' THEN false ELSE indisprimary END))
  AND NOT (relreplident = 'f' AND EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attgenerated = 'v'))
FROM pg_class c WHERE relnamespace = current_schema::regnamespace AND relkind IN ('r', 'p') AND NOT relispartition
ORDER BY 1
"""
_COLUMNS = """
SELECT attname, atttypid, atttypmod, attndims FROM pg_attribute
WHERE attrelid = %s::regclass AND attnum > 0 AND NOT attisdropped
  AND (attgenerated = '' OR (attgenerated = 's' AND current_setting('server_version_num')::int >= 180000))
ORDER BY attnum
"""
_TYPE = """
SELECT CASE typtype WHEN 'b' THEN typname ELSE '' END, typbasetype, typtypmod, typndims,
  CASE WHEN typoutput = 'array_out'::regproc THEN typelem ELSE 0 END FROM pg_type WHERE oid = %s
"""


@dataclass(frozen=True)
class _Form:
    kind: pa.DataType
    parse: Callable  # takes what the server prints
    select: str = "{}"


def tables(server, schema):
    """Each table's name, with whether it can be replicated."""
    return dict(server.sql(_TABLES, schema))


def differences(server, schema, table, landed):
    """A list that is empty if the Arrow table equals its source, in types and values."""
    name = Identifier(schema, table).as_string()
    with server.connect(schema, user="postgres") as connection:
        connection.execute(PRINTING)
        forms = {column: _form(connection, *rest) for column, *rest in connection.execute(_COLUMNS, [name]).fetchall()}
        wanted = [(column, form.kind) for column, form in forms.items()]
        found = [(field.name, field.type) for field in landed.schema if not field.name.startswith("_cdc")]
        if found != wanted:
            return [f"{table}: columns are {found}, not {wanted}"]
        [(kind,)] = connection.execute("SELECT relkind FROM pg_class WHERE oid = %s::regclass", [name])
        selected = ", ".join(form.select.format(Identifier(column).as_string()) for column, form in forms.items())
        sent = connection.execute(f"SELECT {selected} FROM {'' if kind == 'p' else 'ONLY'} {name}").pgresult
        columns = [
            [None if (raw := sent.get_value(row, place)) is None else form.parse(raw) for row in range(sent.ntuples)]
            for place, form in enumerate(forms.values())
        ]
    source = Counter(zip(*(map(_exact, values) for values in columns), strict=True))
    lake = Counter(zip(*(map(_exact, landed[column].to_pylist()) for column in forms), strict=True))
    return [
        f"{table}: {label} {row!s:.500}"
        for label, rows in (("lacks", source - lake), ("has too many of", lake - source))
        for row in list(rows)[:3]
    ]


def _form(connection, type_id, modifier, dimensions):
    [(kind, base, base_modifier, base_dimensions, element)] = connection.execute(_TYPE, [type_id])
    if base:
        return _form(connection, base, base_modifier, base_dimensions)
    if element and dimensions <= 1 and not pa.types.is_list((item := _form(connection, element, modifier, 0)).kind):
        return _array(item)
    return _scalar(kind, modifier)


def _scalar(kind, modifier):
    digits, scale = divmod(modifier - 4, 1 << 16)  # a negative scale reads as a large one
    if kind == "bool":
        return _Form(pa.bool_(), lambda raw: raw == b"t")
    if kind in ("int2", "int4", "int8", "oid"):
        return _Form(pa.int32() if kind in ("int2", "int4") else pa.int64(), int)
    if kind in ("float4", "float8"):
        return _Form(pa.float32() if kind == "float4" else pa.float64(), float, "{}::float8")
    if kind == "numeric" and scale <= digits <= 38:
        return _Form(pa.decimal128(digits, scale), _decimal)
    if kind == "money":
        return _Form(pa.decimal128(19, 2), _decimal, "{}::numeric")
    if kind == "date":
        return _Form(pa.date32(), partial(_date, date))
    if kind in ("timestamp", "timestamptz"):
        return _Form(pa.timestamp("us", "UTC" if kind == "timestamptz" else None), partial(_date, datetime))
    if kind in ("bytea", "geometry", "geography"):
        return _Form(pa.binary(), lambda raw: bytes.fromhex(raw.decode().removeprefix("\\x")))
    if kind in ("vector", "halfvec"):
        return _array(_scalar("float4", -1), "{0}::real[]")
    return _Form(pa.string(), bytes.decode)


def _array(item, array="{0}"):
    """The server takes the array apart, and prints each element as it would a column."""
    printed = f"CASE num_nulls(element) WHEN 0 THEN format('%s', {item.select.format('element')}) END"
    elements = f"ARRAY(SELECT {printed} FROM (SELECT unnest({array}) AS element) elements)"
    return _Form(
        pa.list_(item.kind),
        lambda raw: [None if text is None else item.parse(text.encode()) for text in json.loads(raw)],
        f"CASE WHEN {array} IS NOT NULL THEN to_json({elements}) END",
    )


def _decimal(raw):
    return None if raw == b"NaN" else Decimal(raw.decode())


def _date(kind, raw):
    try:
        return {b"-infinity": kind.min, b"infinity": kind.max}.get(raw) or kind.fromisoformat(raw.decode())
    except ValueError:
        return None


def _exact(value):
    """A form in which equal means identical: -0.0 is not 0.0."""
    if isinstance(value, list):
        return tuple(map(_exact, value))
    if isinstance(value, float):
        return repr(value)
    if isinstance(value, datetime) and value.tzinfo:
        return value.astimezone(UTC).replace(tzinfo=None)
    return value
