"""What has been gathered for the next segment."""

from collections import defaultdict
from collections.abc import Sequence

from lakeflow_cdc.model.log.position import MAJORS_PER_EPOCH, Position
from lakeflow_cdc.model.log.segment import Changes, Gap, ParentChanges
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.sources.mysql.binlog.events import UNREADABLE
from lakeflow_cdc.sources.mysql.binlog.reserved_names import parent_changes_alone
from lakeflow_cdc.sources.mysql.binlog.rows import RowEvent, decode_events, expansion
from lakeflow_cdc.sources.mysql.binlog.shadow_rows import Growth, growth
from lakeflow_cdc.sources.mysql.binlog.table_errors import cause_for_table
from lakeflow_cdc.sources.mysql.binlog.table_map import Layout
from lakeflow_cdc.telemetry.at_work import at_work_on
from lakeflow_cdc.telemetry.failpoints import failpoint

Decoded = tuple[tuple[Changes, ...], tuple[Gap, ...], tuple[ParentChanges, ...], dict[TableName, Growth]]

_EVENT_BYTES = 250  # what Python needs for one, beside its images
# Over this many tables or more, a segment may be this many times as large.
_MANY_TABLES, _MOST_GROWTH = 500, 3
_USUAL_EXPANSION = 4  # images that grow more than this when they are decoded count for more than their bytes
_BYTES_PER_SAMPLE = 64 << 10  # of a table's images. One event in so many is measured.


class _Sizes:
    """Estimates the memory that the gathered events will take once they are decoded."""

    def __init__(self) -> None:
        self.counted = 0  # how many of the events
        self.total = self.open = 0.0  # of all of those, and of the open transaction's
        self.by_layout: defaultdict[Layout, float] = defaultdict(float)
        # What a byte of a table's images counts for, and the table's size at which to sample that again.
        self._weights: dict[Layout, tuple[float, float]] = {}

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
    def __init__(self) -> None:
        self.events: list[RowEvent] = []
        self.whole = 0  # how many of the events are of transactions that have ended
        self._gaps: list[Gap] = []
        self._sizes = _Sizes()

    def is_full(self, limit: int) -> bool:
        """The limit holds for the open transaction, and for each table, since a table is decoded in one piece."""
        if self.has_large_transaction(limit):
            return True
        total, by_layout = self._sizes.total, self._sizes.by_layout
        room = limit * (1 + (_MOST_GROWTH - 1) * min(len(by_layout) / _MANY_TABLES, 1))
        return total >= room or (total >= limit and max(by_layout.values()) >= limit)

    def has_large_transaction(self, limit: int) -> bool:
        """Whether the open transaction has reached the limit by itself, and so must be sent in parts."""
        self._sizes.update(self.events, self.whole)
        return self._sizes.open >= limit

    def add_gap(self, gap: Gap) -> None:
        if self._gaps[-1:] != [gap]:
            self._gaps.append(gap)

    def undo(self, place: int) -> None:
        """Drop the open transaction's rows from that place on."""
        while len(self.events) > self.whole and self.events[-1][5] >= place:
            self.events.pop()
        if len(self.events) < self._sizes.counted:
            self._sizes = _Sizes()

    def take_whole(self, end: Position) -> Decoded:
        events, self.events, self.whole = self.events[: self.whole], self.events[self.whole :], 0
        gaps = [gap for gap in self._gaps if gap.position < end]
        self._gaps, self._sizes = self._gaps[len(gaps) :], _Sizes()
        return _decode(events, gaps)

    def take_all(self) -> Decoded:
        events, gaps = self.events, self._gaps
        self.events, self._gaps, self.whole, self._sizes = [], [], 0, _Sizes()
        return _decode(events, gaps)


def _decode(events: list[RowEvent], gaps: list[Gap]) -> Decoded:
    """Rows that cannot be decoded become a gap in their table, and the other tables go on."""
    by_layout: defaultdict[Layout, list[RowEvent]] = defaultdict(list)
    for event in events:
        by_layout[event[0]].append(event)
    events.clear()  # so that each table's images are freed once it is decoded
    changes: list[Changes] = []
    parent_changes: list[ParentChanges] = []
    failures = []
    growths: defaultdict[TableName, Growth] = defaultdict(Growth)
    for layout in list(by_layout):
        own = by_layout.pop(layout)
        try:
            if layout.counted:
                growths[layout.table] += growth(layout, own)
                continue
            its_changes, its_actions = _decode_table(layout, own)
        except Exception as error:
            last, reason = Position(own[-1][3], own[-1][4]), _first_fault(layout, own, row_fault(error))
            failures.append(Gap(last, reason, layout.table.database, layout.table.table))
        else:
            changes += its_changes
            parent_changes += its_actions
    # A table halts at any gap after its position, so the latest of each reach tells all.
    in_order = sorted(gaps + failures, key=lambda gap: gap.position)
    latest = {(gap.database, gap.table, gap.cascades): gap for gap in in_order}
    return tuple(changes), tuple(latest.values()), tuple(parent_changes), growths


def _decode_table(layout: Layout, events: Sequence[RowEvent]) -> tuple[list[Changes], list[ParentChanges]]:
    with at_work_on(layout.table):
        failpoint("capture.rows", table=layout.table)
        if not layout.included:
            return [], parent_changes_alone(layout, events)
        changes, parent_changes = decode_events(layout, events)
        return [changes], parent_changes


def _first_fault(layout: Layout, events: Sequence[RowEvent], cause: str) -> str:
    """Narrows the events down for as long as half of them fail by themselves."""
    while len(events) > 1:
        halves = events[: len(events) // 2], events[len(events) // 2 :]
        if not (found := next(((half, fault) for half in halves if (fault := _fault(layout, half))), None)):
            break
        events, cause = found
    return unreadable(Position(events[0][3], events[0][4]), cause)


def _fault(layout: Layout, events: Sequence[RowEvent]) -> str | None:
    try:
        _decode_table(layout, events)
    except Exception as error:
        return row_fault(error)
    return None


def row_fault(error: Exception) -> str:
    if isinstance(error, UNREADABLE):  # whose message may quote a hidden value
        return "A row holds a value that its column cannot have. Check the file with mysqlbinlog."
    return cause_for_table(error)


def unreadable(position: Position, cause: str) -> str:
    file = position.major % MAJORS_PER_EPOCH
    return f"The transaction at offset {position.minor} of binlog file {file} cannot be read. {cause}"
