"""Decides how a table follows an alteration: by its metadata alone, or by writing its rows again."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from lakeflow_cdc.model.alterations import Origin
from lakeflow_cdc.model.schema import OWN_COLUMNS, Column, TableSchema
from lakeflow_cdc.model.spark_sql import constant, quote


@dataclass(frozen=True)
class Reshaping:
    old: TableSchema
    new: TableSchema
    origins: tuple[Origin, ...]

    @property
    def _pairs(self) -> list[tuple[Column, Origin]]:
        return list(zip(self.new.columns, self.origins, strict=True))

    @property
    def changes_columns(self) -> bool:
        return self.old.columns != self.new.columns or any(origin.column != one.name for one, origin in self._pairs)

    @property
    def dropped(self) -> list[str]:
        return [column.name for column in self.old.columns if Origin(column.name) not in self.origins]

    @property
    def renamed(self) -> dict[str, str]:
        return {
            origin.column: column.name
            for column, origin in self._pairs
            if origin.column and origin.column != column.name
        }

    @property
    def selected(self) -> list[str]:
        """The new table's columns, as expressions over the old one's."""
        values = (
            f"CAST({quote(one.column)} AS {column.lake_type})" if one.column else constant(one.value, column.lake_type)
            for column, one in self._pairs
        )
        named = [f"{value} AS {quote(column.name)}" for value, column in zip(values, self.new.columns, strict=True)]
        return [*named, *(column.name for column in OWN_COLUMNS)]

    def touches_no_row(self, promotes: Callable[[str, str], bool]) -> bool:
        """It takes several commits. They can be resumed by looking at the columns, if no name changes its meaning."""
        taken = {column.name.casefold() for column in self.old.columns}
        for column, origin in self._pairs:
            before = self.old.lake_type(origin.column) if origin.column else column.lake_type
            if origin.value is not None or (origin.column != column.name and column.name.casefold() in taken):
                return False
            if before != column.lake_type and not promotes(before, column.lake_type):
                return False
        return True

    def clauses(self, current: Sequence[tuple[str, str]]) -> Iterator[str]:
        """Of ALTER TABLE, for a table that has these names and types now."""
        types = dict(current)
        if dropped := [name for name in self.dropped if name in types]:
            yield f"DROP COLUMNS ({', '.join(map(quote, dropped))})"
        yield from (f"RENAME COLUMN {quote(old)} TO {quote(new)}" for old, new in self.renamed.items() if old in types)
        types = {self.renamed.get(name, name): kind for name, kind in types.items() if name not in dropped}
        names, wanted = list(types), [column.name for column in self.new.columns]
        for index, column in enumerate(self.new.columns):
            name, place = quote(column.name), f"AFTER {quote(wanted[index - 1])}" if index else "FIRST"
            if column.name not in types:
                yield f"ADD COLUMNS ({name} {column.lake_type} {place})"
                names.insert(index, column.name)
                continue
            if types[column.name] != column.lake_type:
                yield f"ALTER COLUMN {name} TYPE {column.lake_type}"
            if names[index] != column.name:
                yield f"ALTER COLUMN {name} {place}"
                names.insert(index, names.pop(names.index(column.name)))
