"""Takes a column of arrays apart, in a few numpy steps over all of its bytes.

The server prints an array as `[0:1][1:2]={{a,"b \\"c"},{NULL,""}}`. It gives bounds only if one does not start at 1,
and quotes each element that is empty, reads as NULL, or has a space or any of these marks in it.
"""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from lakeflow_cdc.compute.vectorized import Flags, Ints, contents
from lakeflow_cdc.sources.postgres.values.escapes import find_escapes

_OPEN, _CLOSE, _QUOTE = b'{}"'
_BOUNDS = r"^(\[-?\d+:-?\d+\])+="
_NULL = b"NULL"


@dataclass(frozen=True)
class Elements:
    """The elements of some arrays, each array's after those of the one before."""

    texts: pa.Array  # binary
    offsets: npt.NDArray[np.int32]  # of each array's first element in `texts`, and of the end
    is_flattened: Flags  # for each array, whether it had bounds or several dimensions


def split(texts: pa.Array, delimiter: str) -> Elements:
    """Return the elements of a binary array of texts. NULL has none. Raise ValueError if a text is not an array."""
    texts = texts.fill_null(b"{}") if texts.null_count else texts
    has_bounds = pc.starts_with(texts, "[")
    if has_bounds.true_count:
        texts = pc.replace_substring_regex(texts, _BOUNDS, "", max_replacements=1)
    edges, letters = contents(texts)
    quoting, is_quoted = _quoting(letters)
    is_mark = ((letters == _OPEN) | (letters == _CLOSE) | (letters == ord(delimiter))) & ~is_quoted
    firsts, lasts = edges[:-1], edges[1:] - 1
    if (lasts <= firsts).any() or not ((letters[firsts] == _OPEN) & (letters[lasts] == _CLOSE) & is_mark[lasts]).all():
        raise ValueError("An array is not between braces.")

    marks = np.flatnonzero(is_mark)
    gaps = np.diff(marks) - 1
    marks_before = np.flatnonzero(gaps)  # An empty text has its quotes, so every element fills a gap.
    starts = marks[marks_before] + 1
    is_null = gaps[marks_before] == len(_NULL)
    for place, letter in enumerate(_NULL):
        is_null &= letters.take(starts + place, mode="clip") == letter

    is_kept = ~is_mark
    is_kept[quoting] = False
    kept = letters[is_kept]
    new_starts = starts - (marks_before + 1) - quoting.searchsorted(starts)
    buffers = [
        pa.py_buffer(np.packbits(~is_null, bitorder="little")),
        pa.py_buffer(np.append(new_starts, len(kept)).astype(np.int32)),
        pa.py_buffer(kept),
    ]
    return Elements(
        pa.Array.from_buffers(pa.binary(), len(starts), buffers),
        starts.searchsorted(edges).astype(np.int32),
        has_bounds.to_numpy(zero_copy_only=False) | (letters[firsts + 1] == _OPEN),
    )


def _quoting(letters: npt.NDArray[np.uint8]) -> tuple[Ints, Flags]:
    """Return the places of the quotes and backslashes that are not part of a value, and which bytes are in quotes."""
    is_quote, escapes = letters == _QUOTE, find_escapes(letters)
    is_quote.put(escapes + 1, False, mode="clip")
    is_quoted = np.logical_xor.accumulate(is_quote) if is_quote.any() else is_quote.copy()
    is_quote[escapes] = True
    return np.flatnonzero(is_quote), is_quoted
