"""Foreign keys that change rows without the log saying so, and the logged changes that set them off."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from lakeflow_cdc.model.tables import TableName

Event = Literal["delete", "update"]
Reaction = Literal["cascade", "set null"]


@dataclass(frozen=True)
class Comparison:
    """How the source compares a column's values, where that is not byte for byte."""

    pads: bool = False  # trailing spaces do not count
    ignores_case: bool = False  # of ASCII letters
    loose: bool = False  # other texts may be equal too, and only the source can tell


@dataclass(frozen=True, order=True)
class Cause:
    """A row of `table` is deleted, or gets other values in `columns`."""

    table: TableName
    columns: tuple[str, ...]
    event: Event


@dataclass(frozen=True)
class ForeignKey:
    table: TableName
    columns: tuple[str, ...]
    parent: TableName
    parent_columns: tuple[str, ...]  # in lower case, since the source may spell them otherwise than the parent does
    on_delete: Reaction | None
    on_update: Reaction | None
    comparisons: tuple[Comparison, ...] = ()  # one for each column
    feeds_generated: bool = False  # a generated column depends on it

    def reaction(self, event: Event) -> Reaction | None:
        return self.on_delete if event == "delete" else self.on_update

    @property
    def causes(self) -> list[Cause]:
        events: tuple[Event, ...] = ("delete", "update")
        return [Cause(self.parent, self.parent_columns, event) for event in events if self.reaction(event)]


def earlier_causes(causes: Iterable[Cause], keys: Iterable[ForeignKey]) -> set[Cause]:
    """Those that lead to one of `causes` through one or more of `keys`."""
    found: set[Cause] = set()
    keys, waiting = tuple(keys), list(causes)
    while waiting:
        new = set(_leading_to(waiting.pop(), keys)) - found
        found |= new
        waiting += new
    return found


def _leading_to(effect: Cause, keys: Iterable[ForeignKey]) -> Iterator[Cause]:
    for key in (key for key in keys if key.table == effect.table):
        for cause in key.causes:
            deletes = (cause.event, key.reaction(cause.event)) == ("delete", "cascade")
            rewrites = not deletes and any(column.lower() in effect.columns for column in key.columns)
            if deletes if effect.event == "delete" else rewrites:
                yield cause
