"""Decides how much of a table to rewrite. A MERGE can skip a file only if the file's keys lie close together."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

# Small, because a MERGE opens every file that may hold one of its keys, and Delta rewrites those that do.
TARGET_BYTES = 32 << 20
SMALL_BYTES = 4 << 20
_MOST_OVERLAP = 2


@dataclass(frozen=True)
class FileSpan:
    partition: str
    bytes: int
    least: Any  # of the column that the table is ordered by
    greatest: Any


def needs_sorting(files: Iterable[FileSpan]) -> bool:
    """Whether joining the small files would leave the table too far out of order, so that all must be rewritten."""
    partitions: defaultdict[str, list[FileSpan]] = defaultdict(list)
    for file in files:
        if file.least is not None and file.greatest is not None:
            partitions[file.partition].append(file)
    packed = [_packed(own) for own in partitions.values()]
    return sum(map(_overlaps, packed)) > _MOST_OVERLAP * sum(map(len, packed))


def _packed(files: Sequence[FileSpan]) -> list[FileSpan]:
    """Small files are joined by size, not by key, so each result may span them all."""
    small = [file for file in files if file.bytes < SMALL_BYTES]
    large = [file for file in files if file.bytes >= SMALL_BYTES]
    if not small:
        return large
    span = FileSpan("", TARGET_BYTES, min(file.least for file in small), max(file.greatest for file in small))
    return large + [span] * (sum(file.bytes for file in small) // TARGET_BYTES + 1)


def _overlaps(files: Sequence[FileSpan]) -> int:
    """For each file, how many others share more than an end with it, added up."""
    spans = [(file.least, file.greatest) for file in files if file.least < file.greatest]
    starts, ends = sorted(start for start, _ in spans), sorted(end for _, end in spans)
    return sum(bisect_left(starts, end) - bisect_right(ends, start) - 1 for start, end in spans)
