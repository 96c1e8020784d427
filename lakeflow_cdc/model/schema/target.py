"""The columns of a target, which may hold several tables and their past."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from lakeflow_cdc.model.rules.table_rule import Mode
from lakeflow_cdc.model.schema.table import OWN_PREFIX, POSITION, TEXT_PREFIX, Column, KeyPart, TableSchema, arrow_type

SOURCE, DELETED, VALID_FROM, VALID_TO = "_cdc_source", "_cdc_deleted", "_cdc_valid_from", "_cdc_valid_to"
DROPPED_PREFIX = f"{OWN_PREFIX}_dropped_"  # of a column that the source has lost, where the past is kept

_OF_MODES = {
    "soft_delete": (Column(DELETED, "boolean"),),
    "history": (Column(VALID_FROM, "timestamp"), Column(VALID_TO, "timestamp")),
}
_DIGITS = {"int": (10, 0), "bigint": (19, 0)}
_PROMOTIONS = {("int", "bigint"), ("float", "double"), ("date", "timestamp_ntz")}
_MOST_DIGITS = 38


@dataclass(frozen=True)
class Shape:
    values: tuple[Column, ...]
    key: tuple[KeyPart, ...]
    mode: Mode = "mirror"
    merged: bool = False

    def holding(self, columns: Iterable[Column]) -> "Shape":
        """Of the table that has these columns."""
        kept = (DROPPED_PREFIX, TEXT_PREFIX)
        values = (one for one in columns if not one.name.startswith(OWN_PREFIX) or one.name.startswith(kept))
        return replace(self, values=tuple(values))

    @property
    def rows(self) -> TableSchema:
        """Of the source's rows, as the target tells them apart."""
        if not self.merged:
            return TableSchema(self.values, self.key)
        return TableSchema((*self.values, Column(SOURCE, "string")), self.key and (*self.key, KeyPart(SOURCE)))

    @property
    def stored(self) -> TableSchema:
        """Its key is what a MERGE matches on."""
        key = self.rows.key
        if self.mode in ("history", "append"):
            key = (*(key or [KeyPart(SOURCE)] * self.merged), KeyPart(POSITION))
        return TableSchema(self.rows.columns + _OF_MODES.get(self.mode, ()), key)


def find(columns: Iterable[Column], name: str) -> Column | None:
    """In any case, as Spark does."""
    return next((column for column in columns if column.name.casefold() == name.casefold()), None)


def common_type(first: str, second: str) -> str | None:
    """The narrowest that holds every value of both exactly."""
    if first == second or (second, first) in _PROMOTIONS:
        return first
    if (first, second) in _PROMOTIONS:
        return second
    one, other = _digits(first), _digits(second)
    if one is None or other is None:
        return None
    whole, scale = max(one[0], other[0]), max(one[1], other[1])
    return f"decimal({whole + scale},{scale})" if whole + scale <= _MOST_DIGITS else None


def _digits(lake_type: str) -> tuple[int, int] | None:
    """Before and after the point."""
    if lake_type.startswith("decimal"):
        kind = arrow_type(lake_type)
        return kind.precision - kind.scale, kind.scale
    return _DIGITS.get(lake_type)


def clashes(own: Iterable[Column], others: Sequence[Column]) -> list[tuple[Column, Column]]:
    pairs = ((column, find(others, column.name)) for column in own)
    return [(one, other) for one, other in pairs if other and not common_type(one.lake_type, other.lake_type)]


def united(own: Sequence[Column], others: Sequence[Column]) -> tuple[Column, ...]:
    """In the order of `own`, with each of the others after the one that it followed. They must not clash."""
    columns, place = [Column(column.name, column.lake_type) for column in own], 0
    for other in others:
        if same := find(columns, other.name):
            place = columns.index(same)
            lake_type = common_type(same.lake_type, other.lake_type)
            assert lake_type
            columns[place] = Column(same.name, lake_type)
        else:
            columns.insert(place, other)
        place += 1
    return tuple(sorted(columns, key=lambda column: column.name.startswith(DROPPED_PREFIX)))


def key_mismatch(own: TableSchema, other: TableSchema) -> str | None:
    """Why rows of the two cannot be told apart by one key."""
    ours, theirs = ({name.casefold() for name in schema.key_names} for schema in (own, other))
    if ours != theirs:
        return f"the keys are ({', '.join(own.key_names)}) and ({', '.join(other.key_names)})"
    return type_mismatch([column for column in own.columns if column.name in own.key_names], other.columns)


def type_mismatch(own: Iterable[Column], others: Sequence[Column]) -> str | None:
    found = (f"no type holds {a.name} as both {a.lake_type} and {b.lake_type}" for a, b in clashes(own, others))
    return next(found, None)
