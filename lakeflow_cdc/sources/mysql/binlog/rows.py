"""Decodes the row events of one table together, so that each numpy step serves many rows."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from lakeflow_cdc.model import changes
from lakeflow_cdc.model.changes import ENCODING, FILE, OFFSET, SEQUENCE, Changes
from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.schema import COMMITTED_AT, OP, arrow_type
from lakeflow_cdc.sources.mysql.binlog import json
from lakeflow_cdc.sources.mysql.binlog.table_map import Layout
from lakeflow_cdc.sources.mysql.binlog.values import decode_fixed, decode_variable
from lakeflow_cdc.sources.mysql.vectors import Bytes, Ints, require_whole_keys

# An update's code is that of its first image. The second image has the next.
INSERT, DELETE, UPDATE = 0, 1, 2
_OPS = pa.array([changes.INSERT, changes.DELETE, changes.BEFORE, changes.UPDATE])

# The layout and the images; then the code, the transaction's file and offset, the first image's sequence number
# and the commit time. A plain tuple, because one is made for every event.
RowEvent = tuple[Layout, bytes, int, int, int, int, int]


def decode_events(layout: Layout, events: Sequence[RowEvent]) -> Changes:
    _, images, *numbers = zip(*events, strict=True)
    codes, files, offsets, sequences, times = (np.array(column, np.int64) for column in numbers)
    data = Bytes(b"".join(images))
    ends = np.cumsum(np.fromiter(map(len, images), np.int64, len(images)))
    begins = np.concatenate([[0], ends[:-1]])
    starts = _row_starts(layout, data, begins, ends)
    event = np.searchsorted(ends, starts, side="right")
    counts = np.bincount(event, minlength=len(events))
    if (counts[codes == UPDATE] % 2).any():
        raise _damaged()
    second = (codes[event] == UPDATE) & ((np.arange(len(starts)) - (np.cumsum(counts) - counts)[event]) % 2 == 1)
    zero_dates: Counter[str] = Counter()
    own = {
        OP: _OPS.take(codes[event] + second),
        COMMITTED_AT: pa.array(times[event]).view(arrow_type("timestamp")),
        FILE: pa.array(files[event]),
        OFFSET: pa.array(offsets[event]),
        # A row's place in its transaction, in bytes, orders it with no need to count the rows before it.
        SEQUENCE: pa.array(sequences[event] + starts - begins[event]),
    }
    rows = _columns(layout, data, starts, zero_dates)
    for name, values in own.items():
        rows = rows.append_column(name, values)
    require_whole_keys(rows, layout.key_names)
    return Changes(layout.table, layout.fingerprint, layout.key_names, rows, zero_dates)


def _damaged() -> TableError:
    return TableError("A row in the binlog does not fit its table map. Check the file with mysqlbinlog.")


def _nulls(layout: Layout, data: Bytes, at: Ints) -> tuple[npt.NDArray[np.bool_], Ints]:
    """A row for each field, and where the values start."""
    size = (len(layout.fields) + 7) // 8
    bits = np.unpackbits(data.grid(at, size).T, axis=0, count=len(layout.fields), bitorder="little")
    return np.ascontiguousarray(bits).view(np.bool_), at + size


def _row_starts(layout: Layout, data: Bytes, at: Ints, ends: Ints) -> Ints:
    """A row starts where the one before it ends, so step k measures the k-th row of every event."""
    widths = np.array([field.width for field in layout.fields], np.int64)[:, None]
    variable = [(index, field.width) for index, field in enumerate(layout.fields) if field.variable]
    found = [at[:0]]
    while (unfinished := at < ends).any():
        at, ends = at[unfinished], ends[unfinished]
        found.append(at)
        null, at = _nulls(layout, data, at)
        present = ~null
        # How far each field reaches, leaving out the contents of variable fields. `at` takes those in.
        reach = np.cumsum(present * widths, axis=0)
        for index, width in variable:
            at = at + data.little(at + reach[index] - width, width).view(np.int64) * present[index]
        at = at + reach[-1]
        if (at > ends).any():
            raise _damaged()
    return np.sort(np.concatenate(found))


def _columns(layout: Layout, data: Bytes, starts: Ints, zero_dates: Counter[str]) -> pa.Table:
    nulls, at = _nulls(layout, data, starts)
    arrays, fields = [], []
    for field, null in zip(layout.fields, nulls, strict=True):
        after = at + field.width * ~null
        try:
            if field.variable:
                lengths = data.little(at, field.width).view(np.int64) * ~null
                arrays.append(decode_variable(field, data.cut(after, lengths, null)))
                at = after + lengths
            else:
                arrays.append(decode_fixed(field, data, at, null, zero_dates))
                at = after
        except (pa.ArrowInvalid, pa.ArrowIndexError):
            raise TableError(f"The binlog holds a value that column {field.column.name} cannot have.") from None
        metadata = {ENCODING: json.ENCODING_NAME} if field.kind == "json" else None
        fields.append(pa.field(field.column.name, arrays[-1].type, metadata=metadata))
    return pa.table(arrays, schema=pa.schema(fields))
