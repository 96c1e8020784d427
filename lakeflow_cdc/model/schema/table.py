"""The columns and the key of a table, in the lake's types."""

import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache

import pyarrow as pa

from lakeflow_cdc.model.log.cascades import ForeignKey, earlier_causes
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.stored import stored

RESERVED_PREFIX = "_cdc"
POSITION, OP, COMMITTED_AT = "_cdc_position", "_cdc_op", "_cdc_committed_at"
# The prefix of a text column, which keeps the text of the values that another column's type cannot hold.
TEXT_PREFIX = "_cdc_text_"

_ARROW_TYPES = {
    "boolean": pa.bool_(),
    "int": pa.int32(),
    "bigint": pa.int64(),
    "float": pa.float32(),
    "double": pa.float64(),
    "date": pa.date32(),
    "timestamp": pa.timestamp("us", "UTC"),
    "timestamp_ntz": pa.timestamp("us"),
    "string": pa.string(),
    "binary": pa.binary(),
}


def reserved_name_refusal(columns: Iterable[str]) -> str | None:
    name = next(filter(is_reserved_name, columns), None)
    return name and f"The name {name} starts with {RESERVED_PREFIX}, as lakeflow-cdc's own do. Rename it."


def is_reserved_name(name: str) -> bool:
    return name.lower().startswith(RESERVED_PREFIX)


def array_of(element: str) -> str:
    return f"array<{element}>"


def element_of(lake_type: str) -> str | None:
    """Return the type of an array's elements, or None for any other type."""
    return lake_type[len("array<") : -1] if lake_type.startswith("array<") else None


def has_arrow_type(lake_type: str) -> bool:
    """Return whether a source's column can have that type. A derived column can also be nested further."""
    plain = element_of(lake_type) or lake_type
    return plain in _ARROW_TYPES or plain.startswith("decimal(")


@cache
def arrow_type(lake_type: str) -> pa.DataType:
    if element := element_of(lake_type):
        return pa.list_(pa.field("element", arrow_type(element)))
    if decimal := re.fullmatch(r"decimal\((\d+),(\d+)\)", lake_type):
        return pa.decimal128(int(decimal[1]), int(decimal[2]))
    return _ARROW_TYPES[lake_type]


@stored("name lake_type zero_fill")
@dataclass(frozen=True)
class Column:
    name: str
    lake_type: str  # as Spark SQL spells it
    zero_fill: int = 0  # the length to which the source pads a number that lands as text


RESERVED_COLUMNS = (Column(POSITION, "string"), Column(OP, "string"), Column(COMMITTED_AT, "timestamp"))


@stored("name descending ordered nullable has_infinities")
@dataclass(frozen=True)
class KeyPart:
    name: str
    descending: bool = False
    # Whether the landed values sort as they do in the source. Collated text and ENUM labels do not.
    ordered: bool = True
    nullable: bool = False  # it can land as NULL, as a zero date does
    has_infinities: bool = False  # they land on the first and the last day, like the values that are those days


@stored("name lake_type origin")
@dataclass(frozen=True)
class KeptColumn:
    """A landed column that stays in the lake although the source has dropped the column `origin`."""

    name: str
    lake_type: str
    origin: str

    @property
    def first_name(self) -> str:
        """The name that the column had in the lake before it was set aside, if it was."""
        return TEXT_PREFIX + self.origin if TEXT_PREFIX + self.origin in self.name else self.origin


Generated = tuple[tuple[str, tuple[str, ...]], ...]  # the generated columns in their order, each with its inputs


@stored("columns key key_is_enforced foreign_keys generated texts kept types_with_texts")
@dataclass(frozen=True)
class TableSchema:
    """A table's columns, its key, and the foreign keys through which cascades reach it."""

    columns: tuple[Column, ...]
    key: tuple[KeyPart, ...]  # with none, the table is a multiset
    key_is_enforced: bool = True  # whether the source keeps the landed keys distinct
    foreign_keys: tuple[ForeignKey, ...] = ()  # its own that cascade, and those of its ancestors
    generated: Generated | None = field(default=None, compare=False)  # None if the source has not reported them
    # The columns whose landed table has a text column for them. The source's own description lists none.
    texts: tuple[str, ...] = field(default=(), compare=False)
    kept: tuple[KeptColumn, ...] = field(default=(), compare=False)  # Nor does it list any of these.
    # The lake types, without their parameters, for which the source has values that need a text column.
    types_with_texts: tuple[str, ...] = field(default=("date", "timestamp_ntz"), compare=False)

    @property
    def key_names(self) -> list[str]:
        return [part.name for part in self.key]

    @property
    def key_is_ordered(self) -> bool:
        return all(part.ordered for part in self.key)

    @property
    def landed_columns(self) -> tuple[Column, ...]:
        return self.columns + RESERVED_COLUMNS

    @property
    def key_columns(self) -> list[Column]:
        return [Column(name, self.lake_type(name)) for name in self.key_names]

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.columns)

    @property
    def ancestors(self) -> set[TableName]:
        return {key.parent for key in self.foreign_keys}

    def own_foreign_keys(self, name: TableName) -> list[ForeignKey]:
        return [key for key in self.foreign_keys if key.table == name]

    def is_read_whole(self, name: TableName) -> bool:
        """Return whether the table must be one chunk, since no change can be replayed over its rows.

        With no key, a changed row cannot be told from an equal row. A cascade within a table runs through rows that one
        chunk may lack while another still has their children.
        """
        inward = [cause for key in self.own_foreign_keys(name) if key.parent == name for cause in key.causes]
        return not self.key or bool(earlier_causes(inward, self.foreign_keys))

    def lake_type(self, name: str) -> str:
        return next(column.lake_type for column in self.landed_columns if column.name == name)


def arrow_schema(columns: Iterable[Column]) -> pa.Schema:
    return pa.schema([(column.name, arrow_type(column.lake_type)) for column in columns])


def fingerprint(columns: Iterable[Column]) -> str:
    """Return a digest that is equal for two lists of columns whose rows can be merged into one table."""
    shape = [(column.name, column.lake_type) for column in columns]
    return hashlib.sha256(json.dumps(shape).encode()).hexdigest()[:16]
