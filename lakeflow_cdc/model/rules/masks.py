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
    """By a name or a glob, in any case."""
    return any(name.lower() == one.lower() or fnmatchcase(name.lower(), one.lower()) for one in patterns)


@stored("include exclude hash key_id generated")
@dataclass(frozen=True)
class Mask:
    include: tuple[str, ...] | None = None
    exclude: tuple[str, ...] = ()
    hash: tuple[str, ...] = ()
    key_id: str | None = None  # tells one hash key from another
    generated: tuple[str, ...] = ()  # the columns of one table that are left out for what they are generated from

    def with_generated(self, generated: Generated | None) -> "Mask":
        """For one table. What is generated from a hidden column would show it, and lands only if a rule names it."""
        mask = replace(self, generated=()) if self.generated else self
        for name, inputs in generated or ():
            if any(map(mask.hiding, inputs)) and not (mask.hiding(name) or mask.names(name)):
                mask = replace(mask, generated=(*mask.generated, name))
        return mask

    def hiding(self, name: str) -> Hiding | None:
        if name in self.generated:
            return "exclude"
        if names_column(self.exclude, name) or not (self.include is None or names_column(self.include, name)):
            return "exclude"
        return "hash" if names_column(self.hash, name) else None

    def guards(self, name: str) -> bool:
        """Whether the column is hidden because it is named, so that under another name it would show."""
        return names_column((*self.exclude, *self.hash), name)

    def names(self, name: str) -> bool:
        """Whether the rules say in so many words what becomes of the column."""
        return self.guards(name) or name.lower() in (one.lower() for one in self.include or ())

    def schema(self, schema: TableSchema) -> TableSchema:
        if self == Mask():
            return schema
        forms = ((column, self.hiding(column.name)) for column in schema.columns)
        kept = (Column(column.name, "string") if form else column for column, form in forms if form != "exclude")
        return replace(schema, columns=tuple(kept))


def least_hidden(masks: Iterable[Mask], name: str) -> Hiding | None:
    """The form of that column which serves every one of a table's targets."""
    return min((mask.hiding(name) for mask in masks), key=FORMS.index, default=None)


def possible_renames(earlier: Collection[str], masked_columns: Iterable[str], now: Collection[str]) -> list[str]:
    """The columns that may be a guarded one under a new name, after DDL that was not followed."""
    return [name for name in now if name not in earlier] if any(name not in now for name in masked_columns) else []
