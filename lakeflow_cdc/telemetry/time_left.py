"""Estimates how many rows the copies have left, and how long those will take.

Rows divided by the average rate would be far off. The first wave also starts Spark's workers. The smallest tables go
first, and cost their commits rather than their rows. Rows differ in width, and the source's row counts are rough.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

_ROW_COST = 100  # A row takes as long as so many bytes, beyond its own.
_HALF_LIFE_SECONDS = 60.0  # of a wave's weight in the speed
_MAX_COUNT_ERROR = 2  # The source's row count is rarely off by more than this factor, unless it is outdated.
_MAX_EXTRAPOLATION = 1000  # Beyond this factor, the largest key is more likely a stray one.


def rows_left(copied: int, counted: int, keys: range | None, next_key: int | None) -> int | None:
    """Return about how many rows an unfinished copy has left, or None if nothing shows that.

    `counted` is the source's rough count. `keys` spans an integer key, and the copy has come up to `next_key`.
    """
    by_count = counted - copied if counted > copied or not copied else None
    if not (copied and keys and next_key is not None and next_key > keys.start):
        return by_count
    passed, ahead = next_key - keys.start, max(keys.stop - next_key, 0)
    by_keys = copied * ahead // passed
    if by_count is None:
        return by_keys if by_keys < copied * _MAX_EXTRAPOLATION else None
    if copied + by_keys > counted * _MAX_COUNT_ERROR:
        return by_count
    # The keys so far say more about the rest the fewer gaps they have, and the more of them have been passed.
    weight = min(max(copied / passed, passed / (passed + ahead)), 1)
    return round(weight * by_keys + (1 - weight) * by_count)


@dataclass(frozen=True)
class CopySize:
    """How much of one copy has landed, and how much is left."""

    rows: int
    rows_left: int | None  # None if that is unknown
    row_bytes: int = 0
    is_small: bool = False  # whether it has a single chunk
    is_finished: bool = False

    def work(self, rows: int) -> int:
        return rows * (self.row_bytes + _ROW_COST)


Sizes = Mapping[str, CopySize]  # by copy id


def share_done(sizes: Collection[CopySize]) -> float:
    """Return the share of the work that has landed, which includes the chunks of earlier runs."""
    if all(size.is_finished for size in sizes):
        return 1
    done, left = sum(size.work(size.rows) for size in sizes), sum(size.work(size.rows_left or 0) for size in sizes)
    return min(done / max(done + left, 1), 0.99)


@dataclass(frozen=True)
class Rate:
    """An amount and the seconds that it took, in which later waves count more."""

    amount: float = 0
    seconds: float = 0

    def after(self, amount: float, seconds: float) -> "Rate":
        weight = 0.5 ** (seconds / _HALF_LIFE_SECONDS)
        return Rate(self.amount * weight + amount, self.seconds * weight + seconds)

    def seconds_for(self, amount: float) -> float | None:
        return 0 if not amount else amount * self.seconds / self.amount if self.amount else None

    @property
    def per_second(self) -> float:
        return self.amount / max(self.seconds, 0.001)


@dataclass(frozen=True)
class Speed:
    """What the waves so far have shown."""

    waves: int = 0
    rows: Rate = Rate()
    work: Rate = Rate()  # of the tables with several chunks
    small_tables: Rate = Rate()

    def after(self, seconds: float, before: Sizes, now: Sizes) -> "Speed":
        """Return the speed after a wave, given the sizes before and after it."""
        moved = [(size, size.rows - before[key].rows) for key, size in now.items() if before.get(key, size) != size]
        rows = (self.rows if self.waves > 1 else Rate()).after(sum(rows for _, rows in moved), seconds)
        speed = replace(self, waves=self.waves + 1, rows=rows)
        if not self.waves:
            return speed
        small = sum(size.is_small and size.is_finished for size, _ in moved)
        work = sum(size.work(rows) for size, rows in moved if not size.is_small)
        if small and not work:
            return replace(speed, small_tables=self.small_tables.after(small, seconds))
        if (for_small := self.small_tables.seconds_for(small)) is None:
            work, for_small = sum(size.work(rows) for size, rows in moved), 0
        # A wave that has small tables too shows little about the large ones, so it is better left out.
        return replace(speed, work=self.work.after(work, seconds - for_small)) if 2 * for_small < seconds else speed

    def seconds_left(self, sizes: Collection[CopySize]) -> float | None:
        """Return how long the rest will take, or None until a wave has measured each kind of table that is left."""
        unfinished = [size for size in sizes if not size.is_finished]
        if any(size.rows_left is None for size in unfinished):
            return None
        for_small = self.small_tables.seconds_for(sum(size.is_small for size in unfinished))
        by_work = [size for size in unfinished if for_small is None or not size.is_small]
        for_rest = self.work.seconds_for(sum(size.work(size.rows_left or 1) for size in by_work))
        return None if for_rest is None else for_rest + (for_small or 0)
