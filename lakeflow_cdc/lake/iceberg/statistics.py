"""Turns the statistics of a data file into the metrics of an Iceberg manifest, and reads bounds back from those."""

import json
import struct
from collections.abc import Sequence
from decimal import Decimal

import pyarrow as pa

from lakeflow_cdc.lake.files.parquet import FIELD_ID, ColumnStats

_PACKED = {"bool": "?", "int32": "<i", "int64": "<q", "float": "<f", "double": "<d"}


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
    value = limit.as_py()
    if isinstance(value, Decimal):
        numerator, denominator = value.as_integer_ratio()
        unscaled: int = numerator * 10**limit.type.scale // denominator
        return unscaled.to_bytes(max(unscaled, ~unscaled).bit_length() // 8 + 1, "big", signed=True)
    if isinstance(value, str | bytes):
        return value.encode() if isinstance(value, str) else value
    return struct.pack(_PACKED[str(limit.type)], value)


def decoded(lake_type: str, encoded: bytes | None) -> int | str | bytes | None:
    """Decode a bound as `Bounds` has it. Returns None for a type by which files are not skipped."""
    if encoded is None or lake_type == "binary":
        return encoded
    if lake_type in ("int", "bigint", "date", "timestamp", "timestamp_ntz"):
        # The bound of a bigint has only 4 bytes if it was written while the column was an int.
        return int.from_bytes(encoded, "little", signed=True)
    if lake_type.endswith(",0)"):
        return int.from_bytes(encoded, "big", signed=True)
    return encoded.decode() if lake_type == "string" else None
