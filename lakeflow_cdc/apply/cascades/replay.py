"""Does to a table's rows what InnoDB did without logging it, by replaying its changes and its parents' in order."""

import string
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import count
from typing import Any

from lakeflow_cdc.model.errors import OutdatedError
from lakeflow_cdc.model.log.cascades import Comparison, ForeignKey
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.schema.table import TableSchema

Row = dict[str, Any]
_PARTS_OF_A_POSITION = 4
_DATES = ("date", "timestamp", "timestamp_ntz")
_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)


@dataclass(frozen=True)
class RowChange:
    """A row that leaves, arrives or both.

    If `key` is set, the row is a parent's. `key` is then the foreign key's index, and the row is given in that foreign
    key's child columns.
    """

    position: str
    committed_at: datetime | None
    old: Row | None
    new: Row | None
    key: int | None = None


class CascadeReplay:
    """An in-memory model of the rows that cascades may reach."""

    def __init__(self, name: TableName, schema: TableSchema, settled: str, start: str = "") -> None:
        """Before the position `settled`, a copied row may already show a cascade. Those before `start` are done."""
        self._name, self._schema, self._settled, self._start = name, schema, settled, start
        self._keys = schema.own_foreign_keys(name)
        self._names = {column.name.lower(): column.name for column in schema.columns}
        self._numbers = count()
        self._rows: dict[int, Row] = {}
        self._by_identity: defaultdict[Hashable, list[int]] = defaultdict(list)
        self._by_value: defaultdict[Hashable, dict[int, None]] = defaultdict(dict)  # by a key and its values
        self._vacated: set[Hashable] = set()

    def run(self, row_changes: Iterable[RowChange]) -> Iterator[RowChange]:
        """Yield the changes that the cascades make. Each gets a position just after its parent change."""
        for row_change in sorted(
            row_changes, key=lambda row_change: (row_change.position, row_change.key is not None, row_change.key)
        ):
            if row_change.key is None:
                self._change(row_change.old, row_change.new)
                continue
            assert row_change.old is not None
            if row_change.position < self._start:
                if all(row_change.old[name] is not None for name in self._keys[row_change.key].columns):
                    self._vacated.add(self._value(row_change.key, row_change.old))
                continue
            # Drop the suffix of a parent's cascaded change, so that the numbers alone order all that one change causes.
            cause = ":".join(row_change.position.split(":")[:_PARTS_OF_A_POSITION])
            for old, new in self._act(
                row_change.key, row_change.old, row_change.new, row_change.position < self._settled
            ):
                yield RowChange(f"{cause}:{next(self._numbers):010}", row_change.committed_at, old, new)

    def _act(self, index: int, old: Row, new: Row | None, early: bool) -> Iterator[tuple[Row, Row | None]]:
        """Follow one parent change through the foreign key at `index`, and yield each child row before and after."""
        key = self._keys[index]
        reaction = key.reaction("update" if new else "delete")
        nulls = [name for name in key.columns if old[name] is None]
        if reaction and nulls and all(self._schema.lake_type(name) in _DATES for name in nulls):
            raise OutdatedError(f"A cascade may have reached it by a zero date in {nulls[0]}, which lands as NULL.")
        if reaction is None or nulls:
            return
        if early:
            if new and reaction == "cascade":
                self._require_harmless_twice(index, new)
            self._vacated.add(self._value(index, old))
        children = self._by_value.get(self._value(index, old), {})
        for number in list(children):
            if number in children:  # Otherwise a deeper level has changed the row already.
                row = self._rows[number]
                changed = self._reacted(row, key, old, new) if new or reaction == "set null" else None
                self._remove(number)
                self._change(None, changed)
                yield row, changed
                yield from self._act_within(row, changed, early)

    def _act_within(self, old: Row, new: Row | None, early: bool) -> Iterator[tuple[Row, Row | None]]:
        """Follow a row's change through the table's foreign keys to itself."""
        for index, key in enumerate(self._keys):
            if key.parent == self._name:
                was, now = (row and self._as_child(row, key) for row in (old, new))
                if was and was != now:
                    yield from self._act(index, was, now, early)

    def _as_child(self, row: Row, key: ForeignKey) -> Row:
        return {child: row[self._names[parent]] for child, parent in zip(key.columns, key.parent_columns, strict=True)}

    def _reacted(self, row: Row, key: ForeignKey, old: Row, new: Row | None) -> Row:
        if key.feeds_generated:
            raise OutdatedError(
                f"A cascade changed {key.columns[0]}, and only the source can work out what is generated from it."
            )
        if new and key.on_update == "cascade":  # a column that did not change keeps the child's own spelling
            return row | {name: new[name] for name in key.columns if new[name] != old[name]}
        return row | dict.fromkeys(key.columns)

    def _require_harmless_twice(self, index: int, new: Row) -> None:
        """Raise unless a cascaded update can be repeated on a copy that may already show it.

        A row that moves between chunks may be in no chunk. If a value is used again, its old and new rows look alike.
        """
        key = self._keys[index]
        if set(key.columns) & set(self._schema.key_names) or self._value(index, new) in self._vacated:
            raise OutdatedError(f"A key of {key.parent} changed while it was being copied, and that cascades into it.")

    def _change(self, old: Row | None, new: Row | None) -> None:
        # With a key, an arrival replaces what a copy may already hold.
        leaving = old or (new if self._schema.key else None)
        if leaving and (equal := self._by_identity.get(self._identity(leaving))):
            self._remove(equal[-1])
        if new:
            self._rows[number := next(self._numbers)] = new
            self._by_identity[self._identity(new)].append(number)
            for index in range(len(self._keys)):
                self._by_value[self._value(index, new)][number] = None

    def _remove(self, number: int) -> None:
        row = self._rows.pop(number)
        self._by_identity[self._identity(row)].remove(number)
        for index in range(len(self._keys)):
            del self._by_value[self._value(index, row)][number]

    def _identity(self, row: Row) -> Hashable:
        return repr([row[name] for name in self._schema.key_names or self._names.values()])

    def _value(self, index: int, row: Row) -> Hashable:
        key = self._keys[index]
        return index, *(compared(row[name], how) for name, how in zip(key.columns, key.comparisons, strict=True))


def compared(value: Any, how: Comparison) -> Any:
    """Return the value in a form in which equal means equal under the comparison `how`."""
    if isinstance(value, str):
        value = value.rstrip(" ") if how.pads else value
        return value.translate(_LOWER) if how.ignores_case else value
    return value
