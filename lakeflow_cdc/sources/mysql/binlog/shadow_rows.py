"""Measures the rows that an online schema change tool writes into a shadow table, to judge its copy."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.sources.mysql.binlog.event_types import INSERT
from lakeflow_cdc.sources.mysql.binlog.events import UNREADABLE
from lakeflow_cdc.sources.mysql.binlog.rows import RowEvent, decode_events, net_rows
from lakeflow_cdc.sources.mysql.binlog.table_map import RowLayout


@dataclass(frozen=True)
class ShadowGrowth:
    """What a shadow table has gained."""

    rows: int = 0  # the inserted rows minus the deleted rows
    varied: frozenset[str] = frozenset()  # the columns that were inserted with more than one value

    def __add__(self, other: "ShadowGrowth") -> "ShadowGrowth":
        return ShadowGrowth(self.rows + other.rows, self.varied | other.varied)


def growth(layout: RowLayout, events: Sequence[RowEvent]) -> ShadowGrowth:
    """Return what the events add to a shadow table. Only the columns that the layout names are decoded."""
    count, names = net_rows(layout, events), [field.column.name for field in layout.fields if field.column.name]
    if not names or not (inserts := [event for event in events if event[2] == INSERT]):
        return ShadowGrowth(count)
    try:
        rows = decode_events(replace(layout, included=True), inserts)[0].rows
    except (TableError, *UNREADABLE):
        return ShadowGrowth(count)
    return ShadowGrowth(count, frozenset(name for name in names if not rows[name][1:].equals(rows[name][:-1])))
