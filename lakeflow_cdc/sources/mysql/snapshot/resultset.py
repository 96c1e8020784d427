"""Decodes the rows of a SELECT column by column, with one cursor for each row."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from lakeflow_cdc.compute.vectorized import Bytes, Flags, Ints, Words, to_arrow
from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.schema.table import Column, arrow_schema, arrow_type
from lakeflow_cdc.sources.mysql.client.packets import HEADER, Block
from lakeflow_cdc.sources.mysql.client.vectorized import ZeroDates, as_text, as_vectors, calendar

_NULL = 251
_LENGTH_WIDTHS = {252: 2, 253: 3, 254: 8}
_DATE, _DATETIME, _MICROSECOND = len("2000-01-01"), len("2000-01-01 00:00:00"), len("2000-01-01 00:00:00.000000")
# Any number of at most so many digits fits the type.
_INTEGER_DIGITS = {"int": 9, "bigint": 18}
_EACH_BYTE = 0x0101010101010101
_POWERS_OF_TEN = 10 ** np.arange(9, dtype=np.int64)


def decode_block(block: Block, columns: Sequence[Column], zero_dates: Counter[str]) -> pa.Table:
    data, bounds = Bytes(block.data), block.bounds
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
    lengths = marks * ~null
    if marks.max() > _NULL:
        for mark, width in _LENGTH_WIDTHS.items():
            long = np.flatnonzero(marks == mark)
            lengths[long] = np.minimum(data.little(starts[long], width), 1 << 40)
            starts[long] += width
    return starts, lengths, null


def _convert(column: Column, data: Bytes, starts: Ints, lengths: Ints, null: Flags, zero_dates: ZeroDates) -> pa.Array:
    if column.lake_type in ("date", "timestamp", "timestamp_ntz"):
        return _temporal(column, data, starts, lengths, null, zero_dates)
    if column.lake_type in _INTEGER_DIGITS and (numbers := _integers(column, data, starts, lengths, null)) is not None:
        return numbers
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


def _integers(column: Column, data: Bytes, starts: Ints, lengths: Ints, null: Flags) -> pa.Array | None:
    """Parse integers, eight digits in a step. Return None if one is very long or malformed, which Arrow then judges."""
    words = data.little(starts, 8)
    negative = (words.astype(np.uint8) == ord("-")) & ~null
    if has_signs := negative.any():
        starts, lengths = starts + negative, lengths - negative
        words = data.little(starts, 8)
    longest = int(lengths.max())
    if longest > _INTEGER_DIGITS[column.lake_type] or ((lengths <= 0) & ~null).any():
        return None
    numbers = _eight_digits(words, np.minimum(lengths, 8))
    for done in range(8, longest, 8):
        counts = np.clip(lengths - done, 0, 8)
        if numbers is None or (more := _eight_digits(data.little(starts + done, 8), counts)) is None:
            return None
        numbers = numbers * _POWERS_OF_TEN.take(counts) + more
    if numbers is None:
        return None
    numbers = np.where(negative, -numbers, numbers) if has_signs else numbers
    return to_arrow(numbers.astype(np.int32) if column.lake_type == "int" else numbers, null)


def _eight_digits(words: Words, counts: Ints) -> Ints | None:
    """Return the number that the first `counts` bytes of each word spell, or None if one of them is not a digit.

    The shift drops the other bytes and leaves leading zeros. Each multiplication then joins neighbouring groups of
    digits: into pairs, into fours, and into all eight.
    """
    digits: Words = (words ^ np.uint64(ord("0") * _EACH_BYTE)) << (64 - 8 * counts).view(np.uint64)
    if digits.view(np.uint8).max() > 9:
        return None
    for width, groups in ((1, 0x00FF00FF00FF00FF), (2, 0x0000FFFF0000FFFF), (4, 0x00000000FFFFFFFF)):
        digits *= np.uint64(1 + (10**width << 8 * width))
        digits >>= np.uint64(8 * width)
        digits &= np.uint64(groups)
    return digits.view(np.int64)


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
