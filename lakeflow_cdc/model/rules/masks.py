"""Which of a table's columns are left out or hashed."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Literal

from lakeflow_cdc.model.schema.table import Column, Generated, TableSchema
from lakeflow_cdc.model.stored import stored

Hiding = Literal["exclude", "hash"]
# From least to most hidden. A value in one form can be turned into any later one.
FORMS: tuple[Hiding | None, ...] = (None, "hash", "exclude")
LETTERS = dict(zip(FORMS, ".hx", strict=True))


def hides_more(first: Hiding | None, second: Hiding | None) -> bool:
    return FORMS.index(first) > FORMS.index(second)


def names_column(patterns: Iterable[str], name: str) -> bool:
    """Return whether any pattern matches the column, as a name or as a glob, ignoring case."""
    return any(name.lower() == pattern.lower() or fnmatchcase(name.lower(), pattern.lower()) for pattern in patterns)


@stored("include exclude hash key_id generated")
@dataclass(frozen=True)
class Mask:
    """The columns that a route leaves out or hashes, as names and globs."""

    include: tuple[str, ...] | None = None
    exclude: tuple[str, ...] = ()
    hash: tuple[str, ...] = ()
    key_id: str | None = None  # tells one hash key from another
    generated: tuple[str, ...] = ()  # the columns of one table that are left out for what they are generated from

    def with_generated(self, generated: Generated | None) -> "Mask":
        """Return the mask for one table. A column that is generated from a hidden one lands only if a rule names it."""
        mask = replace(self, generated=()) if self.generated else self
        for name, inputs in generated or ():
            if any(map(mask.hiding, inputs)) and not (mask.hiding(name) or mask.names(name)):
                mask = replace(mask, generated=(*mask.generated, name))
        return mask

    def hiding(self, name: str) -> Hiding | None:
        """Return how the column is hidden, or None if it lands as it is."""
        if name in self.generated:
            return "exclude"
        if names_column(self.exclude, name) or not (self.include is None or names_column(self.include, name)):
            return "exclude"
        return "hash" if names_column(self.hash, name) else None

    def guards(self, name: str) -> bool:
        """Return whether the column is hidden by its name, so that it would show under another name."""
        return names_column((*self.exclude, *self.hash), name)

    def names(self, name: str) -> bool:
        """Return whether the rules say explicitly what becomes of the column."""
        return self.guards(name) or name.lower() in (included.lower() for included in self.include or ())

    def schema(self, schema: TableSchema) -> TableSchema:
        """Return the schema without the excluded columns, and with the hashed columns as strings."""
        if self == Mask():
            return schema
        forms = ((column, self.hiding(column.name)) for column in schema.columns)
        kept = (Column(column.name, "string") if form else column for column, form in forms if form != "exclude")
        return replace(schema, columns=tuple(kept))


def least_hidden(masks: Iterable[Mask], name: str) -> Hiding | None:
    """Return the form of the column from which each of a table's targets can make its own."""
    return min((mask.hiding(name) for mask in masks), key=FORMS.index, default=None)


def possible_renames(earlier: Collection[str], masked_columns: Iterable[str], now: Collection[str]) -> list[str]:
    """Return the new columns that may be a masked column under another name, after DDL that was not followed."""
    return [name for name in now if name not in earlier] if any(name not in now for name in masked_columns) else []
