"""A data file's statistics in Iceberg's form."""

import json
import struct
from collections.abc import Sequence
from decimal import Decimal

import pyarrow as pa

from lakeflow_cdc.lake.files.parquet import FIELD_ID, ColumnStats

_PACKED = {"bool": "?", "int32": "<i", "int64": "<q", "float": "<f", "double": "<d"}


def describe(_rows: int, spreads: Sequence[ColumnStats]) -> str:
    described = {}
    for spread in spreads:
        limits = [_encoded(pa.scalar(limit, spread.field.type)).hex() for limit in spread.limits or ()]
        described[int(spread.field.metadata[FIELD_ID])] = [spread.nulls, *limits]
    return json.dumps(described)


def metrics(rows: int, described: str) -> dict[str, dict[int, int] | dict[int, bytes]]:
    """Under the names that a manifest has for them."""
    columns = {int(field_id): facts for field_id, facts in json.loads(described).items()}
    limited = {field_id: facts[1:] for field_id, facts in columns.items() if facts[1:]}
    return {
        "value_counts": dict.fromkeys(columns, rows),
        "null_value_counts": {field_id: facts[0] for field_id, facts in columns.items()},
        "lower_bounds": {field_id: bytes.fromhex(least) for field_id, (least, _) in limited.items()},
        "upper_bounds": {field_id: bytes.fromhex(greatest) for field_id, (_, greatest) in limited.items()},
    }


def _encoded(limit: pa.Scalar) -> bytes:
    """Iceberg's "binary single-value serialization"."""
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
    """A least or greatest value, as `Bounds` has it."""
    if encoded is None or lake_type == "binary":
        return encoded
    if lake_type in ("int", "bigint", "date", "timestamp", "timestamp_ntz"):  # 4 bytes, if written before a promotion
        return int.from_bytes(encoded, "little", signed=True)
    if lake_type.endswith(",0)"):
        return int.from_bytes(encoded, "big", signed=True)
    return encoded.decode() if lake_type == "string" else None
