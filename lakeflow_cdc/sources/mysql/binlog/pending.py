"""Turns the events that have been gathered into what a segment holds."""

from collections import defaultdict

from lakeflow_cdc.model.changes import Changes, Gap
from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.position import Position
from lakeflow_cdc.sources.mysql.binlog.rows import RowEvent, decode_events
from lakeflow_cdc.sources.mysql.binlog.table_map import Layout


def decode(events: list[RowEvent], gaps: list[Gap]) -> tuple[tuple[Changes, ...], tuple[Gap, ...]]:
    """Rows that cannot be decoded become a gap in their table, and the other tables go on."""
    by_layout: defaultdict[Layout, list[RowEvent]] = defaultdict(list)
    for event in events:
        by_layout[event[0]].append(event)
    changes, failures = [], []
    for layout, own in by_layout.items():
        try:
            changes.append(decode_events(layout, own))
        except TableError as error:
            last = Position(own[-1][3], own[-1][4])
            failures.append(Gap(last, str(error), layout.table.database, layout.table.table))
    # A table stops at any gap after its position, so the latest of each reach tells all.
    latest = {(gap.database, gap.table): gap for gap in sorted(gaps + failures, key=lambda gap: gap.position)}
    return tuple(changes), tuple(latest.values())
