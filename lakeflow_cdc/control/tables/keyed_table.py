"""A control table in which the cost of a write follows the number of rows that it changes.

Each write adds a part, whose rows share a `serial`. Of the rows with one key, the row with the highest serial counts. A
write absorbs the latest parts unless they are far larger than itself, so that the table stays a few files.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Generic, TypeVar

from lakeflow_cdc.control.tables.store import SERIAL, Record, Store

FEW_ROWS = 32  # rewriting this many rows costs less than keeping a file for them
MAX_PARTS = 50  # in a store that cannot remove a part
_FORMAT_VERSION = 2  # an earlier release would take an arbitrary row of each key

_Key = TypeVar("_Key", bound=Hashable)


@dataclass(frozen=True)
class _Contents(Generic[_Key]):
    records: list[Record]  # as the store gave them
    parts: dict[int, dict[_Key, Record]]  # by serial, the oldest first
    latest: dict[_Key, Record]


class KeyedTable(Generic[_Key]):
    """The latest record of each key. The table has one writer at a time, and an instance is not safe for threads."""

    def __init__(self, store: Store, key_of: Callable[[Record], _Key]) -> None:
        self._store, self._key_of = store, key_of
        self._contents = _Contents[_Key]([], {}, {})

    def read(self) -> Mapping[_Key, Record]:
        """Return the records, as the same object for as long as the table does not change."""
        if (records := self._store.read()) is not self._contents.records:
            self._contents = self._parsed(records)
        return self._contents.latest

    def overwrite(self, records: Sequence[Record]) -> Mapping[_Key, Record]:
        """Replace all records, and return what `read` will return."""
        self._contents = self._parsed(self._store.write(list(records), "overwrite"))
        return self._contents.latest

    def put(self, changed: Mapping[_Key, Record], removed: Sequence[_Key] = ()) -> Mapping[_Key, Record]:
        """Change the rows of the last `read` in one commit, and return what `read` will return."""
        parts, latest = self._contents.parts, self._contents.latest
        sizes, serials = [len(part) for part in parts.values()], list(parts)
        count = 0 if removed else parts_to_keep(sizes, len(changed), self._store.can_remove_parts)
        rows = {key: record for serial in serials[count:] for key, record in parts[serial].items()} | dict(changed)
        for key in removed:
            del rows[key]
        serial = serials[-1] + 1 if count else 0
        stamp = {"format_version": _FORMAT_VERSION, SERIAL: serial}
        records = [record | stamp for record in rows.values()]
        if not count:
            return self.overwrite(records)
        kept = {serial: parts[serial] for serial in serials[:count]}
        earlier = list(chain.from_iterable(part.values() for part in kept.values()))
        stored = self._store.add_part(records, earlier, first_removed=serials[count - 1] + 1)
        part = dict(zip(rows, stored[len(earlier) :], strict=True))
        self._contents = _Contents(stored, kept | {serial: part}, latest | part)
        return self._contents.latest

    def _parsed(self, records: list[Record]) -> _Contents[_Key]:
        parts: dict[int, dict[_Key, Record]] = {}
        for record in records:
            parts.setdefault(record.get(SERIAL) or 0, {})[self._key_of(record)] = record
        parts, latest = dict(sorted(parts.items())), dict[_Key, Record]()
        for part in parts.values():
            latest |= part
        return _Contents(records, parts, latest)


def parts_to_keep(sizes: Sequence[int], new_rows: int, can_remove_parts: bool) -> int:
    """Return how many of the oldest parts a write leaves alone. Each of those is over twice the size of the next."""
    count, rows = len(sizes), new_rows
    while count and sizes[count - 1] <= max(2 * rows, FEW_ROWS):
        count -= 1
        rows += sizes[count]
    if can_remove_parts or not count:
        return count
    return len(sizes) if len(sizes) < MAX_PARTS else 0
