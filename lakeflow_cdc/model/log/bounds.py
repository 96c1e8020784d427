"""The smallest and largest key of some changes, which let a MERGE skip files."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import date
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from lakeflow_cdc.model.schema.table import RESERVED_PREFIX, TableSchema
from lakeflow_cdc.model.text.spark_sql import literal, quote
from lakeflow_cdc.model.text.wire_values import days_of

# By column. Numbers are themselves, dates are days and times are microseconds since 1970.
Bounds = dict[str, tuple[int, int] | tuple[str, str]]
# The same for a file, which may have bounds of bytes too.
FileBounds = Mapping[str, tuple[int, int] | tuple[str, str] | tuple[bytes, bytes]]

_LONGEST_TEXT = 200
_COLUMNS_WITHOUT_A_KEY = 12
_FIRST_DAY, _LAST_DAY = days_of(date.min), days_of(date.max)
_MICROSECONDS_IN_A_DAY = 86_400_000_000


def bounds_of(rows: pa.Table, key_names: Sequence[str]) -> Bounds:
    """Return the bounds of the key. With no key, every column helps to name a row, and the first few are taken."""
    bounds: Bounds = {}
    names = [name for name in rows.column_names if not name.startswith(RESERVED_PREFIX)]
    for name in [name for name in key_names if name in names] or names[:_COLUMNS_WITHOUT_A_KEY]:
        values = rows[name]
        if values.null_count or not _has_ends(values):
            continue
        smallest, largest = ends_of(pa.array(pc.min_max(values).values(), values.type))
        if isinstance(smallest, int) or len(smallest) + len(largest) <= _LONGEST_TEXT:
            bounds[name] = (smallest, largest)
    return bounds


def ends_of(values: pa.Array | pa.ChunkedArray) -> list[Any]:
    """Return the values as `FileBounds` has them: None for NULL, and for each value of a type with no bounds."""
    if not (_has_ends(values) or pa.types.is_binary(values.type)):
        return [None] * len(values)
    if pa.types.is_temporal(values.type):
        values = values.cast(pa.int32() if pa.types.is_date(values.type) else pa.int64())
    return [int(value) if isinstance(value, Decimal) else value for value in values.to_pylist()]


def _has_ends(values: pa.Array | pa.ChunkedArray) -> bool:
    kind = values.type
    whole = pa.types.is_integer(kind) or (pa.types.is_decimal(kind) and kind.scale == 0)
    return bool(whole or pa.types.is_temporal(kind) or pa.types.is_string(kind))


def reaches_an_end(ends: tuple[Any, Any], lake_type: str) -> bool:
    """Return whether the bounds of a date or a time include its type's first or last value, where infinities land."""
    in_a_day = 1 if lake_type == "date" else _MICROSECONDS_IN_A_DAY
    return bool(ends[0] <= _FIRST_DAY * in_a_day or ends[1] >= (_LAST_DAY + 1) * in_a_day - 1)


def overlap(first: FileBounds, second: FileBounds) -> bool:
    """Return whether a key can lie within both bounds. Python orders text as the lake does, by code point."""
    pairs: Iterable[tuple[Any, Any]] = ((first[name], second[name]) for name in first.keys() & second.keys())
    return all(left[0] <= right[1] and right[0] <= left[1] for left, right in pairs)


def within(bounds: Bounds, schema: TableSchema, prefix: str = "") -> list[str]:
    """Return SQL conditions on the columns that name a row. As literals, they let Spark skip other files."""
    conditions = []
    for name in schema.key_names or [column.name for column in schema.columns]:
        if name in bounds:
            smallest, largest = (literal(end, schema.lake_type(name)) for end in bounds[name])
            conditions.append(f"{prefix}{quote(name)} >= {smallest} AND {prefix}{quote(name)} <= {largest}")
    return conditions


def widest(several: Iterable[Bounds]) -> Bounds:
    """Return bounds that contain all of these bounds. A column is bounded only if it is bounded in each of them."""
    first, *rest = several
    combined: Bounds = {}
    for name in first:
        if all(name in later for later in rest):
            ends = sorted(end for bounds in (first, *rest) for end in bounds[name])
            combined[name] = (ends[0], ends[-1])  # type: ignore[assignment]  # one column has one type
    return combined
