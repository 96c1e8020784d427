"""Calculates the boundaries of chunks for an integer key, so that the server need not walk its index."""

from collections.abc import Iterator

from lakeflow_cdc.model.state.chunks import Key

# With at most this many possible keys for each row, a calculated chunk cannot be much too large.
_SPARSEST = 4


def calculated_boundaries(keys: range, rows: int, after: Key | None, chunk_rows: int) -> Iterator[Key] | None:
    """Return evenly spaced boundaries for a table of about `rows` rows, or None if its keys are too sparse for that."""
    if (span := keys.stop - 1 - keys.start) >= _SPARSEST * rows:
        return None
    step = max(chunk_rows, chunk_rows * span // rows)
    start = max(keys.start, int(after[0])) if after else keys.start
    return ((str(boundary),) for boundary in range(start + step, keys.stop, step))
