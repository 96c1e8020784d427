"""Decodes the row events of one table together, so that each numpy step serves many rows."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.log import segment
from lakeflow_cdc.model.log.segment import ENCODING, MAJOR, MINOR, SEQUENCE, Changes, ParentChanges
from lakeflow_cdc.model.schema.table import COMMITTED_AT, OP, arrow_type
from lakeflow_cdc.sources.mysql.binlog.event_types import DELETE, INSERT, UPDATE
from lakeflow_cdc.sources.mysql.binlog.parent_changes import parent_changes_of
from lakeflow_cdc.sources.mysql.binlog.table_map import Layout
from lakeflow_cdc.sources.mysql.binlog.values import json
from lakeflow_cdc.sources.mysql.binlog.values.columns import decode_fixed, decode_variable
from lakeflow_cdc.sources.mysql.client.vectorized import Bytes, Ints, ZeroDates, to_arrow

_OPS = pa.array([segment.INSERT, segment.DELETE, segment.BEFORE, segment.UPDATE])
_TIME = arrow_type("timestamp")
_OWN_FIELDS = [pa.field(OP, pa.string()), pa.field(COMMITTED_AT, _TIME)]
_OWN_FIELDS += [pa.field(name, pa.int64()) for name in (MAJOR, MINOR, SEQUENCE)]
_OWN_BYTES = 8 * len(_OWN_FIELDS)
_FEW_EVENTS = 32  # a numpy step costs as much as measuring this many rows one by one

# The layout and the images; then the code, the transaction's file and offset, the first image's sequence number,
# the commit time and whether it sets off cascades. A plain tuple, because one is made for every event.
RowEvent = tuple[Layout, bytes, int, int, int, int, int, bool]


def decode_events(layout: Layout, events: Sequence[RowEvent]) -> tuple[Changes, list[ParentChanges]]:
    _, images, *numbers, cascading = zip(*events, strict=True)
    codes, files, offsets, sequences, times = np.array(numbers, np.int64)
    data, starts, ends = _measured(layout, images)
    event = ends.searchsorted(starts, side="right")
    counts = np.bincount(event, minlength=len(events))
    if np.count_nonzero(counts[codes == UPDATE] % 2):
        raise _damaged()
    within, code = np.arange(len(starts)) - (counts.cumsum() - counts)[event], codes[event]
    zero_dates = ZeroDates(Counter())
    arrays, fields = _columns(layout, data, starts, zero_dates)
    arrays += [
        _OPS.take(to_arrow(code + ((code == UPDATE) & (within % 2 == 1)))),
        to_arrow(times[event], kind=_TIME),
        to_arrow(files[event]),
        to_arrow(offsets[event]),
        # An event's place in its transaction, in bytes, orders its rows with no need to count those before them.
        to_arrow(sequences[event] + within),
    ]
    rows = pa.Table.from_batches([pa.RecordBatch.from_arrays(arrays, schema=pa.schema(fields + _OWN_FIELDS))])
    rows, nulled = zero_dates.appended_to(rows), zero_dates.counts
    found = Changes(layout.table, layout.fingerprint, layout.key_names, rows, nulled, declared=layout.declared)
    return found, parent_changes_of(found, layout.causes, np.array(cascading)[event]) if layout.causes else []


def net_rows(layout: Layout, events: Sequence[RowEvent]) -> int:
    """How many were inserted, less how many were deleted."""
    total = 0
    for code, sign in ((INSERT, 1), (DELETE, -1)):
        if images := [event[1] for event in events if event[2] == code]:
            total += sign * len(_measured(layout, images)[1])
    return total


def expansion(layout: Layout, images: bytes) -> float:
    """Estimate how many times larger one event's images are once decoded. In Arrow, a NULL takes room too."""
    try:
        rows = len(_row_starts_one_by_one(layout, images, [0], [len(images)]))
    except TableError:  # which decoding reports
        return 1
    return 1 + rows * (layout.decoded_row_bytes + _OWN_BYTES) / len(images)


def _measured(layout: Layout, images: Sequence[bytes]) -> tuple[Bytes, Ints, Ints]:
    """The events' images in one piece, where each row starts, and where each event ends."""
    data, lengths = Bytes(b"".join(images)), np.fromiter(map(len, images), np.int64, len(images))
    ends = lengths.cumsum()
    return data, _row_starts(layout, data, ends - lengths, ends), ends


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
    found = []
    while np.count_nonzero(unfinished := at < ends) > _FEW_EVENTS:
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
    rest = _row_starts_one_by_one(layout, data.padded, at[unfinished].tolist(), ends[unfinished].tolist())
    return np.sort(np.concatenate([*found, np.array(rest, np.int64)]))


def _row_starts_one_by_one(layout: Layout, data: bytes, starts: list[int], ends: list[int]) -> list[int]:
    size, found = (len(layout.fields) + 7) // 8, []
    strides: dict[bytes, tuple[list[tuple[int, int]], int]] = {}  # by a row's null bits
    try:
        for at, end in zip(starts, ends, strict=True):
            while at < end:
                found.append(at)
                if (known := strides.get(nulls := data[at : at + size])) is None:
                    known = strides[nulls] = _strides(layout, int.from_bytes(nulls, "little"))
                lengths, tail = known
                at += size
                for skipped, width in lengths:
                    at += skipped
                    if width == 1:  # indexing is several times faster than `from_bytes`
                        at += 1 + data[at]
                    elif width == 2:
                        at += 2 + data[at] + (data[at + 1] << 8)
                    else:
                        at += width + int.from_bytes(data[at : at + width], "little")
                at += tail
            if at > end:
                raise _damaged()
    except IndexError:
        raise _damaged() from None
    return found


def _strides(layout: Layout, nulls: int) -> tuple[list[tuple[int, int]], int]:
    """For each variable value of a row, the fixed bytes before it and the width of its length; then the fixed rest."""
    lengths, fixed = [], 0
    for field in (field for index, field in enumerate(layout.fields) if not nulls >> index & 1):
        if field.variable:
            lengths.append((fixed, field.width))
        fixed = 0 if field.variable else fixed + field.width
    return lengths, fixed


def _columns(layout: Layout, data: Bytes, starts: Ints, zero_dates: ZeroDates) -> tuple[list[pa.Array], list[pa.Field]]:
    nulls, at = _nulls(layout, data, starts)
    arrays, fields = [], []
    referenced = {name for cause in layout.causes for name in cause.columns}
    for field, null in zip(layout.fields, nulls, strict=True):
        after = at + field.width * ~null
        lengths = data.little(at, field.width).view(np.int64) * ~null if field.variable else None
        field_at, at = at, after if lengths is None else after + lengths
        if not field.column.name or not (layout.included or field.column.name.lower() in referenced):
            continue
        try:
            if lengths is None:
                arrays.append(decode_fixed(field, data, field_at, null, zero_dates))
            else:
                arrays.append(decode_variable(field, data.cut(after, lengths, null)))
        except (ValueError, pa.ArrowException):
            raise TableError(f"The binlog holds a value that column {field.column.name} cannot have.") from None
        metadata = {ENCODING: json.ENCODING_NAME} if field.kind == "json" else None
        fields.append(pa.field(field.column.name, arrays[-1].type, metadata=metadata))
    return arrays, fields
