"""One change, as a program that subscribes gets it."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from lakeflow_cdc.model.log.children import Effect
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.schema.source_types import Declared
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
    """docs/subscribing.md describes each field."""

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

    @property
    def key(self) -> Row:
        """Of the row after the change, or of the one that was deleted."""
        row = self.after or self.before or {}
        return {name: row[name] for own in self._declared.key for name in (own, TEXT_PREFIX + own) if name in row}

    @property
    def changed(self) -> tuple[str, ...]:
        """The columns whose values an update has changed. For other ops, all."""
        was, now = self.before, self.after
        names = (name for name in now or was or () if not name.startswith(TEXT_PREFIX))
        return tuple(name for name in names if was is None or now is None or _differs(was, now, name))


def name_of(change: Change) -> TableName:
    return change._name


def declared_of(change: Change) -> Declared:
    return change._declared


def is_indirect(change: Change) -> bool:
    """Whether it is a gap that is there only because foreign keys cascade into its table."""
    return change._is_indirect


def without_null_texts(row: Row, texts: list[str]) -> Row:
    """`texts` are the columns of its batch that keep the text of a value. Few rows have one."""
    for name in texts:
        if name in row and row[name] is None:
            del row[name]
    return row


def _differs(was: Row, now: Row, name: str) -> bool:
    text = TEXT_PREFIX + name
    return name not in was or not _same(was[name], now[name]) or was.get(text) != now.get(text)


def _same(one: object, other: object) -> bool:
    """Floats go by their text, in which NaN equals itself and -0.0 is not 0.0."""
    return repr(one) == repr(other) if isinstance(one, float | list) else one == other
