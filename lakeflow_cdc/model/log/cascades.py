"""Foreign keys that change rows without the log saying so, and the logged changes that set them off."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.stored import stored

Event = Literal["delete", "update"]
Reaction = Literal["cascade", "set null"]

# No language has tailored these, so each printable ASCII character has a weight of its own, whatever follows it.
_SIMPLE_IN_ASCII = re.compile(
    r"(utf8|utf8mb[34]|utf16|utf32|ucs2|ascii|latin1)_(general|unicode|unicode_520|0900|uca1400)(_nopad)?(_a[is])?_c[is]"
    r"|latin1_swedish(_nopad)?_ci"
)


@stored("pads ignores_case loose collation")
@dataclass(frozen=True)
class Comparison:
    """How the source compares a column's values, where that is not byte for byte."""

    pads: bool = False  # trailing spaces do not count
    ignores_case: bool = False  # of ASCII letters
    loose: bool = False  # it ignores case or accents
    collation: str | None = field(default=None, compare=False)  # None if it was stored with no name

    @property
    def is_bytewise(self) -> bool:
        """Whether `pads` tells all."""
        return str(self.collation).endswith(("binary", "_bin"))

    @property
    def is_simple_in_ascii(self) -> bool:
        """Whether `pads` and `ignores_case` tell all about two texts of printable ASCII."""
        return bool(_SIMPLE_IN_ASCII.fullmatch(str(self.collation)))


@stored("table columns event")
@dataclass(frozen=True, order=True)
class Cause:
    """A row of `table` is deleted, or gets other values in `columns`."""

    table: TableName
    columns: tuple[str, ...]
    event: Event


@stored("table columns parent parent_columns on_delete on_update comparisons feeds_generated")
@dataclass(frozen=True)
class ForeignKey:
    table: TableName
    columns: tuple[str, ...]
    parent: TableName
    parent_columns: tuple[str, ...]  # in lower case, since the source may spell them otherwise than the parent does
    on_delete: Reaction | None
    on_update: Reaction | None
    comparisons: tuple[Comparison, ...] = ()  # one for each column
    # A generated column depends on it. It follows from the columns, and a stored copy may have judged it otherwise.
    feeds_generated: bool = field(default=False, compare=False)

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
