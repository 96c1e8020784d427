"""Decides which snapshots of an Iceberg table expiry and thinning may remove."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from itertools import takewhile
from math import inf

from lakeflow_cdc.lake.protocol import TableStats

BEFORE_ANY_SNAPSHOT = -1  # the version of a table that has no snapshot
MAX_SNAPSHOTS = 1000  # A table with more is thinned, since every commit writes up to 1.6 kB for each snapshot.
NEWEST_KEPT = 500  # Thinning leaves this many of the newest, and about 300 older ones for the cuts of a week.
MAIN = "main"
# Before 1.10, expiry through Iceberg's Java API takes the snapshots before a gap for rolled back, and deletes the files
# that they added, though they are live. It does so only in a table with one ref, so a table with gaps has this tag too.
GAPS_TAG = "lakeflow_cdc_gaps"
GAPS_TAG_AGE = timedelta(days=36500)  # Otherwise the table's `max-ref-age-ms` would apply to the tag.
_MIN_KEPT = "history.expire.min-snapshots-to-keep"
_ROW_COUNTS = ("added-records", "deleted-records", "added-position-deletes", "added-equality-deletes")

SnapshotGraph = Mapping[int, tuple[int | None, bool]]  # by id, each snapshot's parent and whether it changed rows


@dataclass(frozen=True, slots=True)
class IcebergSnapshot:
    """An Iceberg snapshot: one version of a table."""

    id: int
    parent: int | None
    millis: int  # since 1970
    summary: Mapping[str, str]  # with the operation

    @property
    def stats(self) -> TableStats:
        data, deletes, size = (
            int(self.summary.get(f"total-{name}", 0)) for name in ("data-files", "delete-files", "files-size")
        )
        return TableStats(self.id, data + deletes, size)

    @property
    def changes_rows(self) -> bool:
        counts = (int(self.summary.get(name, 0)) for name in _ROW_COUNTS)
        return self.summary.get("operation") != "replace" and any(counts)


@dataclass(frozen=True)
class BranchRetention:
    """How much of its history a branch keeps, as set by `WITH SNAPSHOT RETENTION`."""

    count: int
    since_millis: float

    @classmethod
    def of(cls, count: int | None, max_age_millis: int | None, now: datetime) -> "BranchRetention":
        return cls(count or 1, inf if max_age_millis is None else now.timestamp() * 1000 - max_age_millis)


@dataclass(frozen=True)
class SnapshotHistory:
    """A table's snapshots, and the refs and settings that protect some of them from removal."""

    snapshots: Sequence[IcebergSnapshot]  # from the oldest on
    refs: Mapping[str, int]  # the snapshot of each branch and tag
    properties: Mapping[str, str]
    retentions: Mapping[str, BranchRetention] = field(default_factory=dict)  # by the name of the ref

    @property
    def named(self) -> set[int]:
        """The snapshots that branches and tags keep."""
        return named_by(self.refs)

    def gaps_tag_without(self, removed: Collection[int]) -> int | None:
        """Return the snapshot that the gaps tag must be on once those are removed, or None if no gap is left."""
        kept = {snapshot.id: snapshot.parent for snapshot in self.snapshots if snapshot.id not in removed}
        has_gaps = sum(parent not in kept for parent in kept.values()) > 1
        return self.refs.get(MAIN) if has_gaps else None

    def oldest_among(self, ids: Collection[int]) -> set[int]:
        """Return those of the snapshots that Iceberg's own expiry could remove, which leaves a gap only after a ref."""
        named = set(self.refs.values())
        unnamed = (snapshot.id for snapshot in self.snapshots if snapshot.id not in named)
        return set(takewhile(ids.__contains__, unnamed))

    def expired(self, oldest: datetime) -> set[int]:
        """Return the snapshots that had been replaced by that time. The one that was current then stays."""
        millis = oldest.timestamp() * 1000
        return self._removable([snapshot for snapshot in self.snapshots if snapshot.millis <= millis][:-1])

    def surplus(self, pinned: Collection[int], read_at: datetime) -> set[int]:
        """Return the snapshots to thin out. The newest are counted back from `read_at`, when `pinned` was read."""
        older = [snapshot for snapshot in self.snapshots if snapshot.millis <= read_at.timestamp() * 1000]
        return self._removable(snapshot for snapshot in older[:-NEWEST_KEPT] if snapshot.id not in pinned)

    def _removable(self, snapshots: Iterable[IcebergSnapshot]) -> set[int]:
        newest = self.snapshots[-max(int(self.properties.get(_MIN_KEPT, 1)), 1) :]
        kept = {*self.named, *(snapshot.id for snapshot in newest), *self._retained_by_branches()}
        return {snapshot.id for snapshot in snapshots} - kept

    def _retained_by_branches(self) -> Iterator[int]:
        by_id: dict[int | None, IcebergSnapshot] = {snapshot.id: snapshot for snapshot in self.snapshots}
        for name in self.retentions.keys() - {GAPS_TAG}:
            retention, snapshot, count = self.retentions[name], by_id.get(self.refs.get(name)), 0
            while snapshot and (count < retention.count or snapshot.millis >= retention.since_millis):
                yield snapshot.id
                snapshot, count = by_id.get(snapshot.parent), count + 1


def named_by(refs: Mapping[str, int]) -> set[int]:
    """Return the snapshots that branches and tags keep. The gaps tag keeps none, since it moves."""
    return {snapshot for name, snapshot in refs.items() if name != GAPS_TAG}


def is_due_for_thinning(snapshot_count: int) -> bool:
    return snapshot_count > MAX_SNAPSHOTS


def count_row_commits(snapshots: SnapshotGraph, after: int, through: int) -> int:
    """Count the commits that changed rows between two snapshots, or return 0 if they have no common ancestor.

    A rollback adds no snapshot, so the commits that it undid are counted.
    """
    earlier, later = (ancestry(snapshots, version) for version in (after, through))
    if not earlier & later and after != BEFORE_ANY_SNAPSHOT:
        return 0
    return sum(snapshots[version][1] for version in earlier ^ later)


def ancestry(snapshots: SnapshotGraph, version: int | None) -> set[int]:
    """Return the snapshot and its ancestors, as far as the table still has them."""
    ancestors = set()
    while version is not None and version in snapshots:
        ancestors.add(version)
        version = snapshots[version][0]
    return ancestors
