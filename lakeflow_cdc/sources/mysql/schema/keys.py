"""Chooses the columns that identify a row, and the index by which the table is split into chunks."""

from dataclasses import dataclass

from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.schema.table import KeyPart
from lakeflow_cdc.sources.mysql.schema import types
from lakeflow_cdc.sources.mysql.schema.definition import PRIMARY, MySqlColumn, MySqlTable

_ORDERED_KINDS = types.INTEGERS | types.BINARIES | types.DATES | {"year"}
# Every other character set has codes that convert to the same letter, or to '?'.
_LOSSLESS = {None, "binary", "latin1", "ascii", "ucs2", "utf16", "utf16le", "utf32", *types.UTF8}


@dataclass(frozen=True)
class MySqlKeyPart:
    column: MySqlColumn
    descending: bool

    @property
    def landed(self) -> KeyPart:
        column = self.column
        return KeyPart(
            column.name, self.descending, column.kind in _ORDERED_KINDS, column.nullable or column.kind in types.DATES
        )


@dataclass(frozen=True)
class MySqlKey:
    """A table's key. It has no parts if the table is keyless."""

    parts: tuple[MySqlKeyPart, ...]
    index: str | None  # None if no index leads with these columns
    unique: bool  # MySQL enforces that the key is unique

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(part.column.name for part in self.parts)

    @property
    def is_enforced(self) -> bool:
        """Whether two rows must also differ in their landed keys."""
        columns = [part.column for part in self.parts]
        return self.unique and all(column.charset in _LOSSLESS and "" not in column.labels for column in columns)


def choose_key(table: MySqlTable, wanted: tuple[str, ...] | None) -> MySqlKey:
    """Return the `wanted` key. By default, use the primary key, or else the shortest unique index with no NULL."""
    indexes = sorted(
        table.indexes, key=lambda index: (index.name != PRIMARY, not index.ordered, len(index.columns), index.name)
    )
    unique = [index.columns for index in indexes if index.unique and None not in index.columns]
    if wanted is None:
        required = {column.name for column in table.columns if not column.nullable}
        wanted = next((tuple(map(str, columns)) for columns in unique if required.issuperset(columns)), ())
    columns = {column.name: column for column in (_column(table, name) for name in wanted)}
    is_unique = not columns or any(columns.keys() >= set(names) for names in unique)
    for index in indexes:
        leading = index.columns[: len(columns)]
        if columns and index.ordered and set(leading) == columns.keys():
            parts = map(MySqlKeyPart, (columns[str(name)] for name in leading), index.descending)
            return MySqlKey(tuple(parts), index.name, is_unique)
    return MySqlKey(tuple(MySqlKeyPart(column, False) for column in columns.values()), None, is_unique)


def _column(table: MySqlTable, name: str) -> MySqlColumn:
    column = table.column(name)
    if column is None:
        raise TableError(f"A rule has {name} in its `key`, but it has no such column. Correct the rule.")
    if column.kind in ("json", "vector"):
        raise TableError(f"A rule has {name} in its `key`, and a {column.kind} cannot name a row. Correct the rule.")
    return column
