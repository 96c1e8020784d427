"""Kafka Connect's schemas and values in JSON, as all of Debezium's connectors use them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.model.schema.source_types import SqlType
from lakeflow_cdc.model.text import wire_values
from lakeflow_cdc.subscribe.change import Change

Json = dict[str, Any]
Encoding = tuple[Json, Callable[[Any], Any]]  # a field's schema, and the function that encodes its values
PLACEHOLDER = "__debezium_unavailable_value"
_STRING = {"type": "string", "optional": False}
_EXTENSIONS = {"type": "map", "keys": _STRING, "values": _STRING, "optional": True, "field": "extensions"}


@dataclass(frozen=True)
class Connector:
    """How one of Debezium's connectors writes a change."""

    source_fields: Mapping[str, str]  # the types of the fields that it adds to the `source` block
    source: Callable[[Change, Position, int], Json]  # their values and `db`, given the change's position and sequence
    encoding: Callable[[SqlType], Encoding]
    null: Callable[[SqlType], Any]  # what it sends for a NULL
    placeholder: Callable[[Json], Any]  # what stands for a value that a row lacks, given the field's schema
    # What it sends for a value that an old row lacks, if not that. Then an update's old row is whole or null.
    unlogged: Callable[[SqlType], Any] | None = None


def struct_of(name: str, fields: list[Json], **more: object) -> Json:
    return {"type": "struct", "fields": fields, "optional": False, "name": name} | more


def optional_fields(types: Mapping[str, str]) -> list[Json]:
    return [{"type": kind, "optional": True, "field": name} for name, kind in types.items()]


def logical(kind: str, name: str, **parameters: object) -> Json:
    named = {"type": kind, "name": f"io.debezium.{name}", "version": 1}
    return named | ({"parameters": {key: str(setting) for key, setting in parameters.items()}} if parameters else {})


def decimal_schema(precision: int | None, scale: int) -> Json:
    parameters = {"scale": str(scale)} | ({} if precision is None else {"connect.decimal.precision": str(precision)})
    return {"type": "bytes", "name": "org.apache.kafka.connect.data.Decimal", "version": 1, "parameters": parameters}


def spatial_schema(name: str) -> Json:
    is_point = name == "Point"
    parts = ({"x": "double", "y": "double"} if is_point else {}) | {"wkb": "bytes", "srid": "int32"}
    return logical("struct", f"data.geometry.{name}") | {
        "fields": optional_fields(parts) + [_EXTENSIONS] * (not is_point)
    }


def finite(number: float) -> float | str:
    """Return a finite number as it is.

    JSON cannot express the others, so Kafka Connect quotes Java's names for them.
    """
    return {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}.get(repr(number), number)


def single(number: float) -> float | str:
    return finite(wire_values.shortest_float(number))


def unscaled(number: Decimal, scale: int) -> str:
    numerator, denominator = number.as_integer_ratio()
    whole = numerator * 10 ** max(scale, 0) // (denominator * 10 ** max(-scale, 0))
    return wire_values.b64(whole.to_bytes((whole if whole >= 0 else ~whole).bit_length() // 8 + 1, "big", signed=True))


def zoned(time: datetime, digits: int) -> str:
    text = time.astimezone(UTC).replace(tzinfo=None).isoformat(timespec="microseconds")
    return f"{text[: 20 + digits].removesuffix('.')}Z"
