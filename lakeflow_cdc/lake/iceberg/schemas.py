"""Translates between the lake's columns and the schemas in an Iceberg table's metadata."""

import re
import time
import uuid
from collections.abc import Sequence
from itertools import count
from typing import Any

import pyarrow as pa

from lakeflow_cdc.lake.files.edits import NeedsSparkError
from lakeflow_cdc.lake.files.parquet import FIELD_ID
from lakeflow_cdc.lake.iceberg.metadata import Json
from lakeflow_cdc.lake.iceberg.properties import COMPRESSION, DEFAULT_CODEC, METRICS, why_not_writable
from lakeflow_cdc.model.schema.layout import Layout, Partition
from lakeflow_cdc.model.schema.table import Column, array_of, arrow_type, element_of

_TYPES = {
    **{name: name for name in ("boolean", "int", "float", "double", "date", "string", "binary")},
    "bigint": "long",
    "timestamp": "timestamptz",
    "timestamp_ntz": "timestamp",
}
_LAKE_TYPES = {kind: name for name, kind in _TYPES.items()}
_FIRST_PARTITION_ID = 1000
_ASCENDING = {"transform": "identity", "direction": "asc", "null-order": "nulls-first"}
# Spark or Iceberg gives these names a meaning in CREATE TABLE, and does not just store them.
_RESERVED = re.compile(
    r"location|provider|owner|external|format|uuid|sort-order|identifier-fields|snapshot-count"
    r"|current-(snapshot|schema).*|default-(partition-spec|sort-order)|option\..*"
)


def columns_of(rows: pa.Table) -> list[Column]:
    lake_types = {arrow_type(name): name for name in _TYPES}
    return [Column(field.name, lake_types[field.type]) for field in rows.schema]


def columns_in(head: Json) -> tuple[Column, ...] | None:
    """Return the table's columns, or None if the pipeline would not have made one of them."""
    lake_types = {field["name"]: lake_type_of(field) for field in current_schema(head)["fields"]}
    return tuple(Column(name, str(kind)) for name, kind in lake_types.items()) if all(lake_types.values()) else None


def require_plain(columns: Sequence[Column], layout: Layout) -> None:
    """Raise NeedsSparkError if Spark must create this table, because it would check or interpret the layout."""
    names, properties = {column.name for column in columns}, layout.properties
    if reason := why_not_writable(properties):
        raise NeedsSparkError(reason)
    if properties.get("format-version") != "2" or any(
        _RESERVED.fullmatch(key) or (key.startswith(METRICS) and key.removeprefix(METRICS) not in names)
        for key in properties
    ):
        raise NeedsSparkError("It has a property that Spark interprets.")
    sources = {partition.column for partition in layout.partition_by}
    derived = {_partition_name(partition) for partition in layout.partition_by if partition.transform}
    if len(sources) < len(layout.partition_by) or derived & names:
        raise NeedsSparkError("Its partition fields may conflict with each other, or with a column.")


def new_table(columns: Sequence[Column], layout: Layout, location: str) -> Json:
    """Return the metadata of an empty table, as Spark would make it."""
    ids = count(len(columns) + 1)
    fields: list[dict[str, Any]] = []
    for number, column in enumerate(columns, 1):
        element = element_of(column.lake_type)
        plain = element or column.lake_type
        kind: object = _TYPES.get(plain, plain.replace(",", ", "))
        if element:
            kind = {"type": "list", "element-id": next(ids), "element": kind, "element-required": False}
        fields.append({"id": number, "name": column.name, "required": False, "type": kind})
    numbers = {column.name: number for number, column in enumerate(columns, 1)}
    partitions = [
        {
            "name": _partition_name(partition),
            "transform": _transform(partition),
            "source-id": numbers[partition.column],
            "field-id": field_id,
        }
        for field_id, partition in enumerate(layout.partition_by, _FIRST_PARTITION_ID)
    ]
    order = [{**_ASCENDING, "source-id": numbers[name]} for name in layout.cluster_by]
    properties = {COMPRESSION: DEFAULT_CODEC, **layout.properties}
    return {
        "format-version": 2 if (version := properties.get("format-version", "2")) == "2" else version,
        "table-uuid": str(uuid.uuid4()),
        "location": location,
        "last-sequence-number": 0,
        "last-updated-ms": time.time_ns() // 10**6,
        "last-column-id": next(ids) - 1,
        "current-schema-id": 0,
        "schemas": [{"type": "struct", "schema-id": 0, "fields": fields}],
        "default-spec-id": 0,
        "partition-specs": [{"spec-id": 0, "fields": partitions}],
        "last-partition-id": _FIRST_PARTITION_ID - 1 + len(partitions),
        "default-sort-order-id": int(bool(order)),
        "sort-orders": [{"order-id": int(bool(order)), "fields": order}],
        "properties": {key: value for key, value in properties.items() if key != "format-version"},
        "refs": {},
    }


def _partition_name(partition: Partition) -> str:
    suffix = (partition.transform or "").removesuffix("s").replace("truncate", "trunc")
    return f"{partition.column}_{suffix}" if suffix else partition.column


def _transform(partition: Partition) -> str:
    name = (partition.transform or "identity").removesuffix("s")
    return f"{name}[{partition.width}]" if partition.width else name


def current_schema(head: Json) -> Json:
    if "current-schema-id" not in head:  # as version 1 of the format allows
        return dict(head["schema"])
    return dict(next(schema for schema in head["schemas"] if schema["schema-id"] == head["current-schema-id"]))


def sort_columns(head: Json) -> list[str]:
    """Return the columns of the table's sort order. Raise NeedsSparkError unless it is one that `cluster_by` gives."""
    names = {field["id"]: field["name"] for field in current_schema(head)["fields"]}
    orders = {order["order-id"]: order["fields"] for order in head.get("sort-orders") or ()}
    fields = orders.get(head["default-sort-order-id"]) or ()
    if not all(field.items() >= _ASCENDING.items() and field.get("source-id") in names for field in fields):
        raise NeedsSparkError("Its sort order is not by plain columns, ascending and with NULL first.")
    return [names[field["source-id"]] for field in fields]


def lake_type_of(field: Json) -> str | None:
    """Return a field's lake type, or None if the pipeline would not have made such a field."""
    kind = field["type"]
    if field["required"]:
        return None
    if isinstance(kind, str):
        return _plain_lake_type(kind)
    is_list = isinstance(kind.get("element"), str) and not kind["element-required"]
    return array_of(element) if is_list and (element := _plain_lake_type(kind["element"])) else None


def _plain_lake_type(kind: str) -> str | None:
    return kind.replace(" ", "") if kind.startswith("decimal") else _LAKE_TYPES.get(kind)


def arrow_field(field: Json) -> pa.Field:
    """Return the field with the name and the ids that it has in a data file."""
    kind = arrow_type(str(lake_type_of(field)))
    if pa.types.is_list(kind):
        kind = pa.list_(with_id(kind.value_field, field["type"]["element-id"]))
    return with_id(pa.field(avro_name(field["name"]), kind), field["id"])


def with_id(field: pa.Field, field_id: int) -> pa.Field:
    return field.with_metadata({FIELD_ID: str(field_id)})


def avro_name(name: str) -> str:
    """Escape a name as Iceberg does, which gives the columns of a Parquet file only names that Avro accepts."""
    escaped = "".join(letter if letter.isalnum() or letter == "_" else f"_x{ord(letter):X}" for letter in name)
    return re.sub(r"^(?=\d)", "_", escaped)
