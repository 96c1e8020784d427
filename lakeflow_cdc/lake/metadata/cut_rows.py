"""Turns cuts into the rows of `_cdc_commits`, so that the number of rows does not grow with the number of idle targets.

A full cut has a row for each target and source. A short cut leaves out the targets that have not changed since they
were last listed. Instead it has a row for each source with the target `*`, whose `version` is the number of the last
full cut. Such a target is in the short cut with its latest row since that full cut. A row with no version, numbered
just after the target's last cut, takes the target out of later cuts.
"""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from datetime import datetime

from lakeflow_cdc.lake.metadata.cut_lookup import UNLISTED_TARGETS
from lakeflow_cdc.lake.metadata.tables import CommitRow, Gone, Row

# A reader needs no row from before a full cut. One is due after this many rows for each row that it would repeat.
ROWS_PER_REPEAT = 10
CUT_SPACING = 2  # leaves a number between two cuts for `Gone` rows

Listed = dict[str, tuple[int, str]]  # the version and the content of one target, by source


@dataclass(frozen=True)
class CutListing:
    """What the rows written so far tell a reader. It decides which rows the next cut needs."""

    targets: dict[str, Listed] = field(default_factory=dict)  # the targets of the newest cut
    newest: int = 0
    last_full: int | None = None  # None if the next cut must be full
    last_short: int = 0
    rows_since_full: int = 0
    has_short_changes: bool = False  # whether a short cut has changed anything since the last full cut

    def lost(self) -> "CutListing":
        """Return a listing whose next cut is full, for when some of the newest rows will never be written."""
        return replace(self, last_full=None)

    def lacks(self, rows: Sequence[CommitRow]) -> bool:
        """Return whether a cut with these rows would add anything new."""
        return self.last_full is None or bool(self._changed(rows))

    def add(
        self,
        number: int,
        rows: Sequence[CommitRow],
        ends: Mapping[str, tuple[str, datetime]],
        in_full: bool = False,
        idle: Set[str] = frozenset(),
    ) -> tuple["CutListing", list[Row]]:
        """Add the next cut, and return the new listing and the rows to write.

        The cut holds the targets of `rows`, and the `idle` targets at their versions in the newest cut. `ends` has each
        source's position and time. `in_full` asks for a full cut, if anything has changed since the last one.
        """
        given, changed, targets = _by_target(rows), self._changed(rows), dict(self.targets)
        gone = []
        for target in sorted(set(targets) - idle):
            sources = targets.pop(target).keys() - given.get(target, {}).keys()
            gone += [Gone(self.newest + 1, target, source) for source in sorted(sources)]
        targets |= given
        has_changes = self.has_short_changes or bool(changed or gone)
        repeats = sum(map(len, targets.values())) - len(changed)
        is_due = repeats * ROWS_PER_REPEAT <= self.rows_since_full + len(changed)
        if self.last_full is None or (has_changes and (in_full or is_due)):
            repeated = [
                CommitRow(number, target, version, source, *ends[source], content)
                for target in sorted(targets.keys() - given.keys())
                for source, (version, content) in targets[target].items()
            ]
            return CutListing(targets, number, number, self.last_short), [*rows, *repeated]
        others = [CommitRow(number, UNLISTED_TARGETS, self.last_full, source, *end, "") for source, end in ends.items()]
        new: list[Row] = [*gone, *changed, *others]
        return CutListing(targets, number, self.last_full, number, self.rows_since_full + len(new), has_changes), new

    def add_late(self, number: int, rows: Sequence[CommitRow]) -> tuple["CutListing", list[Row]]:
        """Add the rows of targets that have reached the cut `number` late. Those targets are in no later cut."""
        if number == self.newest:
            return replace(self, targets={**self.targets, **_by_target(rows)}), list(rows)
        gone = [Gone(number + 1, row.target, row.source) for row in rows if self.last_short > number]
        return self, [*rows, *gone]

    def _changed(self, rows: Sequence[CommitRow]) -> list[CommitRow]:
        return [row for row in rows if self.targets.get(row.target, {}).get(row.source) != (row.version, row.content)]


def _by_target(rows: Sequence[CommitRow]) -> dict[str, Listed]:
    targets: dict[str, Listed] = {}
    for row in rows:
        targets.setdefault(row.target, {})[row.source] = row.version, row.content
    return targets
