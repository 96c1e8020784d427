"""A change as Debezium's MySQL connector sends it by default. docs/subscribing.md has the differences."""

import struct
from collections.abc import Callable
from datetime import UTC, date, datetime
from decimal import Decimal
from functools import cache, lru_cache
from importlib.metadata import version
from typing import Any

from lakeflow_cdc.model.log.position import MAJORS_PER_EPOCH, Position
from lakeflow_cdc.model.schema.source_types import BINARIES, SPATIAL, SqlType
from lakeflow_cdc.model.schema.table import TEXT_PREFIX
from lakeflow_cdc.model.text import wire_values
from lakeflow_cdc.subscribe.change import Change, Row, declared_of, name_of

Json = dict[str, Any]
PLACEHOLDER = "__debezium_unavailable_value"
_INTEGERS = {"tinyint": (8, 16), "smallint": (16, 32), "mediumint": (32, 32), "int": (32, 64), "bigint": (64, 64)}
_SOURCE = {"version": "string", "connector": "string", "name": "string", "ts_ms": "int64", "snapshot": "string"}
_SOURCE |= {"db": "string", "sequence": "string", "ts_us": "int64", "ts_ns": "int64", "table": "string"}
_SOURCE |= {"server_id": "int64", "gtid": "string", "file": "string", "pos": "int64", "row": "int32"}
_SOURCE |= {"thread": "int64", "query": "string"}
_LAST_ROW = 2**31 - 1  # a change's sequence counts bytes, so it passes that in a transaction of over 2 GiB
_TRANSACTION = {"id": "string", "total_order": "int64", "data_collection_order": "int64"}
_STRING = {"type": "string", "optional": False}
_EXTENSIONS = {"type": "map", "keys": _STRING, "values": _STRING, "optional": True, "field": "extensions"}
_SENT = dict.fromkeys(("ts_ms", "ts_us", "ts_ns"), "int64")


def key(change: Change, prefix: str, schemas: bool) -> Json | None:
    if not change.key:
        return None
    names = [name for name in change.key if not name.startswith(TEXT_PREFIX)]
    payload = _image(change, change.key, names)
    return (
        {"schema": _row_schema(change, names, f"{prefix}.{change.table}.Key"), "payload": payload}
        if schemas
        else payload
    )


def value(change: Change, prefix: str, now: datetime, schemas: bool) -> Json:
    source, names = _source(change, prefix, now), list(declared_of(change).types)
    source_schema = (
        _struct("io.debezium.connector.mysql.Source", _optional_fields(_SOURCE), field="source") if schemas else {}
    )
    if change.op == "ddl":
        payload = {"source": source, "ts_ms": _times(now)["ts_ms"], "databaseName": source["db"], "ddl": change.ddl}
        fields = [source_schema, *_optional_fields({"ts_ms": "int64", "databaseName": "string", "ddl": "string"})]
        return {"schema": _struct(f"{prefix}.SchemaChangeValue", fields), "payload": payload} if schemas else payload
    images = {"before": _image(change, change.before, names), "after": _image(change, change.after, names)}
    payload = images | {"source": source, "transaction": None, "op": change.op} | _times(now)
    if not schemas:
        return payload
    row = _row_schema(change, names, f"{prefix}.{change.table}.Value") | {"optional": True}
    transaction = _struct("event.block", _optional_fields(_TRANSACTION), field="transaction", optional=True)
    fields = [
        row | {"field": "before"},
        row | {"field": "after"},
        source_schema,
        transaction,
        *_optional_fields({"op": "string"} | _SENT),
    ]
    return {"schema": _struct(f"{prefix}.{change.table}.Envelope", fields), "payload": payload}


@cache
def _version() -> str:
    return f"lakeflow-cdc {version('lakeflow-cdc')}"


def _source(change: Change, prefix: str, now: datetime) -> Json:
    name, position = name_of(change), Position.of_sortable(change.position)
    origin = {"version": _version(), "connector": "mysql", "name": prefix, "db": name.database, "table": name.table}
    coordinates = {"file": f"binlog.{position.major % MAJORS_PER_EPOCH:06}", "pos": position.minor}
    coordinates |= {"row": min(int(change.position.rpartition(":")[2]), _LAST_ROW), "server_id": position.epoch}
    snapshot = {"snapshot": str(change.op == "r").lower()}
    return dict.fromkeys(_SOURCE) | origin | coordinates | snapshot | _times(change.committed_at or now)


