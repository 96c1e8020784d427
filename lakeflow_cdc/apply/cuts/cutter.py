"""Finds the version of each target at one position of each source, and adds those versions to `_cdc_commits`.

Each batch ends in such a cut. Slow tables that a batch leaves behind might never meet at a cut. So a cut that some
tables have missed stays open, and each of them stops there on its way. A cut waits for no table that `pacing` delays.
"""

from collections.abc import Collection, Mapping, Set
from dataclasses import dataclass, field
from datetime import UTC, datetime

from lakeflow_cdc.apply.cuts.target_versions import TargetVersions
from lakeflow_cdc.apply.cuts.writer import CutWriter
from lakeflow_cdc.apply.read.header_index import Ends
from lakeflow_cdc.context import Context
from lakeflow_cdc.lake.metadata.cut_rows import CUT_SPACING, CutListing
from lakeflow_cdc.lake.metadata.tables import CommitRow, MetadataTables, Row, epoch_micros
from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.model.names import Route, TableName
from lakeflow_cdc.model.state.progress import Applied
from lakeflow_cdc.model.state.route_queries import contents, live_targets
from lakeflow_cdc.model.state.route_state import RouteStates
from lakeflow_cdc.telemetry.logs import log

MAX_ROWS_WAITING = 50_000  # for the writer, beside the rows of the last few cuts
_QUIET_MICROS = 600_000_000  # After this long, a cut is written even if only its position and time are new.


@dataclass
class _Cut:
    """An open cut, with the rows of the targets that have reached it."""

    number: int
    ends: Ends
    paced: Collection[TableName]  # the targets that wait for their `freshness`, and so are not awaited
    rows: dict[TableName, list[CommitRow]] = field(default_factory=dict)
    taken: set[TableName] = field(default_factory=set)  # the targets whose rows have been taken
    awaited: dict[Route, Position] = field(default_factory=dict)
    idle: Set[str] = frozenset()  # the names of the targets that are unchanged from the cut before

    @property
    def sortable_ends(self) -> dict[str, tuple[str, datetime]]:
        return {source: (position.sortable, through) for source, (position, through) in self.ends.items()}

    def take_rows(self) -> list[CommitRow]:
        """Return the rows that have not been handed to the writer yet."""
        rows = [row for target, target_rows in self.rows.items() if target not in self.taken for row in target_rows]
        self.taken |= self.rows.keys()
        return rows

    def lies_ahead_of(self, routes: Mapping[Route, Applied]) -> bool:
        return all(
            (end := self.ends.get(route.table.source)) and applied.position <= end[0]
            for route, applied in routes.items()
        )


def record_cut(context: Context) -> None:
    """Record a cut of the live targets where they are. A command calls this after a write, under the batch lock."""
    cutter, route_states = Cutter(context), context.control.route_states()
    cutter.open(route_states, {})
    cutter.close(route_states, at_once=True)


class Cutter:
    """Opens a cut at the start of each batch, and closes it at the end."""

    def __init__(self, context: Context) -> None:
        self._writer = CutWriter(MetadataTables(context.config, context.lake), context.control.locks)
        self._listing = CutListing()
        self._versions = TargetVersions(context.lake, context.config.maintain.retain)
        self._open: list[_Cut] = []  # a cut that was missed, if there is one, and the batch's cut
        self._listed_targets: set[str] = set()
        self._number = self._writer.last_number()

    def open(self, route_states: RouteStates, batch_ends: Ends, paced: Collection[Route] = ()) -> Ends:
        """Begin a batch's cut, and return where it lies."""
        ends = dict(batch_ends)
        for routes in live_targets(route_states).values():
            for route, applied in routes.items():
                assert applied.complete_through
                position, through = ends.get(route.table.source, (applied.position, applied.complete_through))
                ends[route.table.source] = max(position, applied.position), max(through, applied.complete_through)
        self._number = max(self._number + CUT_SPACING, epoch_micros(datetime.now(UTC)))
        self._open.append(_Cut(self._number, ends, {route.target for route in paced}))
        return ends

    def expire_versions(self) -> list[TableName]:
        """Return a few targets whose versions are to be read again, by the next cut that gets their route states."""
        return self._versions.expire()

    def limits(self, route_states: RouteStates) -> dict[Route, Position]:
        """Return where each route must stop that has yet to reach a cut which it missed."""
        if len(self._open) < 2:
            return {}
        self._update(self._open[0], route_states)
        return self._open[0].awaited

    def close(self, route_states: RouteStates, at_once: bool, idle: Set[str] = frozenset()) -> set[TableName]:
        """End the batch's cut, and return the targets of `route_states` that are in the cut.

        `idle` names the targets that are at this cut, and have not changed since an earlier call returned them. With
        `at_once`, the rows are written before this returns.
        """
        for cut in self._open:
            self._update(cut, route_states)
        *missed, newest = self._open
        if newest.awaited:
            newest.idle = frozenset(idle)
        self._open = [cut for cut in self._open if cut.awaited][:1]
        if self._writer.waiting > MAX_ROWS_WAITING + 4 * sum(map(len, self._listing.targets.values())):
            log.warning("_cdc_commits is not being written, so the cuts that waited for it are left out")
            self._writer.discard()
            self._listing = self._listing.lost()
        rows: list[Row] = []
        for cut in missed:
            self._listing, late = self._listing.add_late(cut.number, cut.take_rows())
            rows += late
        shown = newest.take_rows()
        rows += self._list(newest, shown, at_once, idle)
        targets = {row.target for row in shown}
        self._writer.add(
            rows, soon=not targets <= self._listed_targets
        )  # a table that has just gone live has no cut yet
        self._listed_targets |= targets
        if at_once:
            self._writer.write()
        return set(newest.rows)

    def _list(self, cut: _Cut, rows: list[CommitRow], in_full: bool, idle: Set[str]) -> list[Row]:
        """Return the rows to write for the batch's cut. There are none if the cut says nothing new."""
        is_owed = cut.number > self._listing.newest + _QUIET_MICROS or (in_full and self._listing.has_short_changes)
        if not (self._listing.lacks(rows) or is_owed or any(open_cut is cut for open_cut in self._open)):
            return []
        if self._writer.last_number() > self._listing.newest:  # A short cut would continue from a command's cut.
            self._listing = self._listing.lost()
        self._listing, new = self._listing.add(cut.number, rows, cut.sortable_ends, in_full, idle)
        return new

    def _update(self, cut: _Cut, route_states: RouteStates) -> None:
        """Add the rows of the targets that have reached the cut, and work out which routes the cut still awaits."""
        arrived, cut.awaited = dict[TableName, set[str]](), {}
        for target, routes in live_targets(route_states).items():
            if target in cut.rows or target in cut.paced or str(target) in cut.idle or not cut.lies_ahead_of(routes):
                continue
            ends = {route: cut.ends[route.table.source][0] for route in routes}
            if any(applied.position < ends[route] or applied.merging_to for route, applied in routes.items()):
                cut.awaited |= ends
            else:
                arrived[target] = {route.table.source for route in routes}
        digests = contents(
            {route: route_state for route, route_state in route_states.items() if route.target in arrived}
        )
        ends_in_rows = cut.sortable_ends
        for target, version in self._versions.of(digests).items():
            cut.rows[target] = [
                CommitRow(cut.number, str(target), version, source, *ends_in_rows[source], digests[target])
                for source in sorted(arrived[target])
            ]
