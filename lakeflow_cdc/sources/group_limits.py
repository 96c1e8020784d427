"""How long and how much the reader of a database's log gathers for one segment."""

from collections.abc import Collection

SEGMENT_BYTES = 16 << 20
LINGER_SECONDS = 0.15
LONGEST_LINGER_SECONDS = 3.0  # while the reader is behind the log
# Over this many tables or more, a segment may be this many times as large.
_MANY_TABLES, _MAX_GROWTH = 500, 3


def is_full(total: float, by_table: Collection[float], limit: int) -> bool:
    """Return whether so many bytes make a segment. The limit holds for each table, which is decoded in one piece."""
    room = limit * (1 + (_MAX_GROWTH - 1) * min(len(by_table) / _MANY_TABLES, 1))
    return total >= room or (total >= limit and max(by_table, default=0) >= limit)
