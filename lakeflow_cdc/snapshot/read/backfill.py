"""The backfill, which makes a chunk's rows what they were at its high watermark."""

import time
from collections.abc import Callable
from contextlib import closing

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from lakeflow_cdc.compute.arrow import boundaries_passed, last_of_each_key, without_keys, zero_filled
from lakeflow_cdc.model.errors import LakeflowError
from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.model.log.segment import REMOVALS
from lakeflow_cdc.model.names import Selection, TableName
from lakeflow_cdc.model.schema.table import OP, TEXT_PREFIX, TableSchema
from lakeflow_cdc.model.schema.text_columns import stacked, texts_in
from lakeflow_cdc.model.state.chunks import Chunk
from lakeflow_cdc.sources.protocol import RereadableSource, TableReader, TableSource

# The window is the log between a chunk's watermarks. Past these limits, it is cheaper to leave the window to apply.
WINDOW_BYTES = 64 << 20
_WINDOW_SECONDS = 30
_MAX_KEYS_ASKED = 20_000


def read_window(
    source: TableSource, table: TableName, schema: TableSchema, low: Position, high: Position, reader: int | None
) -> list[pa.Table] | None:
    """Return the table's changes between the watermarks, or None if the log does not give them again.

    Also return None if they are too many, or are not all row changes.
    """
    if not isinstance(source, RereadableSource) or (source.log_bytes_between(low, high) or 0) > WINDOW_BYTES:
        return None
    window: list[pa.Table] = []
    deadline = time.monotonic() + _WINDOW_SECONDS
    try:
        with closing(source.changes_between(low, high, Selection.only(table), reader)) as segments:
            for segment in segments:
                of_table = [changes for changes in segment.changes if changes.table == table]
                window += [changes.rows for changes in of_table]
                if (
                    any(gap.touches(name) for gap in segment.gaps for name in (table, *schema.ancestors))
                    or segment.parent_changes
                    or segment.schema_changes
                    or any(changes.fingerprint != schema.fingerprint for changes in of_table)
                    or sum(rows.nbytes for rows in window) > WINDOW_BYTES
                    or time.monotonic() > deadline
                ):
                    return None
    except LakeflowError:
        return None  # if it matters, capture meets the same fault and reports it
    return window


def backfill_rows(
    rows: pa.Table, window: pa.Table, chunk: Chunk, table: TableReader, decode: Callable[[pa.Table], pa.Table]
) -> pa.Table | None:
    """Return the rows with the window's changes applied, or None if it is unknown which keys belong to the chunk."""
    key_names = table.schema.key_names
    if not table.schema.key_is_enforced or any(window[name].null_count for name in key_names):
        return None  # apply checks such keys
    last = last_of_each_key(zero_filled(window, table.schema), key_names)
    written = last.filter(pc.invert(pc.is_in(last[OP], pa.array(REMOVALS))))
    inside = _inside(written, chunk, table)
    if inside is None:
        return None
    names = [*(column.name for column in table.schema.columns), *(TEXT_PREFIX + name for name in texts_in(written))]
    arrivals = decode(written.filter(inside)).select(names)
    return stacked([without_keys(rows, last, key_names), arrivals])


def _inside(rows: pa.Table, chunk: Chunk, table: TableReader) -> npt.NDArray[np.bool_] | None:
    """Return whether each row's key is in the chunk, or None if that is unknown."""
    boundaries = [boundary for boundary in (chunk.start, chunk.end) if boundary]
    if not boundaries:
        return np.ones(rows.num_rows, np.bool_)
    if table.schema.key_is_ordered:
        return np.asarray(boundaries_passed(rows, boundaries, table.schema) == (1 if chunk.start else 0))
    return table.keys_in_chunk(chunk, rows) if rows.num_rows <= _MAX_KEYS_ASKED else None
