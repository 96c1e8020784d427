"""Debezium's MySQL connector, in its default modes."""

import struct
from datetime import UTC, date, datetime
from decimal import Decimal
from functools import lru_cache
from typing import Any

from lakeflow_cdc.model.log.position import MAJORS_PER_EPOCH, Position
from lakeflow_cdc.model.schema.source_types import BINARIES, SPATIAL, SqlType
from lakeflow_cdc.model.text import wire_values
from lakeflow_cdc.subscribe.change import Change, name_of
from lakeflow_cdc.subscribe.formats.connectors.fields import (
    PLACEHOLDER,
    Connector,
    Encoding,
    Json,
    decimal_schema,
    finite,
    logical,
    single,
    spatial_schema,
    unscaled,
    zoned,
)

_INTEGERS = {"tinyint": (8, 16), "smallint": (16, 32), "mediumint": (32, 32), "int": (32, 64), "bigint": (64, 64)}
_SOURCE = {"table": "string", "server_id": "int64", "gtid": "string", "file": "string", "pos": "int64", "row": "int32"}
_SOURCE |= {"thread": "int64", "query": "string"}
_LAST_ROW = 2**31 - 1  # a change's sequence counts bytes, so it passes that in a transaction of over 2 GiB


def _source(change: Change, position: Position, sequence: int) -> Json:
    name = name_of(change)
    coordinates = {"file": f"binlog.{position.major % MAJORS_PER_EPOCH:06}", "pos": position.minor}
    coordinates |= {"row": min(sequence, _LAST_ROW), "server_id": position.epoch}
    return {"db": name.database, "table": name.table} | coordinates


def _null(kind: SqlType) -> Any:
    if not (kind.required and kind.kind in ("date", "datetime", "timestamp")):
        return None
    return _encoding(kind)[1](
        date(1970, 1, 1) if kind.kind == "date" else datetime.fromtimestamp(0, UTC)
    )  # a zero date


def _placeholder(schema: Json) -> str | None:
    """Return what stands for a value that a feed did not carry."""
    if schema == {"type": "bytes"}:
        return wire_values.b64(PLACEHOLDER.encode())
    return PLACEHOLDER if schema["type"] == "string" else None


@lru_cache(4096)
def _encoding(kind: SqlType) -> Encoding:
    size, scale = kind.size or 0, kind.scale or 0
    match kind.kind:
        case integer if integer in _INTEGERS:
            return {"type": f"int{_INTEGERS[integer][kind.unsigned]}"}, int
        case "bit" if size == 1:
            return {"type": "boolean"}, bool
        case "bit":
            return logical("bytes", "data.Bits", length=size), lambda bits: wire_values.b64(
                int(bits).to_bytes((size + 7) // 8, "little")
            )
        case "float":
            return {"type": "float"}, single
        case "double":
            return {"type": "double"}, finite
        case "decimal":
            return decimal_schema(size, scale), lambda number: unscaled(Decimal(number), scale)
        case "year":
            return logical("int32", "time.Year"), int
        case "date":
            return logical("int32", "time.Date"), wire_values.days_of
        case "datetime" if size <= 3:
            return logical("int64", "time.Timestamp"), lambda time: wire_values.micros_of(time) // 1000
        case "datetime":
            return logical("int64", "time.MicroTimestamp"), wire_values.micros_of
        case "timestamp":
            return logical("string", "time.ZonedTimestamp"), lambda time: zoned(time, size)
        case "time":
            return logical("int64", "time.MicroTime"), wire_values.time_micros
        case "json":
            return logical("string", "data.Json"), lambda text: wire_values.spaced_json(text, "")
        case "enum" | "set":
            allowed = ",".join(label.replace(",", "\\,") for label in kind.labels)
            return logical("string", "data.Enum" if kind.kind == "enum" else "data.EnumSet", allowed=allowed), str
        case "vector":
            items = {"items": {"type": "float", "optional": False}}
            return logical("array", "data.FloatVector") | items, lambda all_: [*map(wire_values.shortest_float, all_)]
        case spatial if spatial in SPATIAL:
            is_point = spatial == "point"
            return spatial_schema("Point" if is_point else "Geometry"), lambda data: _geometry(data, is_point)
        case binary if binary in BINARIES:
            return {"type": "bytes"}, wire_values.b64
    return {"type": "string"}, str


def _geometry(data: bytes, is_point: bool) -> Json:
    """Split a spatial value. MySQL keeps the SRID in the four bytes before the WKB."""
    whole = {"wkb": wire_values.b64(data[4:]), "srid": int.from_bytes(data[:4], "little") or None}
    return (
        dict(zip("xy", struct.unpack("<2d", data[9:25]), strict=True)) | whole
        if is_point
        else whole | {"extensions": None}
    )


CONNECTOR = Connector(_SOURCE, _source, _encoding, _null, _placeholder)