def _times(time: datetime) -> Json:
    micros = wire_values.micros_of(time)
    return {"ts_ms": micros // 1000, "ts_us": micros, "ts_ns": micros * 1000}


def _image(change: Change, row: Row | None, names: list[str]) -> Json | None:
    if row is None:
        return None
    types = declared_of(change).types
    image = {name: _value(types[name], row[name]) if name in row else _unknown(types[name]) for name in names}
    return image | {name: None for name in names if TEXT_PREFIX + name in row}


def _value(kind: SqlType, value: Any) -> Any:
    if value is None and kind.required and kind.kind in ("date", "datetime", "timestamp"):  # a zero date
        value = date(1970, 1, 1) if kind.kind == "date" else datetime.fromtimestamp(0, UTC)
    return None if value is None else _encoding(kind)[1](value)


def _unknown(kind: SqlType) -> str | None:
    """Return the placeholder for a value that a feed did not carry."""
    schema = _encoding(kind)[0]
    if schema == {"type": "bytes"}:
        return wire_values.b64(PLACEHOLDER.encode())
    return PLACEHOLDER if schema["type"] == "string" else None


def _row_schema(change: Change, names: list[str], title: str) -> Json:
    types = declared_of(change).types
    return _struct(
        title, [_encoding(types[name])[0] | {"optional": _is_optional(change, name), "field": name} for name in names]
    )


def _is_optional(change: Change, name: str) -> bool:
    """Return whether the field may be null. That includes a value that its type cannot hold, such as 1985-00-00."""
    kind, rows = declared_of(change).types[name], filter(None, (change.before, change.after))
    return not kind.required or any(TEXT_PREFIX + name in row for row in rows)


def _struct(name: str, fields: list[Json], **more: object) -> Json:
    return {"type": "struct", "fields": fields, "optional": False, "name": name} | more


def _optional_fields(types: dict[str, str]) -> list[Json]:
    return [{"type": kind, "optional": True, "field": name} for name, kind in types.items()]


def _logical(kind: str, name: str, **parameters: object) -> Json:
    named = {"type": kind, "name": f"io.debezium.{name}", "version": 1}
    return named | ({"parameters": {key: str(setting) for key, setting in parameters.items()}} if parameters else {})


@lru_cache(4096)
def _encoding(kind: SqlType) -> tuple[Json, Callable[[Any], Any]]:
    """Return a field's schema, and the function that encodes its values."""
    size, scale = kind.size or 0, kind.scale or 0
    match kind.kind:
        case integer if integer in _INTEGERS:
            return {"type": f"int{_INTEGERS[integer][kind.unsigned]}"}, int
        case "bit" if size == 1:
            return {"type": "boolean"}, bool
        case "bit":
            return _logical("bytes", "data.Bits", length=size), lambda bits: wire_values.b64(
                int(bits).to_bytes((size + 7) // 8, "little")
            )
        case "float":
            return {"type": "float"}, lambda number: _finite(wire_values.shortest_float(number))
        case "double":
            return {"type": "double"}, _finite
        case "decimal":
            parameters = {"scale": str(scale), "connect.decimal.precision": str(size)}
            schema = {"type": "bytes", "name": "org.apache.kafka.connect.data.Decimal", "version": 1}
            return schema | {"parameters": parameters}, lambda number: _unscaled(Decimal(number), scale)
        case "year":
            return _logical("int32", "time.Year"), int
        case "date":
            return _logical("int32", "time.Date"), wire_values.days_of
        case "datetime" if size <= 3:
            return _logical("int64", "time.Timestamp"), lambda time: wire_values.micros_of(time) // 1000
        case "datetime":
            return _logical("int64", "time.MicroTimestamp"), wire_values.micros_of
        case "timestamp":
            return _logical("string", "time.ZonedTimestamp"), lambda time: _zoned(time, size)
        case "time":
            return _logical("int64", "time.MicroTime"), wire_values.time_micros
        case "json":
            return _logical("string", "data.Json"), lambda text: wire_values.spaced_json(text, "")
        case "enum" | "set":
            allowed = ",".join(label.replace(",", "\\,") for label in kind.labels)
            return _logical("string", "data.Enum" if kind.kind == "enum" else "data.EnumSet", allowed=allowed), str
        case "vector":
            items = {"items": {"type": "float", "optional": False}}
            return _logical("array", "data.FloatVector") | items, lambda all_: [*map(wire_values.shortest_float, all_)]
        case spatial if spatial in SPATIAL:
            parts = ({"x": "double", "y": "double"} if spatial == "point" else {}) | {"wkb": "bytes", "srid": "int32"}
            schema = _logical("struct", f"data.geometry.{'Point' if spatial == 'point' else 'Geometry'}")
            return schema | {
                "fields": _optional_fields(parts) + [_EXTENSIONS] * (spatial != "point")
            }, lambda data: _geometry(data, spatial == "point")
        case binary if binary in BINARIES:
            return {"type": "bytes"}, wire_values.b64
    return {"type": "string"}, str


def _finite(number: float) -> float | str:
    """Return a finite number as it is.

    JSON cannot express the others, so Kafka Connect quotes Java's names for them.
    """
    return {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}.get(repr(number), number)


def _unscaled(number: Decimal, scale: int) -> str:
    numerator, denominator = number.as_integer_ratio()
    whole = numerator * 10**scale // denominator
    return wire_values.b64(whole.to_bytes((whole if whole >= 0 else ~whole).bit_length() // 8 + 1, "big", signed=True))


def _zoned(time: datetime, digits: int) -> str:
    text = time.astimezone(UTC).replace(tzinfo=None).isoformat(timespec="microseconds")
    return f"{text[: 20 + digits].removesuffix('.')}Z"


def _geometry(data: bytes, is_point: bool) -> Json:
    """Split a spatial value. MySQL keeps the SRID in the four bytes before the WKB."""
    whole = {"wkb": wire_values.b64(data[4:]), "srid": int.from_bytes(data[:4], "little") or None}
    return (
        dict(zip("xy", struct.unpack("<2d", data[9:25]), strict=True)) | whole
        if is_point
        else whole | {"extensions": None}
    )
