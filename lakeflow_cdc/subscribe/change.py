"""One change, as a subscribing program receives it."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from lakeflow_cdc.model.log.children import Effect
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.schema.source_types import MYSQL, Declared, Dialect
from lakeflow_cdc.model.schema.table import TEXT_PREFIX

Op = Literal["r", "c", "u", "d", "t", "ddl", "gap"]
Row = dict[str, Any]


@dataclass(frozen=True)
class Cascade:
    """What a foreign key did to a table. docs/subscribing.md describes each field."""

    parent: str
    key: Row
    new_key: Row | None
    effect: Effect
    through: str | None
    columns: dict[str, str]
    where: Row | None
    values: Row | None


@dataclass(frozen=True)
class Change:
    """A change to a row, a DDL statement or a gap. docs/subscribing.md describes each field."""

    source: str
    table: str
    op: Op
    position: str
    committed_at: datetime | None
    transaction: str
    before: Row | None = None
    after: Row | None = None
    begins_transaction: bool = False
    ends_transaction: bool = False
    ddl: str | None = None
    reason: str | None = None
    cascade: Cascade | None = None
    _is_indirect: bool = field(default=False, repr=False, compare=False)
    _name: TableName = field(default=TableName("*", "*"), repr=False, compare=False)
    _declared: Declared = field(default=Declared(), repr=False, compare=False)
    _dialect: Dialect = field(default=MYSQL, repr=False, compare=False)

    @property
    def key(self) -> Row:
        """The key of the row after the change, or of the deleted row."""
        row = self.after or self.before or {}
        return {
            name: row[name] for column in self._declared.key for name in (column, TEXT_PREFIX + column) if name in row
        }

    @property
    def unknown(self) -> tuple[str, ...]:
        """The columns that `after` lacks, or else `before`, because the source did not log them."""
        row = self.after or self.before
        return tuple(name for name in self._declared.types if name not in row) if row else ()

    @property
    def changed(self) -> tuple[str, ...]:
        """The columns that an update has changed, or may have where `before` lacks them. For any other op, all."""
        was, now = self.before, self.after
        names = (name for name in now or was or () if not name.startswith(TEXT_PREFIX))
        return tuple(name for name in names if was is None or now is None or _differs(was, now, name))


def name_of(change: Change) -> TableName:
    return change._name


def declared_of(change: Change) -> Declared:
    return change._declared


def dialect_of(change: Change) -> Dialect:
    return change._dialect


def is_indirect(change: Change) -> bool:
    """Return whether the change is a gap that exists only because foreign keys cascade into its table."""
    return change._is_indirect


def without_null_texts(row: Row, texts: list[str]) -> Row:
    """Remove the row's NULL text columns, in place.

    `texts` are the columns that keep a value's text, which few rows have.
    """
    for name in texts:
        if name in row and row[name] is None:
            del row[name]
    return row


def _differs(was: Row, now: Row, name: str) -> bool:
    text = TEXT_PREFIX + name
    return name not in was or not _same(was[name], now[name]) or was.get(text) != now.get(text)


def _same(left: object, right: object) -> bool:
    """Compare two values. Floats are compared by their text, in which NaN equals itself and -0.0 differs from 0.0."""
    return repr(left) == repr(right) if isinstance(left, float | list) else left == right
