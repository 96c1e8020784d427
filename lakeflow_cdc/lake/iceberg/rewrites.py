"""Turns pieces of compaction into calls of Iceberg's `rewrite_data_files`, which takes no list of files.

That procedure takes the files that may hold a row of its condition, and of those the ones that are small or have many
deleted rows. So the condition names the pieces' keys and how recent their rows are. A call that would still rewrite
far more than the pieces is not made.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lakeflow_cdc.lake.compaction.plan import DELETED_SHARE, Piece
from lakeflow_cdc.lake.files.table import StoredFile

_MAX_OVERHEAD, _FREE_BYTES = 10, 4 << 20
_MAX_RANGES = 32


@dataclass(frozen=True)
class RewriteCall:
    """The arguments of one call."""

    ranges: Sequence[tuple[Any, Any]]  # of the column that orders the table. Empty means all keys.
    changed_since: int | None  # microseconds since 1970
    below_bytes: int
    deleted_share: float

    def takes(self, file: StoredFile, column: str, latest: int | None) -> bool:
        """Return whether the call would rewrite the file, whose last change is from the time `latest`."""
        least, greatest = file.bounds.get(column, (None, None))
        return (
            (least is None or not self.ranges or any(low <= greatest and least <= high for low, high in self.ranges))
            and (self.changed_since is None or (latest is not None and latest >= self.changed_since))
            and (file.size < self.below_bytes or file.deleted >= self.deleted_share * (file.rows or 1))
        )


def rewrites_for(
    pieces: Sequence[Piece], stored: Sequence[StoredFile], column: str, latest: Mapping[str, int]
) -> Iterator[RewriteCall]:
    """Yield at most one call for each reason to compact. `latest` has the time of the last change in each file."""
    for reason in ("fold", "sort", "purge"):
        if not (files := [file for piece in pieces if piece.reason == reason for file in piece.files]):
            continue
        since = min(latest[file.name] for file in files) if all(file.name in latest for file in files) else None
        limits = (0, DELETED_SHARE) if reason == "purge" else (max(file.size for file in files) + 1, 1.0)
        rewrite = RewriteCall(_ranges(files, column), since, *limits)
        taken = sum(file.size for file in stored if rewrite.takes(file, column, latest.get(file.name)))
        if taken <= _MAX_OVERHEAD * sum(file.size for file in files) + _FREE_BYTES:
            yield rewrite


def _ranges(files: Sequence[StoredFile], column: str) -> list[tuple[Any, Any]]:
    if not all(column in file.bounds for file in files):
        return []
    ends: list[tuple[Any, Any]] = [file.bounds[column] for file in files]
    ranges: list[tuple[Any, Any]] = []
    for least, greatest in sorted(ends):
        if ranges and least <= ranges[-1][1]:
            ranges[-1] = ranges[-1][0], max(ranges[-1][1], greatest)
        else:
            ranges.append((least, greatest))
    return ranges if len(ranges) <= _MAX_RANGES else [(ranges[0][0], ranges[-1][1])]
