"""Decides which files to rewrite, from their metadata alone.

There are three reasons to rewrite. A *fold* combines small files, a *sort* orders files whose keys overlap, and a
*purge* drops deleted rows.

The cost stays in proportion to the changes. A fold or a sort moves its rows up a tier, of which there are few, and a
purge waits for a fixed share of deleted rows.
The tiers of sorting go by density, as in Cassandra's unified compaction strategy.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import ceil, exp, floor, log, log2
from typing import Any, Literal

from lakeflow_cdc.lake.files.table import StoredFile

# Files are kept small, because a change to one row rewrites its file's list of deleted rows, or else the whole file.
TARGET_BYTES, TARGET_ROWS = 32 << 20, 400_000
SMALL_BYTES, SMALL_ROWS = 4 << 20, 100_000  # The files of a copy pass one of these limits.
DELETED_SHARE = 0.08  # So a purge writes under 12 rows for each row that has changed.
_PIECE_BYTES, _PIECE_FILES = 4 * TARGET_BYTES, 256
_MIN_FILES_TO_SORT = 4  # A piece has room for this many files, however large they are.
_SIZE_TIERS = (64 << 10, 512 << 10)
# A sort must leave its rows _GAIN times denser. _LAST_GAIN will do if it takes most of the bytes in their range.
_GAIN, _LAST_GAIN, _LAST_SHARE = 2.5, 1.4, 0.7

KeyRange = tuple[tuple[Any, ...], tuple[Any, ...]]


@dataclass(frozen=True)
class Piece:
    """Files whose rows one task writes again, in the order of their keys."""

    files: tuple[StoredFile, ...]
    reason: Literal["fold", "purge", "sort"]
    partition: str = ""

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def names(self) -> frozenset[str]:
        return frozenset(file.name for file in self.files)


@dataclass(frozen=True)
class Policy:
    """The thresholds at which work is due."""

    min_files_to_fold: int
    size_tiers: tuple[int, ...]
    min_rows_to_purge: int  # deleted rows of one file
    max_rows: int | None = 1_000_000  # A larger file is split, since a merge may have to read all its keys.


STEADY = Policy(8, _SIZE_TIERS, 1000)  # for a table that goes on changing
THOROUGH = Policy(2, (), 1)  # for the `maintain` command


def plan(partitions: Mapping[str, Sequence[StoredFile]], order: Sequence[str], policy: Policy) -> list[Piece]:
    """Return the pieces that are due, the most urgent first.

    No two pieces share a file. `order` has the sort columns.
    """
    pieces = [piece for name, files in partitions.items() for piece in _pieces(name, files, order, policy)]
    return sorted(pieces, key=lambda piece: ("fold", "sort", "purge").index(piece.reason))


def within(pieces: Iterable[Piece], max_bytes: int) -> list[Piece]:
    """Take the first pieces, up to and including the piece that reaches that size."""
    taken = []
    for piece in pieces:
        if max_bytes <= 0:
            break
        taken.append(piece)
        max_bytes -= piece.size
    return taken


def files_for(live_bytes: float, live_rows: int) -> int:
    """Return how many files of equal size these rows are written into."""
    return max(ceil(live_bytes / TARGET_BYTES), ceil(live_rows / TARGET_ROWS), 1)


def parts_of(files: Sequence[StoredFile]) -> int:
    """Return how many new files take the place of these files."""
    return files_for(sum(map(live_bytes, files)), sum(file.rows - file.deleted for file in files if file.rows))


def live_bytes(file: StoredFile) -> float:
    return max(file.size * (1 - _deleted_share(file)), 1)


def _pieces(partition: str, files: Sequence[StoredFile], order: Sequence[str], policy: Policy) -> Iterator[Piece]:
    ranges = {file.name: key_range for file in files if (key_range := _key_range(file, order))}
    files = sorted(files, key=lambda file: ranges.get(file.name, ()))
    taken: set[str] = set()

    def free(test: Callable[[StoredFile], bool]) -> list[StoredFile]:
        return [file for file in files if file.name not in taken and test(file)]

    def piece(group: Sequence[StoredFile], reason: Literal["fold", "purge", "sort"]) -> Piece:
        taken.update(file.name for file in group)
        return Piece(tuple(group), reason, partition)

    def is_worn(file: StoredFile) -> bool:
        return file.deleted >= policy.min_rows_to_purge and _deleted_share(file) >= DELETED_SHARE

    yield from [piece(group, "fold") for group in _folds(free(_is_small), policy)]
    spans = _spans([file for file in files if file.name in ranges and not _is_small(file)], ranges)
    purges = sorted(_purges(free(is_worn), spans), key=lambda group: -max(map(_deleted_share, group)))
    yield from [piece(group, "purge") for group in purges]
    if (max_rows := policy.max_rows) and order:
        yield from [piece([file], "sort") for file in free(lambda file: (file.rows or 0) > max_rows)]
    for group in _sorts(spans):
        if not any(file.name in taken for file in group):
            yield piece(group, "sort")


def _deleted_share(file: StoredFile) -> float:
    return min(file.deleted / file.rows, 1) if file.rows else 0


def _is_small(file: StoredFile) -> bool:
    return file.size < SMALL_BYTES and (file.rows or 0) < SMALL_ROWS


def _key_range(file: StoredFile, order: Sequence[str]) -> KeyRange | None:
    """Return the file's range of keys, or None if its bounds tell no order.

    A later column narrows the range only while each earlier column holds one value.
    """
    least, greatest = list[Any](), list[Any]()
    for name in order:
        if name not in file.bounds:
            return None
        low, high = file.bounds[name]
        if low != high:
            # Sorted files may share a value at their edge, so the marks leave both ends out of the range.
            return (*least, low, 1), (*greatest, high, -1)
        least += [low, 0]
        greatest += [high, 0]
    return None


def _folds(small: Sequence[StoredFile], policy: Policy) -> Iterator[list[StoredFile]]:
    tiers = defaultdict(list)
    for file in small:
        tiers[sum(file.size >= limit for limit in policy.size_tiers)].append(file)
    for files in tiers.values():
        yield from (group for group in _packed(files, _fits_a_piece) if len(group) >= policy.min_files_to_fold)


def _fits_a_piece(group: Sequence[StoredFile]) -> bool:
    return len(group) <= _PIECE_FILES and sum(file.size for file in group) <= _PIECE_BYTES


def _packed(files: Iterable[StoredFile], fits: Callable[[list[StoredFile]], bool]) -> list[list[StoredFile]]:
    groups: list[list[StoredFile]] = []
    for file in files:
        if groups and fits([*groups[-1], file]):
            groups[-1].append(file)
        else:
            groups.append([file])
    return groups


@dataclass(frozen=True)
class _Span:
    """A file's keys, measured in overlap sets: the greatest sets of files that have a key in common.

    Unlike a difference of keys, this measure suits any type of key, however its values are spread.
    """

    file: StoredFile
    start: int
    stop: int
    bytes: float

    @property
    def density(self) -> float:
        return self.bytes / (self.stop - self.start)


def _spans(files: Sequence[StoredFile], ranges: Mapping[str, KeyRange]) -> list[_Span]:
    ends = sorted(
        (end, is_last, index) for index, file in enumerate(files) for is_last, end in enumerate(ranges[file.name])
    )
    spans, starts, sets, is_growing = [], dict[int, int](), 0, False
    for _, is_last, index in ends:
        if is_last:
            sets += is_growing
            spans.append(_Span(files[index], starts[index], sets, live_bytes(files[index])))
        else:
            starts[index] = sets
        is_growing = not is_last
    return spans


def _purges(worn: Sequence[StoredFile], spans: Sequence[_Span]) -> list[list[StoredFile]]:
    """Group the files that are due for a purge. Files shrink with each purge, so neighbours are joined if they fit."""
    by_name = {span.file.name: span for span in spans}

    def fits(group: list[StoredFile]) -> bool:
        last, new = (by_name.get(file.name) for file in group[-2:])
        if not (last and new and new.start <= last.stop < new.stop and 0.25 < new.density / last.density < 4):
            return False
        return parts_of(group) == 1

    return _packed(worn, fits)


def _sorts(spans: Sequence[_Span]) -> list[list[StoredFile]]:
    """Return groups of files that overlap and are about equally dense, the best first. The groups may share files."""
    steps = [0.0] * (max((span.stop for span in spans), default=0) + 1)
    tiers = defaultdict(list)
    for span in spans:
        steps[span.start] += span.density
        steps[span.stop] -= span.density
        for tier in range(3):  # The tiers overlap, so that no edge parts two files that are alike.
            tiers[floor(log2(span.density)) - tier].append(span)
    bytes_before = [0.0, *accumulate(accumulate(steps))]
    gains: list[tuple[float, Sequence[_Span]]] = []
    for group in (group for tier in tiers.values() for group in _groups(tier)):
        start, stop = min(span.start for span in group), max(span.stop for span in group)
        size = sum(span.bytes for span in group)
        gain = exp(sum(span.bytes * log(size / (stop - start) / span.density) for span in group) / size)
        is_last = size >= _LAST_SHARE * (bytes_before[stop] - bytes_before[start])
        if gain >= (_LAST_GAIN if is_last else _GAIN):
            gains.append((gain, group))
    return [[span.file for span in group] for _, group in sorted(gains, key=lambda pair: -pair[0])]


def _groups(tier: Sequence[_Span]) -> Iterator[Sequence[_Span]]:
    """Yield each run of neighbouring files that fits in a piece, and in which each file overlaps an earlier file."""
    spans = sorted(tier, key=lambda span: span.start + span.stop)
    for first, span in enumerate(spans):
        size, stop = span.bytes, span.stop
        for last in range(first + 1, min(first + _PIECE_BYTES // SMALL_BYTES, len(spans))):
            size += spans[last].bytes
            if spans[last].start >= stop or (size > _PIECE_BYTES and last - first >= _MIN_FILES_TO_SORT):
                break
            stop = max(stop, spans[last].stop)
            yield spans[first : last + 1]
