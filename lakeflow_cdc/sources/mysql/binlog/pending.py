"""Buffers the row events and gaps of the next segment, and decodes them when the segment is due."""

from collections import defaultdict
from collections.abc import Sequence

from lakeflow_cdc.model.log.position import MAJORS_PER_EPOCH, Position
from lakeflow_cdc.model.log.segment import Changes, Gap, ParentChanges
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.sources.group_limits import is_full
from lakeflow_cdc.sources.mysql.binlog.events import UNREADABLE
from lakeflow_cdc.sources.mysql.binlog.reserved_names import parent_changes_alone
from lakeflow_cdc.sources.mysql.binlog.rows import RowEvent, decode_events, expansion
from lakeflow_cdc.sources.mysql.binlog.shadow_rows import ShadowGrowth, growth
from lakeflow_cdc.sources.mysql.binlog.table_errors import cause_for_table
from lakeflow_cdc.sources.mysql.binlog.table_map import RowLayout
from lakeflow_cdc.telemetry.at_work import at_work_on
from lakeflow_cdc.telemetry.failpoints import failpoint

Decoded = tuple[tuple[Changes, ...], tuple[Gap, ...], tuple[ParentChanges, ...], dict[TableName, ShadowGrowth]]

_EVENT_BYTES = 250  # the memory that Python needs for an event, apart from its images
_USUAL_EXPANSION = 4  # images that grow more than this when they are decoded count for more than their bytes
_BYTES_PER_SAMPLE = 64 << 10  # one event is measured for each so many bytes of a table's images


class _Sizes:
    """Estimates the memory that the buffered events will take once they are decoded."""

    def __init__(self) -> None:
        self.counted = 0  # the number of events that the sizes include
        self.total = self.open = 0.0  # the bytes of all counted events, and of the open transaction's events
        self.by_layout: defaultdict[RowLayout, float] = defaultdict(float)
        # What a byte of a table's images counts for, and the table's size at which to sample that again.
        self._weights: dict[RowLayout, tuple[float, float]] = {}

    def update(self, events: list[RowEvent], whole: int) -> None:
        if whole >= self.counted:
            self._add(events[self.counted : whole])
            self.open = 0
        self.open += self._add(events[self.counted :])

    def _add(self, events: list[RowEvent]) -> float:
        sizes, weights, added = self.by_layout, self._weights, float(_EVENT_BYTES * len(events))
        for event in events:
            layout, images = event[0], event[1]
            weight, sample_at = weights.get(layout, (1, 0))
            if (size := sizes[layout]) >= sample_at:
                weight = max(expansion(layout, images) / _USUAL_EXPANSION, 1)
                weights[layout] = weight, size + weight * _BYTES_PER_SAMPLE
            sizes[layout] = size + len(images) * weight
            added += len(images) * weight
        self.counted += len(events)
        self.total += added
        return added


class Pending:
    """The undecoded row events and the gaps that have been read since the last segment."""

    def __init__(self) -> None:
        self.events: list[RowEvent] = []  # tuples, whose fields are listed at `rows.RowEvent`
        self.whole = 0  # the number of events whose transactions have ended
        self._gaps: list[Gap] = []
        self._sizes = _Sizes()

    def is_full(self, limit: int) -> bool:
        """Return whether the buffer is large enough for a segment, or the open transaction for a part."""
        return self.has_large_transaction(limit) or is_full(self._sizes.total, self._sizes.by_layout.values(), limit)

    def has_large_transaction(self, limit: int) -> bool:
        """Return whether the open transaction has reached the limit by itself, and so must be sent in parts."""
        self._sizes.update(self.events, self.whole)
        return self._sizes.open >= limit

    def add_gap(self, gap: Gap) -> None:
        if self._gaps[-1:] != [gap]:
            self._gaps.append(gap)

    def undo(self, sequence: int) -> None:
        """Drop the open transaction's rows from that sequence number on."""
        while len(self.events) > self.whole and self.events[-1][5] >= sequence:
            self.events.pop()
        if len(self.events) < self._sizes.counted:
            self._sizes = _Sizes()

    def take_whole(self, end: Position) -> Decoded:
        """Remove and decode the transactions that have ended, and the gaps before `end`."""
        events, self.events, self.whole = self.events[: self.whole], self.events[self.whole :], 0
        gaps = [gap for gap in self._gaps if gap.position < end]
        self._gaps, self._sizes = self._gaps[len(gaps) :], _Sizes()
        return _decode(events, gaps)

    def take_all(self) -> Decoded:
        """Remove and decode everything, including the open transaction's rows so far."""
        events, gaps = self.events, self._gaps
        self.events, self._gaps, self.whole, self._sizes = [], [], 0, _Sizes()
        return _decode(events, gaps)


