"""Translates between the lake's columns and the schemas in an Iceberg table's metadata."""

import re
import time
import uuid
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

import pyarrow as pa

from lakeflow_cdc.lake.files.parquet import FIELD_ID
from lakeflow_cdc.lake.iceberg.hadoop_commit import Json
from lakeflow_cdc.model.schema.table import Column, arrow_type

_TYPES = {
    **{name: name for name in ("boolean", "int", "float", "double", "date", "string", "binary")},
    "bigint": "long",
    "timestamp": "timestamptz",
    "timestamp_ntz": "timestamp",
}
_LAKE_TYPES = {kind: name for name, kind in _TYPES.items()}
_VECTOR = "array<float>"
_FIRST_PARTITION_ID = 1000


def columns_of(rows: pa.Table) -> list[Column]:
    lake_types = {arrow_type(name): name for name in _TYPES}
    return [Column(field.name, lake_types[field.type]) for field in rows.schema]


def new_table(location: str, columns: Sequence[Column], properties: Mapping[str, str], partition: str) -> Json:
    """Return the metadata of an empty table. It is partitioned by the values of the column `partition`, if given."""
    ids = count(len(columns) + 1)
    fields: list[dict[str, Any]] = []
    for number, column in enumerate(columns, 1):
        kind: object = _TYPES.get(column.lake_type, column.lake_type.replace(",", ", "))
        if column.lake_type == _VECTOR:
            kind = {"type": "list", "element-id": next(ids), "element": "float", "element-required": False}
        fields.append({"id": number, "name": column.name, "required": False, "type": kind})
    partitions = [
        {"name": partition, "transform": "identity", "source-id": field["id"], "field-id": _FIRST_PARTITION_ID}
        for field in fields
        if partition and field["name"] == partition
    ]
    return {
        "format-version": 2,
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
        "default-sort-order-id": 0,
        "sort-orders": [{"order-id": 0, "fields": []}],
        "properties": {key: value for key, value in properties.items() if key != "format-version"},
        "refs": {},
    }


def current_schema(head: Json) -> Json:
    return dict(next(schema for schema in head["schemas"] if schema["schema-id"] == head["current-schema-id"]))


def current_spec(head: Json) -> Json:
    return dict(next(spec for spec in head["partition-specs"] if spec["spec-id"] == head["default-spec-id"]))


def lake_type_of(field: Json) -> str | None:
    """Return a field's lake type, or None if the pipeline would not have made such a field."""
    kind = field["type"]
    if field["required"]:
        return None
    if not isinstance(kind, str):
        return _VECTOR if kind.get("element") == "float" and not kind["element-required"] else None
    return kind.replace(" ", "") if kind.startswith("decimal") else _LAKE_TYPES.get(kind)


def arrow_field(field: Json) -> pa.Field:
    """Return the field with the name and the ids that it has in a data file."""
    kind = arrow_type(str(lake_type_of(field)))
    if pa.types.is_list(kind):
        kind = pa.list_(with_id(kind.value_field, field["type"]["element-id"]))
    return with_id(pa.field(_avro_name(field["name"]), kind), field["id"])


def with_id(field: pa.Field, field_id: int) -> pa.Field:
    return field.with_metadata({FIELD_ID: str(field_id)})


def _avro_name(name: str) -> str:
    """Escape a name as Iceberg does, which gives the columns of a Parquet file only names that Avro accepts."""
    escaped = "".join(letter if letter.isalnum() or letter == "_" else f"_x{ord(letter):X}" for letter in name)
    return re.sub(r"^(?=\d)", "_", escaped)
