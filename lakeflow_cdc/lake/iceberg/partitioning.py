"""Iceberg's partition specs: the transforms from a row to its partition, and the forms of a partition's values.

A value is an integer for any number, date or time, and for a decimal that is the unscaled number.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from typing import Any

import numpy as np
import pyarrow as pa

from lakeflow_cdc.lake.files.edits import NeedsSparkError
from lakeflow_cdc.lake.iceberg import avro
from lakeflow_cdc.lake.iceberg.metadata import Json
from lakeflow_cdc.lake.iceberg.schemas import avro_name, current_schema, lake_type_of
from lakeflow_cdc.lake.iceberg.statistics import Value, as_numbers, single_value, value_of
from lakeflow_cdc.model.schema.table import arrow_type, element_of

Values = tuple[Value | None, ...]  # one for each field of a spec

_TIME_UNITS = {"year": "Y", "month": "M", "day": "D", "hour": "h"}  # numpy's, which count from 1970 and round down
_TRANSFORM = re.compile(r"(identity|void|year|month|day|hour)|(bucket|truncate)\[(\d+)]")


@dataclass(frozen=True)
class PartitionField:
    name: str
    id: int
    column: str
    column_type: str  # a lake type
    transform: str
    width: int  # of `bucket` and `truncate`

    @cached_property
    def lake_type(self) -> str:
        """The type of the field's values."""
        if self.transform in ("identity", "truncate", "void"):
            return self.column_type
        return "date" if self.transform == "day" else "int"

    def apply(self, column: pa.ChunkedArray) -> pa.Array:
        values = column.cast(arrow_type(self.column_type)).combine_chunks()
        if self.transform in _TIME_UNITS:
            times = (
                as_numbers(values).fill_null(0).to_numpy().astype("M8[D]" if self.column_type == "date" else "M8[us]")
            )
            counted = times.astype(f"M8[{_TIME_UNITS[self.transform]}]").astype(np.int32)
            return pa.array(counted, mask=values.is_null().to_numpy(zero_copy_only=False))
        if self.width:
            from pyiceberg_core import transform  # Few tables need it.

            return getattr(transform, self.transform)(values, self.width)
        return as_numbers(values) if self.transform == "identity" else pa.nulls(len(values), pa.int32())


@dataclass(frozen=True)
class Spec:
    """A partition spec, and Iceberg's `Partitioner`. A partition's text is the spec's id and the values, in JSON."""

    id: int
    fields: tuple[PartitionField, ...]
    omitted = ()  # Iceberg's data files have all columns.

    @classmethod
    def of(cls, head: Json, spec_id: int) -> "Spec":
        """Return a spec of the table. Raise NeedsSparkError if only Spark can work out its values."""
        columns = {field["id"]: field for field in current_schema(head)["fields"]}
        return cls(spec_id, tuple(_field_of(field, columns) for field in fields_of(head, spec_id)))

    def values(self, rows: pa.Table) -> Sequence[pa.Array]:
        return [field.apply(rows[field.column]) for field in self.fields]

    def encode(self, values: Sequence[pa.Scalar]) -> str:
        return self.text_of(tuple(map(value_of, values)))

    def constants(self, partition: str) -> Mapping[str, pa.Scalar]:
        return {}

    def prefix(self, partition: str) -> str:
        """Return no subfolder, since Iceberg finds a partition's files by the manifests."""
        return ""

    def text_of(self, values: Values) -> str:
        return json.dumps([self.id, *values], separators=(",", ":"), default=bytes.hex)

    def values_in(self, partition: str) -> Values:
        pairs = zip(self.fields, json.loads(partition)[1:], strict=True)
        return tuple(
            bytes.fromhex(value) if field.lake_type == "binary" and value is not None else value
            for field, value in pairs
        )

    @cached_property
    def avro_type(self) -> avro.PartitionType:
        return tuple((avro_name(field.name), field.id, field.lake_type) for field in self.fields)

    def to_avro(self, values: Values) -> avro.Record:
        record: avro.Record = {}
        for (name, _, lake_type), value in zip(self.avro_type, values, strict=True):
            if lake_type.startswith("decimal") and isinstance(value, int):
                value = value.to_bytes(avro.decimal_bytes(lake_type), "big", signed=True)
            record[name] = value
        return record

    def from_avro(self, record: avro.Record) -> Values:
        return tuple(
            int.from_bytes(value, "big", signed=True) if field.lake_type.startswith("decimal") and value else value
            for field, value in zip(self.fields, record.values(), strict=True)
        )

    def summaries(self, partitions: Iterable[Values]) -> list[avro.Record]:
        """Return the range of each field's values, by which a reader skips a manifest."""
        summaries = []
        for field, values in zip(self.fields, zip(*partitions, strict=True), strict=True):
            known: list[Any] = [value for value in values if value is not None]
            ends = {"lower_bound": min, "upper_bound": max} if known else {}
            bounds = {name: single_value(field.lake_type, end(known)) for name, end in ends.items()}
            summaries.append({"contains_null": len(known) < len(values), "contains_nan": False, **bounds})
        return summaries


def spec_id_in(partition: str) -> int:
    return int(json.loads(partition)[0])


def fields_of(head: Json, spec_id: int) -> Sequence[Json]:
    return list(next(spec["fields"] or () for spec in head["partition-specs"] if spec["spec-id"] == spec_id))


def _field_of(field: Json, columns: Mapping[int, Json]) -> PartitionField:
    column, parsed = columns.get(field.get("source-id", -1)), _TRANSFORM.fullmatch(field["transform"])
    if not (column and parsed):
        raise NeedsSparkError(f"Its partition field {field['name']} has an unknown column or transform.")
    # Readers take such a column's value from the partition, and writers differ on NaN and -0.0.
    if (lake_type := lake_type_of(column)) in (None, "float", "double") or element_of(str(lake_type)):
        raise NeedsSparkError(f"It is partitioned by {column['name']}, whose type only Spark partitions by.")
    if parsed[3] and not find_spec("pyiceberg_core"):
        raise NeedsSparkError(f"Its partitioning by {parsed[2]}() needs the Python package pyiceberg-core.")
    transform, width = parsed[1] or parsed[2], int(parsed[3] or 0)
    return PartitionField(field["name"], field["field-id"], column["name"], str(lake_type), transform, width)