def _decode(events: list[RowEvent], gaps: list[Gap]) -> Decoded:
    """Decode the events table by table. Rows that cannot be decoded become a gap in their table alone."""
    by_layout: defaultdict[RowLayout, list[RowEvent]] = defaultdict(list)
    for event in events:
        by_layout[event[0]].append(event)
    events.clear()  # so that each table's images are freed once it is decoded
    changes: list[Changes] = []
    parent_changes: list[ParentChanges] = []
    failures = []
    growths: defaultdict[TableName, ShadowGrowth] = defaultdict(ShadowGrowth)
    for layout in list(by_layout):
        table_events = by_layout.pop(layout)
        try:
            if layout.counted:
                growths[layout.table] += growth(layout, table_events)
                continue
            table_changes, table_parent_changes = _decode_table(layout, table_events)
        except Exception as error:
            last = Position(table_events[-1][3], table_events[-1][4])
            reason = _first_fault(layout, table_events, row_fault(error))
            failures.append(Gap(last, reason, layout.table.database, layout.table.table))
        else:
            changes += table_changes
            parent_changes += table_parent_changes
    # A table halts at any gap after its position, so only the latest gap for each set of tables is needed.
    in_order = sorted(gaps + failures, key=lambda gap: gap.position)
    latest = {(gap.database, gap.table, gap.cascades): gap for gap in in_order}
    return tuple(changes), tuple(latest.values()), tuple(parent_changes), growths


def _decode_table(layout: RowLayout, events: Sequence[RowEvent]) -> tuple[list[Changes], list[ParentChanges]]:
    with at_work_on(layout.table):
        failpoint("capture.rows", table=layout.table)
        if not layout.included:
            return [], parent_changes_alone(layout, events)
        changes, parent_changes = decode_events(layout, events)
        return [changes], parent_changes


def _first_fault(layout: RowLayout, events: Sequence[RowEvent], cause: str) -> str:
    """Return the reason for a gap, which names the first transaction that fails to decode.

    The events are bisected for as long as one half fails by itself.
    """
    while len(events) > 1:
        halves = events[: len(events) // 2], events[len(events) // 2 :]
        if not (failing := next(((half, fault) for half in halves if (fault := _fault(layout, half))), None)):
            break
        events, cause = failing
    return unreadable(Position(events[0][3], events[0][4]), cause)


def _fault(layout: RowLayout, events: Sequence[RowEvent]) -> str | None:
    """Return why the events cannot be decoded, or None if they can."""
    try:
        _decode_table(layout, events)
    except Exception as error:
        return row_fault(error)
    return None


def row_fault(error: Exception) -> str:
    """Return the cause to report for an error in decoding rows."""
    if isinstance(error, UNREADABLE):  # its message may quote a hidden value
        return "A row holds a value that its column cannot have. Check the file with mysqlbinlog."
    return cause_for_table(error)


def unreadable(position: Position, cause: str) -> str:
    """Return the reason for a gap at a transaction that cannot be read."""
    file = position.major % MAJORS_PER_EPOCH
    return f"The transaction at offset {position.minor} of binlog file {file} cannot be read. {cause}"
