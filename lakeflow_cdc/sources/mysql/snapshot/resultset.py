"""Decodes the rows of a SELECT column by column, with one cursor for each row."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.schema.table import Column, arrow_schema, arrow_type
from lakeflow_cdc.sources.mysql.client.packets import HEADER, Block
from lakeflow_cdc.sources.mysql.client.vectorized import Bytes, Flags, Ints, ZeroDates, as_text, as_vectors, calendar

_NULL = 251
_LENGTH_WIDTHS = {252: 2, 253: 3, 254: 8}
_DATE, _DATETIME, _MICROSECOND = len("2000-01-01"), len("2000-01-01 00:00:00"), len("2000-01-01 00:00:00.000000")


def decode_block(block: Block, columns: Sequence[Column], zero_dates: Counter[str]) -> pa.Table:
    data, bounds = Bytes(block.data), np.array(block.bounds, np.int64)
    at, ends = bounds[:-1] + HEADER, bounds[1:]
    arrays, block_dates = [], ZeroDates(zero_dates)
    for column in columns:
        starts, lengths, null = _measure(data, at)
        at = starts + lengths
        if (at > ends).any():
            raise _damaged()
        arrays.append(_convert(column, data, starts, lengths, null, block_dates))
    if (at != ends).any():
        raise _damaged()
    return block_dates.appended_to(pa.table(arrays, schema=arrow_schema(columns)))


def _damaged() -> TableError:
    return TableError("A row from MySQL does not fit its columns. Check any proxy in between, and report this.")


def _measure(data: Bytes, at: Ints) -> tuple[Ints, Ints, Flags]:
    """Return the start and the length of the value at each offset, and whether the value is NULL."""
    marks, starts = data.byte(at), at + 1
    null = marks == _NULL
    lengths = np.where(null, 0, marks)
    if marks.max() > _NULL:
        for mark, width in _LENGTH_WIDTHS.items():
            long = np.flatnonzero(marks == mark)
            lengths[long] = np.minimum(data.little(starts[long], width), 1 << 40)
            starts[long] += width
    return starts, lengths, null


def _convert(column: Column, data: Bytes, starts: Ints, lengths: Ints, null: Flags, zero_dates: ZeroDates) -> pa.Array:
    if column.lake_type in ("date", "timestamp", "timestamp_ntz"):
        return _temporal(column, data, starts, lengths, null, zero_dates)
    values = data.cut(starts, lengths, null)
    if column.lake_type == "binary":
        return values
    if column.lake_type == "string":
        return as_text(values, column)
    if column.lake_type == "array<float>":
        return as_vectors(values, column)
    try:
        # A FLOAT is sent as a DOUBLE, and reading those digits straight into a float would round twice.
        through = pa.float64() if column.lake_type == "float" else arrow_type(column.lake_type)
        return values.view(pa.string()).cast(through).cast(arrow_type(column.lake_type))
    except pa.ArrowInvalid:
        raise TableError(f"Column {column.name} holds a value that does not fit {column.lake_type}.") from None


def _temporal(column: Column, data: Bytes, starts: Ints, lengths: Ints, null: Flags, zero_dates: ZeroDates) -> pa.Array:
    width = _DATE if column.lake_type == "date" else max(_DATETIME, min(int(lengths.max()), _MICROSECOND))
    digits = data.grid(starts, width) & 0x0F

    def number(start: int, end: int) -> Ints:
        total = np.zeros(len(starts), np.int64)
        for index in range(start, end):
            total = total * 10 + digits[:, index]
        return total

    micros: Ints | int = 0
    if width >= _DATETIME:
        # Every value of a column has the same number of digits after the point.
        fraction = number(_DATETIME + 1, width) * 10 ** (_MICROSECOND - width)
        micros = (number(11, 13) * 3600 + number(14, 16) * 60 + number(17, 19)) * 1_000_000 + fraction
    fields = (number(0, 4), number(5, 7), number(8, 10), micros)
    return calendar(column, fields, max(width - _DATETIME - 1, 0), null, zero_dates)
