"""Puts into words what has become of a table's columns, for the log and for a person who must approve it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from lakeflow_cdc.model.schema.table import Column
from lakeflow_cdc.model.schema.target import common_type, find


@dataclass(frozen=True)
class ColumnChanges:
    """The difference between two lists of a source table's columns."""

    added: tuple[Column, ...]
    dropped: tuple[Column, ...]
    remaining: tuple[tuple[Column, Column], ...]  # each column before and after
    is_reordered: bool

    @classmethod
    def of(cls, old: Sequence[Column], new: Sequence[Column], origins: Iterable[str | None]) -> "ColumnChanges":
        """`origins` has the earlier name of each new column, or None if it had none."""
        pairs = [(find(old, origin) if origin else None, column) for origin, column in zip(origins, new, strict=True)]
        remaining = tuple((before, after) for before, after in pairs if before)
        places = [old.index(before) for before, _ in remaining]
        return cls(
            added=tuple(after for before, after in pairs if not before),
            dropped=tuple(column for place, column in enumerate(old) if place not in places),
            remaining=remaining,
            is_reordered=places != sorted(places),
        )

    @classmethod
    def by_name(cls, old: Sequence[Column], new: Sequence[Column]) -> "ColumnChanges":
        """Compare the columns where the log does not show the DDL. A rename is then a drop and an addition."""
        return cls.of(old, new, (column.name for column in new))

    def arrivals_and_departures(self, counts: Callable[[str], bool] = lambda _: True) -> list[str]:
        """Return a phrase for the added columns and one for the dropped columns, of those whose name `counts`."""
        added = [f"{column.name} ({column.lake_type})" for column in self.added if counts(column.name)]
        dropped = [column.name for column in self.dropped if counts(column.name)]
        return [
            f"{verb} the column{'s' * (len(names) > 1)} {', '.join(names)}"
            for verb, names in (("added", added), ("dropped", dropped))
            if names
        ]

    @property
    def phrases(self) -> list[str]:
        """A phrase for each change, such as `renamed a to b`."""
        renamed = [f"renamed {old.name} to {new.name}" for old, new in self.remaining if old.name != new.name]
        retyped = [_retyped(old, new) for old, new in self.remaining if old.lake_type != new.lake_type]
        return [*self.arrivals_and_departures(), *renamed, *retyped, *["reordered the columns"] * self.is_reordered]


def _retyped(old: Column, new: Column) -> str:
    verb = "widened" if common_type(old.lake_type, new.lake_type) == new.lake_type else "changed"
    return f"{verb} {new.name} from {old.lake_type} to {new.lake_type}"
