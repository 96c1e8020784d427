"""Backslashes, with which both COPY and the text of an array escape the next byte."""

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from lakeflow_cdc.compute.vectorized import Ints, contents

_BACKSLASH = ord("\\")
# By the byte after a backslash, the byte that COPY means. It writes no other escapes, although it reads them.
_MEANT = np.frombuffer(bytes.maketrans(b"bfnrtv", b"\b\f\n\r\t\v"), np.uint8)


def find_escapes(letters: npt.NDArray[np.uint8]) -> Ints:
    """Return the places of the backslashes that escape the byte after them. In a run, that is every second one."""
    backslashes = np.flatnonzero(letters == _BACKSLASH)
    if not len(backslashes):
        return backslashes
    numbers = np.arange(len(backslashes))
    run_starts = np.maximum.accumulate(np.where(np.diff(backslashes, prepend=-2) > 1, numbers, 0))
    return np.asarray(backslashes[(numbers - run_starts) % 2 == 0])


def unescaped(texts: pa.Array) -> pa.Array:
    """Return a binary array of COPY's fields as the texts that they stand for."""
    edges, letters = contents(texts)
    if not len(escapes := find_escapes(letters)):
        return texts
    kept = np.delete(letters, escapes)
    kept[escapes - np.arange(len(escapes))] = _MEANT[letters[escapes + 1]]
    new_edges = (edges - escapes.searchsorted(edges)).astype(np.int32)
    buffers = [texts.is_valid().buffers()[1], pa.py_buffer(new_edges), pa.py_buffer(kept)]
    return pa.Array.from_buffers(pa.binary(), len(texts), buffers)
