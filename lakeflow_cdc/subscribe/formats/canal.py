"""A change as one of Canal's flat messages. docs/subscribing.md has the differences."""

import json
import math
import re
import struct
from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, date, datetime
from decimal import Decimal
from functools import lru_cache
from typing import Any

from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.model.schema.source_types import BINARIES, SPATIAL, TEXTS, SqlType
from lakeflow_cdc.model.schema.table import TEXT_PREFIX
from lakeflow_cdc.model.text import wire_values
from lakeflow_cdc.subscribe.change import Change, Row, declared_of, dialect_of, name_of

_TYPES = {"r": "INSERT", "c": "INSERT", "u": "UPDATE", "d": "DELETE", "t": "TRUNCATE"}
_DDL_TYPES = {r"CREATE\b.{0,12}\bINDEX": "CINDEX", r"DROP\s+INDEX": "DINDEX", r"CREATE\s+TABLE": "CREATE"}
_DDL_TYPES |= {r"ALTER\s+TABLE": "ALTER", r"DROP\s+TABLE": "ERASE", r"RENAME\s+TABLE": "RENAME"}
# The codes of java.sql.Types. An unsigned value that overflows its type has the next one's.
_INTEGERS = {"tinyint": (-6, 5, 7), "smallint": (5, 4, 15), "mediumint": (4, 4, 23), "int": (4, -5, 31)}
_INTEGERS |= {"bigint": (-5, 3, 63)}
_CODES = {"bit": -7, "float": 7, "double": 8, "decimal": 3, "date": 91, "time": 92, "datetime": 93, "timestamp": 93}
_CODES |= {"enum": 4, "set": -7, "char": 1, "varchar": 12, "year": 12, "json": 12}
_CODES |= dict.fromkeys(TEXTS - {"char", "varchar"}, 2005) | dict.fromkeys(BINARIES, 2004)
_CODES |= dict.fromkeys(SPATIAL | {"vector"}, 2004)
# The nearest of MySQL's types to each of PostgreSQL's, where that is not a text.
_OF_POSTGRESQL = {"bool": "bit(1)", "int2": "smallint", "int4": "int", "int8": "bigint", "oid": "bigint"}
_OF_POSTGRESQL |= {"float4": "float", "float8": "double", "money": "decimal(19,2)", "date": "date", "json": "json"}
_OF_POSTGRESQL |= {"timestamp": "datetime(6)", "timestamptz": "timestamp(6)", "jsonb": "json"}
_OF_POSTGRESQL |= dict.fromkeys(("bytea", "geometry", "geography"), "longblob")
_OF_POSTGRESQL |= dict.fromkeys(("vector", "halfvec"), "vector")
_WIDEST_DECIMAL = 38


def key(change: Change) -> dict[str, str | None]:
    return _texts(change, change.key)


def message(change: Change, now: datetime) -> dict[str, Any]:
    name, declared, row = name_of(change), declared_of(change), change.after or change.before
    names = {name for column in change.changed for name in (column, TEXT_PREFIX + column)}
    was = {column: value for column, value in (change.before or {}).items() if column in names}
    types = _mysql_types(change)
    return {
        "data": row and [_texts(change, row)],
        "database": name.database,
        "es": wire_values.micros_of(change.committed_at or now) // 1000,
        "gtid": "",
        "id": Position.of_sortable(change.position).minor,
        "isDdl": row is None,
        "mysqlType": row and {column: str(replace(kind, required=False)) for column, kind in types.items()},
        "old": [_texts(change, was)] if change.op == "u" else None,
        "pkNames": list(declared.key) or None,
        "sql": change.ddl or "",
        "sqlType": row and {column: _code(kind, row.get(column)) for column, kind in types.items()},
        "table": "" if name.table == "*" else name.table,
        "ts": wire_values.micros_of(now) // 1000,
        "type": _TYPES.get(change.op) or _ddl_type(change.ddl),
    }


def _mysql_types(change: Change) -> Mapping[str, SqlType]:
    types = declared_of(change).types
    return types if dialect_of(change).name == "mysql" else {name: _nearest(kind) for name, kind in types.items()}


@lru_cache(4096)
def _nearest(kind: SqlType) -> SqlType:
    if kind.array:
        return SqlType("json")
    if kind.kind == "numeric" and kind.size and 0 <= (kind.scale or 0) <= kind.size <= _WIDEST_DECIMAL:
        return SqlType("decimal", kind.size, kind.scale or 0)
    if kind.kind == "varchar" and kind.size:
        return SqlType("varchar", kind.size)
    return SqlType.parse(_OF_POSTGRESQL.get(kind.kind, "longtext"))


def _ddl_type(sql: str | None) -> str:
    if sql is None:
        return "ALTER"
    bare = re.sub(r"/\*.*?\*/", "", sql, flags=re.S).lstrip()
    return next((kind for form, kind in _DDL_TYPES.items() if re.match(form, bare, re.I | re.S)), "QUERY")


def _code(kind: SqlType, value: Any) -> int:
    """Return the column's code in java.sql.Types."""
    if kind.kind in _INTEGERS:
        usual, wider, bits = _INTEGERS[kind.kind]
        return wider if value is not None and int(value) >= 1 << bits else usual
    return _CODES.get(kind.kind, 12)


def _texts(change: Change, row: Row) -> dict[str, str | None]:
    types = _mysql_types(change)
    return {
        name: row.get(TEXT_PREFIX + name) if value is None else _text(types[name], value)
        for name, value in row.items()
        if not name.startswith(TEXT_PREFIX)
    }


def _text(kind: SqlType, value: Any) -> str:
    match value:
        case bytes():
            return value.decode("latin-1")
        case list() if kind.kind == "json":
            return json.dumps([*map(_element, value)], ensure_ascii=False)
        case list():
            return struct.pack(f"<{len(value)}f", *value).decode("latin-1")
        case datetime():
            time = value.astimezone(UTC).replace(tzinfo=None) if value.tzinfo else value
            return time.isoformat(" ", "microseconds")[: 20 + (kind.size or 0)].removesuffix(".")
        case float():
            return _as_java(wire_values.shortest_float(value) if kind.kind == "float" else value)
        case Decimal():
            return f"{value:f}"
        case bool():
            return str(int(value))
    if kind.kind == "enum" and kind.labels:
        return str(kind.labels.index(value) + 1 if value in kind.labels else 0)
    if kind.kind == "set" and kind.labels:
        return str(sum(1 << kind.labels.index(label) for label in value.split(",") if label))
    return f"{value:04}" if kind.kind == "year" else str(value)


def _element(value: Any) -> Any:
    """Return an array's element as JSON can hold it."""
    match value:
        case bytes():
            return wire_values.b64(value)
        case date():
            return value.isoformat()
        case Decimal():
            return f"{value:f}"
        case float() if not math.isfinite(value):
            return _as_java(value)
    return value


def _as_java(number: float) -> str:
    """Format the number as Java's `Double.toString` does."""
    if number == 0 or 1e-3 <= abs(number) < 1e7:
        return repr(number)
    if not (exact := Decimal(repr(number))).is_finite():
        return str(exact)
    first, *rest = exact.normalize().as_tuple().digits
    return f"{'-' * (number < 0)}{first}.{''.join(map(str, rest)) or 0}E{exact.adjusted()}"
