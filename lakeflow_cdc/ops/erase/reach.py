"""Which targets an erasure reaches, and by which foreign keys."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from lakeflow_cdc.model.log.cascades import ForeignKey
from lakeflow_cdc.model.names import SourceTable, TableName
from lakeflow_cdc.model.schema.target import find
from lakeflow_cdc.model.state.copy import Copy


@dataclass(frozen=True)
class Link:
    """One foreign key, from a route of the child to a route of the parent."""

    key: ForeignKey
    child: Copy
    parent: Copy

    @property
    def can_be_followed(self) -> bool:
        """Whether both targets have the key's columns, masked in the same way."""
        return all(
            find(self.child.masked.columns, child_column)
            and find(self.parent.masked.columns, parent_column)
            and self.child.rule.mask.hiding(child_column) == self.parent.rule.mask.hiding(parent_column)
            for child_column, parent_column in zip(self.key.columns, self.key.parent_columns, strict=True)
        )


def with_keys(copy: Copy, logged_keys: Mapping[str, Sequence[ForeignKey]]) -> Copy:
    """Return the copy with the keys through which logged cascades reach it. `logged_keys` is by source."""
    keys, tables = logged_keys.get(copy.table.source, ()), {copy.table.name}
    while parents := {key.parent for key in keys if key.table in tables} - tables:
        tables |= parents
    if not (reaching := tuple(key for key in keys if key.table in tables)):
        return copy
    return replace(copy, schema=replace(copy.schema, foreign_keys=copy.schema.foreign_keys + reaching))


def ancestors(copy: Copy) -> set[SourceTable]:
    """Return the tables from which a delete can cascade into the copy's table."""
    return {SourceTable(copy.table.source, name) for name in copy.schema.ancestors}


def reached(copies: Sequence[Copy], targets: Collection[TableName]) -> list[Copy]:
    """Return the copies of those targets, and of every table that a delete in them can cascade into."""
    tables = {copy.table for copy in copies if copy.route.target in targets}
    return [copy for copy in copies if copy.route.target in targets or ancestors(copy) & tables]


def links(copies: Sequence[Copy]) -> list[Link]:
    """Return the foreign keys between the copies that the lake's rows let the search follow."""
    candidates = (Link(key, child, parent) for child in copies for key, parent in _parents(child, copies))
    return [link for link in candidates if link.can_be_followed]


def unfollowable_parents(copy: Copy, copies: Sequence[Copy]) -> list[TableName]:
    """Return the copy's parents that an erasure passes through, but whose keys the lake cannot compare with its own."""
    tables = {reached_copy.table.name for reached_copy in copies if reached_copy.table.source == copy.table.source}
    followed = {key for key, parent in _parents(copy, copies) if Link(key, copy, parent).can_be_followed}
    while more := {key.table for key in copy.schema.foreign_keys if key.parent in tables} - tables:
        tables |= more
    own_keys = copy.schema.own_foreign_keys(copy.table.name)
    return sorted({key.parent for key in own_keys if key.parent in tables and key not in followed})


def _parents(child: Copy, copies: Sequence[Copy]) -> list[tuple[ForeignKey, Copy]]:
    keys = child.schema.own_foreign_keys(child.table.name)
    return [(key, copy) for key in keys for copy in copies if copy.table == SourceTable(child.table.source, key.parent)]
