"""Foreign keys that change rows without the log showing it, and the logged changes that trigger them."""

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
        """Whether the comparison is byte for byte, apart from `pads`."""
        return str(self.collation).endswith(("binary", "_bin"))

    @property
    def is_simple_in_ascii(self) -> bool:
        """Whether `pads` and `ignores_case` fully describe how two texts of printable ASCII compare."""
        return bool(_SIMPLE_IN_ASCII.fullmatch(str(self.collation)))


@stored("table columns event")
@dataclass(frozen=True, order=True)
class Cause:
    """A change that can trigger a cascade: a row of `table` is deleted, or gets other values in `columns`."""

    table: TableName
    columns: tuple[str, ...]
    event: Event


@stored("table columns parent parent_columns on_delete on_update comparisons feeds_generated")
@dataclass(frozen=True)
class ForeignKey:
    """A foreign key of `table` with an ON DELETE or ON UPDATE that changes rows."""

    table: TableName
    columns: tuple[str, ...]
    parent: TableName
    parent_columns: tuple[str, ...]  # in lower case, since the source may spell them otherwise than the parent does
    on_delete: Reaction | None
    on_update: Reaction | None
    comparisons: tuple[Comparison, ...] = ()  # one for each column
    # Whether a generated column depends on the key. It is not compared, since a stored copy may have another verdict.
    feeds_generated: bool = field(default=False, compare=False)

    def reaction(self, event: Event) -> Reaction | None:
        return self.on_delete if event == "delete" else self.on_update

    @property
    def causes(self) -> list[Cause]:
        events: tuple[Event, ...] = ("delete", "update")
        return [Cause(self.parent, self.parent_columns, event) for event in events if self.reaction(event)]


def earlier_causes(causes: Iterable[Cause], keys: Iterable[ForeignKey]) -> set[Cause]:
    """Return the causes that lead to any of `causes` through one or more of `keys`."""
    earlier: set[Cause] = set()
    keys, waiting = tuple(keys), list(causes)
    while waiting:
        new = set(_leading_to(waiting.pop(), keys)) - earlier
        earlier |= new
        waiting += new
    return earlier


def _leading_to(effect: Cause, keys: Iterable[ForeignKey]) -> Iterator[Cause]:
    for key in (key for key in keys if key.table == effect.table):
        for cause in key.causes:
            deletes = (cause.event, key.reaction(cause.event)) == ("delete", "cascade")
            rewrites = not deletes and any(column.lower() in effect.columns for column in key.columns)
            if deletes if effect.event == "delete" else rewrites:
                yield cause
