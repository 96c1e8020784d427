"""Keeps track of the tables whose changes are about to be sent: new ones, and those that need a new copy."""

from dataclasses import dataclass, replace

from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.sources.postgres.stream.watch import CatalogWatch


@dataclass(frozen=True)
class _Arrival:
    lsn: int  # From here on, the stream has all of the table's changes in its current columns.
    # The transactions that must end first. One that was open when the table was published lacks some of its rows.
    awaited: frozenset[int] = frozenset()
    has_waited: bool = False


class Arrivals:
    def __init__(self, watch: CatalogWatch) -> None:
        self._watch = watch
        self._tables: dict[TableName, _Arrival] = {}
        self._starting_to_wait: set[TableName] = set()

    def __contains__(self, name: TableName) -> bool:
        return name in self._tables

    @property
    def names(self) -> list[TableName]:
        return sorted(self._tables)

    def expect(self, name: TableName, lsn: int, waits: bool) -> None:
        """Expect the table from the LSN on. If it `waits`, that is not before the open transactions have ended."""
        earlier = self._tables.get(name, _Arrival(lsn))
        self._tables[name] = replace(earlier, lsn=max(earlier.lsn, lsn), has_waited=earlier.has_waited or waits)
        self._starting_to_wait |= {name} if waits else set()

    def forget(self, name: TableName) -> None:
        self._tables.pop(name, None)
        self._starting_to_wait.discard(name)

    def ready(self, reached: int) -> dict[TableName, bool]:
        """Return the tables whose changes can be sent once the stream is at that LSN, each with whether it waited."""
        waiting = self._starting_to_wait | {name for name, arrival in self._tables.items() if arrival.awaited}
        if waiting:
            still_open, lsn = self._watch.open_transactions(), self._watch.end_lsn()
            for name in waiting:
                arrival = self._tables[name]
                awaited = still_open if name in self._starting_to_wait else still_open & arrival.awaited
                self._tables[name] = replace(arrival, lsn=lsn, awaited=awaited)
            self._starting_to_wait.clear()
        return {
            name: arrival.has_waited
            for name, arrival in self._tables.items()
            if not arrival.awaited and arrival.lsn <= reached
        }
