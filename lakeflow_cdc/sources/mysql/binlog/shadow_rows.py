"""What the rows that a tool writes into a shadow table tell about its copy."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.sources.mysql.binlog.event_types import INSERT
from lakeflow_cdc.sources.mysql.binlog.events import UNREADABLE
from lakeflow_cdc.sources.mysql.binlog.rows import RowEvent, decode_events, net_rows
from lakeflow_cdc.sources.mysql.binlog.table_map import Layout


@dataclass(frozen=True)
class Growth:
    rows: int = 0  # inserted, less deleted
    varied: frozenset[str] = frozenset()  # the columns that were inserted with more than one value

    def __add__(self, other: "Growth") -> "Growth":
        return Growth(self.rows + other.rows, self.varied | other.varied)


def growth(layout: Layout, events: Sequence[RowEvent]) -> Growth:
    """Only the columns that the layout names are looked at."""
    count, names = net_rows(layout, events), [field.column.name for field in layout.fields if field.column.name]
    if not names or not (inserts := [event for event in events if event[2] == INSERT]):
        return Growth(count)
    try:
        rows = decode_events(replace(layout, included=True), inserts)[0].rows
    except (TableError, *UNREADABLE):
        return Growth(count)
    return Growth(count, frozenset(name for name in names if not rows[name][1:].equals(rows[name][:-1])))
