"""Decides how much of a table to rewrite. A MERGE can skip a file only if the file's keys lie close together."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

# Small, because a MERGE opens every file that may hold one of its keys, and Delta rewrites those that do.
TARGET_BYTES = 32 << 20
SMALL_BYTES = 4 << 20
# So the cost of sorting stays in proportion to what has changed since the last time.
_SHARE_OUT_OF_ORDER = 0.1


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
    total = sum(file.bytes for own in partitions.values() for file in own)
    out_of_order = sum(_bytes_out_of_order(_packed(own)) for own in partitions.values())
    return out_of_order > max(TARGET_BYTES, _SHARE_OUT_OF_ORDER * total)


def _packed(files: Sequence[FileSpan]) -> list[FileSpan]:
    """Small files are joined by size, not by key, so each result may span them all."""
    small = [file for file in files if file.bytes < SMALL_BYTES]
    large = [file for file in files if file.bytes >= SMALL_BYTES]
    if not small:
        return large
    least, greatest = min(file.least for file in small), max(file.greatest for file in small)
    full, rest = divmod(sum(file.bytes for file in small), TARGET_BYTES)
    return large + [FileSpan("", size, least, greatest) for size in [*[TARGET_BYTES] * full, rest]]


def _bytes_out_of_order(files: Sequence[FileSpan]) -> int:
    """Of the files that are left over from a longest run in which neighbours share at most an end."""
    reached, left_over = None, 0
    for file in sorted(files, key=lambda file: (file.greatest, file.least, -file.bytes)):
        if reached is None or file.least >= reached:
            reached = file.greatest
        else:
            left_over += file.bytes
    return left_over
