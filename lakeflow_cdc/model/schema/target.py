"""The columns of a target, which may contain several source tables and their history."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from lakeflow_cdc.model.rules.table_rule import Mode
from lakeflow_cdc.model.schema.table import (
    POSITION,
    RESERVED_PREFIX,
    TEXT_PREFIX,
    Column,
    KeyPart,
    TableSchema,
    array_of,
    arrow_type,
    element_of,
)

SOURCE, DELETED, VALID_FROM, VALID_TO = "_cdc_source", "_cdc_deleted", "_cdc_valid_from", "_cdc_valid_to"
DROPPED_PREFIX = (
    f"{RESERVED_PREFIX}_dropped_"  # of a column that the source has dropped, in a target that keeps history
)

_OF_MODES = {
    "soft_delete": (Column(DELETED, "boolean"),),
    "history": (Column(VALID_FROM, "timestamp"), Column(VALID_TO, "timestamp")),
}
_DIGITS = {"int": (10, 0), "bigint": (19, 0)}
_PROMOTIONS = {("int", "bigint"), ("float", "double"), ("date", "timestamp_ntz")}
_MAX_DIGITS = 38


@dataclass(frozen=True)
class Shape:
    """A target's value columns, key and mode, from which its full schema follows."""

    values: tuple[Column, ...]
    key: tuple[KeyPart, ...]
    mode: Mode = "mirror"
    merged: bool = False

    def holding(self, columns: Iterable[Column]) -> "Shape":
        """Return the shape of a target that has these columns."""
        kept = (DROPPED_PREFIX, TEXT_PREFIX)
        values = (
            column for column in columns if not column.name.startswith(RESERVED_PREFIX) or column.name.startswith(kept)
        )
        return replace(self, values=tuple(values))

    @property
    def rows(self) -> TableSchema:
        """The schema of the source's rows in the target. A merged target has `_cdc_source` in its key too."""
        if not self.merged:
            return TableSchema(self.values, self.key)
        return TableSchema((*self.values, Column(SOURCE, "string")), self.key and (*self.key, KeyPart(SOURCE)))

    @property
    def stored(self) -> TableSchema:
        """The schema of the table in the lake, with the mode's columns. Its key is what a MERGE matches on."""
        key = self.rows.key
        if self.mode in ("history", "append"):
            key = (*(key or [KeyPart(SOURCE)] * self.merged), KeyPart(POSITION))
        return TableSchema(self.rows.columns + _OF_MODES.get(self.mode, ()), key)


def find(columns: Iterable[Column], name: str) -> Column | None:
    """Return the column with that name, ignoring case as Spark does."""
    return next((column for column in columns if column.name.casefold() == name.casefold()), None)


def common_type(first: str, second: str) -> str | None:
    """Return the narrowest type that holds every value of both types exactly, or None if there is none."""
    if first == second or (second, first) in _PROMOTIONS:
        return first
    if (first, second) in _PROMOTIONS:
        return second
    if (first_element := element_of(first)) and (second_element := element_of(second)):
        element = common_type(first_element, second_element)
        return element and array_of(element)
    first_digits, second_digits = _digits(first), _digits(second)
    if first_digits is None or second_digits is None:
        return None
    whole, scale = max(first_digits[0], second_digits[0]), max(first_digits[1], second_digits[1])
    return f"decimal({whole + scale},{scale})" if whole + scale <= _MAX_DIGITS else None


def _digits(lake_type: str) -> tuple[int, int] | None:
    """Return an exact number type's digits before and after the point, or None for any other type."""
    if lake_type.startswith("decimal"):
        kind = arrow_type(lake_type)
        return kind.precision - kind.scale, kind.scale
    return _DIGITS.get(lake_type)


def clashes(columns: Iterable[Column], other_columns: Sequence[Column]) -> list[tuple[Column, Column]]:
    """Return the pairs of columns that have the same name but no common type."""
    pairs = ((column, find(other_columns, column.name)) for column in columns)
    return [(left, right) for left, right in pairs if right and not common_type(left.lake_type, right.lake_type)]


def united(first: Sequence[Column], second: Sequence[Column]) -> tuple[Column, ...]:
    """Return the union in the order of `first`, with each new column after the one that it followed. None may clash."""
    columns, index = [Column(column.name, column.lake_type) for column in first], 0
    for added in second:
        if same := find(columns, added.name):
            index = columns.index(same)
            lake_type = common_type(same.lake_type, added.lake_type)
            assert lake_type
            columns[index] = Column(same.name, lake_type)
        else:
            columns.insert(index, added)
        index += 1
    return tuple(sorted(columns, key=lambda column: column.name.startswith(DROPPED_PREFIX)))


def key_mismatch(first: TableSchema, second: TableSchema) -> str | None:
    """Return why one key cannot identify the rows of both tables, or None if it can."""
    ours, theirs = ({name.casefold() for name in schema.key_names} for schema in (first, second))
    if ours != theirs:
        return f"the keys are ({', '.join(first.key_names)}) and ({', '.join(second.key_names)})"
    return type_mismatch([column for column in first.columns if column.name in first.key_names], second.columns)


def type_mismatch(first: Iterable[Column], second: Sequence[Column]) -> str | None:
    """Return a description of the first clash between the columns, or None if there is none."""
    messages = (f"no type holds {a.name} as both {a.lake_type} and {b.lake_type}" for a, b in clashes(first, second))
    return next(messages, None)
