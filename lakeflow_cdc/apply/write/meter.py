"""Counts each route's rows, merges, bytes and backlog for the metrics, from what a batch knows anyway."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from threading import Lock, Timer

from lakeflow_cdc.apply.read.header_index import Message
from lakeflow_cdc.apply.steps import Step
from lakeflow_cdc.control.route_counts import CountsFile
from lakeflow_cdc.lake.files.edits import Edit
from lakeflow_cdc.lake.protocol import LakeTable
from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.model.names import Route, SourceTable
from lakeflow_cdc.model.state.route_state import RouteStates
from lakeflow_cdc.telemetry.logs import log
from lakeflow_cdc.telemetry.meters import RouteCounts
from lakeflow_cdc.topic.messages import Heartbeat, RowsHeader

SAVE_SECONDS = 2.0  # A change is saved after this long, together with all that follow it meanwhile.
MAX_ENTRIES = 1000  # of one table's `Arrivals`


@dataclass
class Arrivals:
    """The row images of one source table that some route has yet to land, with the position of each message."""

    entries: list[tuple[Position, int]] = field(default_factory=list)

    def add(self, last: Position, rows: int) -> None:
        """Add a message. Once there are too many, as for a stopped table, each two become one at the later position."""
        if len(self.entries) >= MAX_ENTRIES:
            pairs = (self.entries[start : start + 2] for start in range(0, len(self.entries), 2))
            self.entries = [(pair[-1][0], sum(count for _, count in pair)) for pair in pairs]
        self.entries.append((last, rows))

    def rows_from(self, position: Position) -> int:
        return sum(rows for last, rows in self.entries if last >= position)

    def forget_before(self, position: Position) -> None:
        self.entries = [entry for entry in self.entries if entry[0] >= position]


class BatchMeter:
    """The counts of one streaming query. They are saved on a thread of their own, so no batch waits for that.

    Without a file, as when no metrics are served, nothing is counted.
    """

    def __init__(self, file: CountsFile | None = None) -> None:
        self._file = file
        self._counts: dict[Route, RouteCounts] = {}
        self._arrivals: dict[SourceTable, Arrivals] = {}
        self._seen_from: dict[str, Position] = {}  # by source: every change from here on has been among the headers
        self._lock, self._saving = Lock(), Lock()
        self._timer: Timer | None = None
        self._is_saved = False

    def arrived(self, source: str, messages: Iterable[Message]) -> None:
        """Note the headers that a batch has brought."""
        for header in (message.header for message in messages) if self._file else ():
            if not header.index:
                self._seen_from.setdefault(source, header.after)
            if isinstance(header, Heartbeat):
                self._seen_from.setdefault(source, header.position)
            elif isinstance(header, RowsHeader) and not header.piece:
                self._arrivals.setdefault(SourceTable(source, header.table), Arrivals()).add(header.last, header.rows)

    def measure(self, route_states: RouteStates) -> None:
        """Work out the backlogs of the routes that are awake, and forget the changes that all of them have passed."""
        if not self._file:
            return
        starts: dict[SourceTable, list[Position | None]] = {}
        for route, route_state in route_states.items():
            position = route_state.applied.position if route_state.applied else None
            starts.setdefault(route.table, []).append(position)
            self._count(route, RouteCounts(backlog=self._backlog(route, position)))
        for table, arrivals in list(self._arrivals.items()):
            if all(positions := starts.get(table, [])):  # A copy that is still being read may need any of them.
                if positions:
                    arrivals.forget_before(min(filter(None, positions)))
                if not (positions and arrivals.entries):
                    del self._arrivals[table]
        with self._lock:
            self._save_soon()

    def applied(self, steps: Sequence[Step]) -> None:
        """Count steps that have been recorded. A step that is repeated is recorded only once."""
        for step in steps if self._file else ():
            route, rows = step.copy.route, step.merge.rows.row_count if step.merge else 0
            self._count(route, RouteCounts(rows, backlog=self._backlog(route, step.after.position)))

    def merged_fast(self, steps: Sequence[Step], seconds: float, edit: Edit) -> None:
        """Count a merge of the fast path that has been committed."""
        self._merged(steps, seconds, sum(file.size for file in (*edit.added, *edit.delete_files.values())))

    @contextmanager
    def merging_by_spark(self, steps: Sequence[Step], table: LakeTable) -> Iterator[None]:
        """Count the block as a merge by Spark, unless it fails. Only the table's metadata has the bytes."""
        count_bytes, started = table.count_written_bytes() if self._file else None, time.monotonic()
        yield
        seconds, size = time.monotonic() - started, None
        try:
            size = count_bytes() if count_bytes else None
        except Exception as error:  # The merge has been committed, and must not fail for its metrics.
            log.debug("The bytes written to %s are not counted: %s", table.display_name, error)
        self._merged(steps, seconds, size)

    def save(self) -> None:
        """Save the counts now, if they have changed. The last batch calls this, since its process may then end."""
        with self._saving:
            with self._lock:
                if self._timer:
                    self._timer.cancel()
                counts, was_saved, self._is_saved, self._timer = dict(self._counts), self._is_saved, True, None
            try:
                if self._file and not was_saved:
                    self._file.write(counts)
            except Exception as error:  # The next batch tries again.
                self._is_saved = False
                log.debug("The tables' counts were not saved: %s", error)

    def _backlog(self, route: Route, position: Position | None) -> int | None:
        seen_from = self._seen_from.get(route.table.source)
        if not (position and seen_from and position >= seen_from):
            return None
        return arrivals.rows_from(position) if (arrivals := self._arrivals.get(route.table)) else 0

    def _merged(self, steps: Sequence[Step], seconds: float, size: int | None) -> None:
        if self._file:
            self._count(steps[0].copy.route, RouteCounts(0, 1, seconds, size), keeps_backlog=True)

    def _count(self, route: Route, more: RouteCounts, keeps_backlog: bool = False) -> None:
        with self._lock:
            before = self._counts.get(route, RouteCounts())
            after = before.plus(replace(more, backlog=before.backlog) if keeps_backlog else more)
            if after != before:
                self._counts[route], self._is_saved = after, False
                if after == RouteCounts():
                    del self._counts[route]
                self._save_soon()

    def _save_soon(self) -> None:
        if not (self._is_saved or self._timer):
            self._timer = Timer(SAVE_SECONDS, self.save)
            self._timer.daemon = True
            self._timer.start()
