"""Converts a data file's statistics into the metrics of an Iceberg manifest, and reads bounds back from the metrics."""

import json
from collections.abc import Sequence

import pyarrow as pa
from pyiceberg.conversions import from_bytes, to_bytes
from pyiceberg.types import (
    BinaryType,
    BooleanType,
    DecimalType,
    DoubleType,
    FloatType,
    IntegerType,
    LongType,
    StringType,
)

from lakeflow_cdc.lake.files.parquet import FIELD_ID, ColumnStats

# Dates and times are encoded as the integers that count them.
_TYPES_BY_ARROW = {
    pa.bool_(): BooleanType(),
    pa.int32(): IntegerType(),
    pa.int64(): LongType(),
    pa.float32(): FloatType(),
    pa.float64(): DoubleType(),
    pa.string(): StringType(),
    pa.binary(): BinaryType(),
}
# The lake types by which files are skipped, besides decimals with no fraction.
_BOUNDED_TYPES = {
    **dict.fromkeys(("int", "date"), IntegerType()),
    **dict.fromkeys(("bigint", "timestamp", "timestamp_ntz"), LongType()),
    "string": StringType(),
    "binary": BinaryType(),
}
_WHOLE_DECIMAL = DecimalType(38, 0)


def describe(_rows: int, columns: Sequence[ColumnStats]) -> str:
    """Return JSON that has each column's count of NULLs and its bounds, which a task sends to the driver."""
    described = {}
    for column in columns:
        limits = [_encoded(pa.scalar(limit, column.field.type)).hex() for limit in column.limits or ()]
        described[int(column.field.metadata[FIELD_ID])] = [column.nulls, *limits]
    return json.dumps(described)


def metrics(rows: int, described: str) -> dict[str, dict[int, int] | dict[int, bytes]]:
    """Return the metrics in the JSON of `describe`, under the names that a manifest has for them."""
    columns = {int(field_id): values for field_id, values in json.loads(described).items()}
    bounded = {field_id: values[1:] for field_id, values in columns.items() if values[1:]}
    return {
        "value_counts": dict.fromkeys(columns, rows),
        "null_value_counts": {field_id: values[0] for field_id, values in columns.items()},
        "lower_bounds": {field_id: bytes.fromhex(least) for field_id, (least, _) in bounded.items()},
        "upper_bounds": {field_id: bytes.fromhex(greatest) for field_id, (_, greatest) in bounded.items()},
    }


def _encoded(limit: pa.Scalar) -> bytes:
    """Encode a bound by Iceberg's "binary single-value serialization"."""
    if pa.types.is_temporal(limit.type):
        limit = limit.cast(pa.int32() if pa.types.is_date(limit.type) else pa.int64())
    if pa.types.is_decimal(limit.type):
        return to_bytes(DecimalType(limit.type.precision, limit.type.scale), limit.as_py())
    return to_bytes(_TYPES_BY_ARROW[limit.type], limit.as_py())


def decoded(lake_type: str, encoded: bytes | None) -> int | str | bytes | None:
    """Decode a bound into the form that `Bounds` has. Return None for a type by which files are not skipped."""
    if encoded is None:
        return None
    if lake_type.endswith(",0)"):
        return int(from_bytes(_WHOLE_DECIMAL, encoded))
    return from_bytes(_BOUNDED_TYPES[lake_type], encoded) if lake_type in _BOUNDED_TYPES else None
