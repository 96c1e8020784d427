"""Turns cuts into the rows of `_cdc_commits`, whose number must not follow that of the idle targets.

A full cut has a row for each target and source. A short cut leaves out those that are as they were last listed, and
has a row for each source with the target `*`, whose `version` is the number of the last full cut. It holds each target
as its latest row since that full cut has it. A row with no version, just after a target's last cut, ends that.
"""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from datetime import datetime

from lakeflow_cdc.lake.metadata.cut_lookup import THE_OTHERS
from lakeflow_cdc.lake.metadata.tables import CommitRow, Gone, Row

# A full cut spares a reader the rows before it. It is due after so many rows for each that it repeats.
ROWS_PER_REPEAT = 10
CUT_SPACING = 2  # which leaves a number between two cuts for the rows that end a target

Listed = dict[str, tuple[int, str]]  # the version and the content of one target, by source


@dataclass(frozen=True)
class Listing:
    """What a reader can tell from the rows so far."""

    held: dict[str, Listed] = field(default_factory=dict)  # the targets of the newest cut
    newest: int = 0
    last_full: int | None = None  # None if the next cut must be full
    last_short: int = 0
    rows_since_full: int = 0
    has_short_changes: bool = False  # since the last full cut, so that a reader of full cuts alone is behind

    def lost(self) -> "Listing":
        """Makes the next cut full, since some of the newest rows will never be written."""
        return replace(self, last_full=None)

    def lacks(self, rows: Sequence[CommitRow]) -> bool:
        """Whether a cut with these rows would tell anything new."""
        return self.last_full is None or bool(self._changed(rows))

    def add(
        self,
        number: int,
        rows: Sequence[CommitRow],
        ends: Mapping[str, tuple[str, datetime]],
        in_full: bool = False,
        idle: Set[str] = frozenset(),
    ) -> tuple["Listing", list[Row]]:
        """Adds the next cut, and returns the rows to write. `ends` has each source's position and time.

        The cut holds the targets of `rows`, and those in `idle` as the newest cut has them.
        """
        given, changed, held = _held(rows), self._changed(rows), dict(self.held)
        gone = []
        for target in sorted(set(held) - idle):
            sources = held.pop(target).keys() - given.get(target, {}).keys()
            gone += [Gone(self.newest + 1, target, source) for source in sorted(sources)]
        held |= given
        has_changes = self.has_short_changes or bool(changed or gone)
        repeats = sum(map(len, held.values())) - len(changed)
        is_due = repeats * ROWS_PER_REPEAT <= self.rows_since_full + len(changed)
        if self.last_full is None or (has_changes and (in_full or is_due)):
            repeated = [
                CommitRow(number, target, version, source, *ends[source], content)
                for target in sorted(held.keys() - given.keys())
                for source, (version, content) in held[target].items()
            ]
            return Listing(held, number, number, self.last_short), [*rows, *repeated]
        others = [CommitRow(number, THE_OTHERS, self.last_full, source, *end, "") for source, end in ends.items()]
        new: list[Row] = [*gone, *changed, *others]
        return Listing(held, number, self.last_full, number, self.rows_since_full + len(new), has_changes), new

    def add_late(self, number: int, rows: Sequence[CommitRow]) -> tuple["Listing", list[Row]]:
        """Adds the targets that have now reached a cut which they had missed. They are in no cut made since."""
        if number == self.newest:
            return replace(self, held={**self.held, **_held(rows)}), list(rows)
        gone = [Gone(number + 1, row.target, row.source) for row in rows if self.last_short > number]
        return self, [*rows, *gone]

    def _changed(self, rows: Sequence[CommitRow]) -> list[CommitRow]:
        return [row for row in rows if self.held.get(row.target, {}).get(row.source) != (row.version, row.content)]


def _held(rows: Sequence[CommitRow]) -> dict[str, Listed]:
    held: dict[str, Listed] = {}
    for row in rows:
        held.setdefault(row.target, {})[row.source] = row.version, row.content
    return held
