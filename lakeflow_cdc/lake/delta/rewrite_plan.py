"""Chooses the statements by which Spark comes nearest to a compaction's pieces, at a cost in proportion to them.

Delta's SQL cannot name files. OPTIMIZE joins them by size, ZORDER takes all of a partition, and REORG takes every file
with a deleted row. Only a write with `replaceWhere` takes a range of keys, and that commit counts as a change of data.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from lakeflow_cdc.lake.compaction.plan import DELETED_SHARE, Piece, files_for, live_bytes
from lakeflow_cdc.lake.files.table import StoredFile

# How many times the bytes of its pieces a statement may rewrite.
MAX_OVERHEAD = 4
# A file that spans too many keys to be replaced by range is left until it has lost this share of its rows.
SPENT_SHARE = 0.5

Box = dict[str, tuple[Any, Any]]  # a range for each of some columns


@dataclass(frozen=True)
class Replace:
    """A `replaceWhere` write, which writes all rows within the box again, in order."""

    box: Box
    files: int


@dataclass(frozen=True)
class Pack:
    """OPTIMIZE, which leaves a lone file as it is."""

    smaller_than: int
    deleted_share: float


@dataclass(frozen=True)
class Purge:
    """REORG, with each file on its own, so that it keeps its range of keys."""


@dataclass(frozen=True)
class Sort:
    """ZORDER, which rewrites all of the partition."""

    files: int


Statement = Replace | Pack | Purge | Sort


def statements(pieces: Sequence[Piece], files: Sequence[StoredFile], may_replace: bool) -> list[Statement]:
    """Choose the statements for the pieces of one partition, which has `files`."""
    folds, purges, sorts = ([piece for piece in pieces if piece.reason == why] for why in ("fold", "purge", "sort"))
    estimates = _Estimates(files)
    chosen: list[Statement] = []
    if sorts and may_replace:
        chosen += filter(None, map(estimates.replacement, _overlapping(sorts)))
    elif sorts and _size(files) <= MAX_OVERHEAD * sum(piece.size for piece in sorts):
        return [Sort(files_for(sum(map(live_bytes, files)), sum(map(_live_rows, files))))]
    share = SPENT_SHARE
    if may_replace:
        for piece in purges:
            if not any(_is_inside(piece, earlier) for earlier in chosen):
                chosen += filter(None, [estimates.replacement(piece.files)])
    elif purges:
        with_vectors = [file for file in files if file.deleted]
        if _size(with_vectors) <= MAX_OVERHEAD * _size(_having_lost(DELETED_SHARE, with_vectors)):
            chosen.append(Purge())
        else:
            share = DELETED_SHARE
    if folds or (purges and not chosen and len(_having_lost(share, files)) > 1):
        chosen.append(Pack(1 + max((file.size for piece in folds for file in piece.files), default=0), share))
    return chosen


class _Estimates:
    """Estimates how much of a partition lies within a box.

    A range of keys is measured by how many files' ends lie within it, which suits a key of any type.
    """

    def __init__(self, files: Sequence[StoredFile]) -> None:
        self._files = files
        names = {name for file in files for name in file.bounds}
        self._ends = {name: sorted({end for file in files for end in file.bounds.get(name, ())}) for name in names}

    def replacement(self, wanted: Sequence[StoredFile]) -> Replace | None:
        """Return the statement that replaces the files' range, or None if that range holds too much else."""
        if not (box := _box(wanted)):
            return None
        shares = [(file, self._share(file, box)) for file in self._files]
        size = sum(live_bytes(file) * share for file, share in shares)
        rows = int(sum(_live_rows(file) * share for file, share in shares))
        return Replace(box, files_for(size, rows)) if size <= MAX_OVERHEAD * _size(wanted) else None

    def _share(self, file: StoredFile, box: Box) -> float:
        shares = [1.0]
        for name in box.keys() & file.bounds.keys():
            ends: tuple[Any, Any] = file.bounds[name]
            common = max(ends[0], box[name][0]), min(ends[1], box[name][1])
            shares.append(self._ends_within(name, *common) / self._ends_within(name, *ends))
        return min(shares)

    def _ends_within(self, name: str, least: Any, greatest: Any) -> int:
        return max(bisect_right(self._ends[name], greatest) - bisect_left(self._ends[name], least), 0)


def _box(files: Sequence[StoredFile]) -> Box:
    """Return the smallest box that holds the files, in the columns for which they all have bounds."""
    names = [name for name in files[0].bounds if all(name in file.bounds for file in files)]
    ends: dict[str, list[Any]] = {name: [end for file in files for end in file.bounds[name]] for name in names}
    return {name: (min(values), max(values)) for name, values in ends.items()}


def _overlapping(pieces: Sequence[Piece]) -> list[list[StoredFile]]:
    """Group the files of pieces whose ranges meet, since one statement takes them all."""
    groups: list[list[StoredFile]] = []
    for piece in pieces:
        joined = list(piece.files)
        while met := [group for group in groups if _meet(_box(group), _box(joined))]:
            groups = [group for group in groups if group not in met]
            joined += [file for group in met for file in group]
        groups.append(joined)
    return groups


def _meet(first: Box, second: Box) -> bool:
    return all(
        first[name][0] <= second[name][1] and second[name][0] <= first[name][1] for name in first.keys() & second
    )


def _is_inside(piece: Piece, statement: Statement) -> bool:
    box = _box(piece.files)
    return isinstance(statement, Replace) and all(
        name in box and least <= box[name][0] and box[name][1] <= greatest
        for name, (least, greatest) in statement.box.items()
    )


def _having_lost(share: float, files: Iterable[StoredFile]) -> list[StoredFile]:
    return [file for file in files if file.rows and file.deleted >= share * file.rows]


def _live_rows(file: StoredFile) -> int:
    return max((file.rows or 0) - file.deleted, 0)


def _size(files: Iterable[StoredFile]) -> int:
    return sum(file.size for file in files)
