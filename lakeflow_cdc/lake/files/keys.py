"""The keys of some changes, and which of them a file or a row group may hold."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from lakeflow_cdc.compute.arrow import in_key_order, rows_with_keys


class SortedKeys:
    """Keys that are sorted for searching. `keys` must have just the key's columns, and no NULL."""

    def __init__(self, keys: pa.Table) -> None:
        self._keys = in_key_order(keys, keys.column_names).combine_chunks()
        self._values = {name: _comparable(self._keys[name]) for name in keys.column_names}

    def within(self, bounds: Mapping[str, tuple[Any, Any]]) -> range:
        """Return the indexes of the keys that may lie within the bounds.

        A column narrows the range only if the remaining keys have a single value in each earlier column.
        """
        start, stop = 0, self._keys.num_rows
        for name, values in self._values.items():
            if name in bounds:
                least, greatest = bounds[name]
                if isinstance(least, str):
                    least, greatest = (end.encode(errors="surrogatepass") for end in (least, greatest))
                start, stop = bisect_left(values, least, start, stop), bisect_right(values, greatest, start, stop)
            if start >= stop or values[start] != values[stop - 1]:
                break
        return range(start, stop)

    def find(self, stored: pa.Table, among: range) -> npt.NDArray[np.int64]:
        """Return the indexes of the rows of `stored` that have one of the keys whose indexes are in `among`."""
        keys = self._keys.slice(among.start, len(among))
        values, wanted = stored.column(0), keys.column(0)
        # Most row groups are asked for one key, and comparing is cheaper than hashing.
        is_wanted = pc.equal(values, wanted[0]) if len(among) == 1 else pc.is_in(values, wanted)
        indexes = np.asarray(pc.indices_nonzero(is_wanted), np.int64)
        if keys.num_columns > 1 and len(indexes):
            return indexes[rows_with_keys(stored.take(indexes), keys, keys.column_names)]
        return indexes


def _comparable(values: pa.ChunkedArray) -> list[Any]:
    """Give values the form that Parquet's statistics have: text as bytes, and dates and times as numbers."""
    if pa.types.is_string(values.type):
        values = values.cast(pa.binary())
    elif pa.types.is_temporal(values.type):
        values = values.cast(pa.int32() if pa.types.is_date(values.type) else pa.int64())
    return list(values.to_numpy().tolist())
