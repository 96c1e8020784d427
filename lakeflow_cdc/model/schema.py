"""The shape of a table, in the lake's types."""

import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass

import pyarrow as pa

OWN_PREFIX = "_cdc"
POSITION, OP, COMMITTED_AT = "_cdc_position", "_cdc_op", "_cdc_committed_at"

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


def arrow_type(lake_type: str) -> pa.DataType:
    if decimal := re.fullmatch(r"decimal\((\d+),(\d+)\)", lake_type):
        return pa.decimal128(int(decimal[1]), int(decimal[2]))
    return _ARROW_TYPES[lake_type]


@dataclass(frozen=True)
class Column:
    name: str
    lake_type: str  # as Spark SQL spells it


OWN_COLUMNS = (Column(POSITION, "string"), Column(OP, "string"), Column(COMMITTED_AT, "timestamp"))


@dataclass(frozen=True)
class KeyPart:
    name: str
    descending: bool = False
    # Whether the landed values sort as they do in the source. Collated text and ENUM labels do not.
    ordered: bool = True


@dataclass(frozen=True)
class TableSchema:
    columns: tuple[Column, ...]
    key: tuple[KeyPart, ...]

    @property
    def key_names(self) -> list[str]:
        return [part.name for part in self.key]

    @property
    def key_is_ordered(self) -> bool:
        return all(part.ordered for part in self.key)

    @property
    def landed_columns(self) -> tuple[Column, ...]:
        return self.columns + OWN_COLUMNS

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.columns, self.key_names)

    def lake_type(self, name: str) -> str:
        return next(column.lake_type for column in self.columns if column.name == name)


def arrow_schema(columns: Iterable[Column]) -> pa.Schema:
    return pa.schema([(column.name, arrow_type(column.lake_type)) for column in columns])


def fingerprint(columns: Iterable[Column], key_names: Iterable[str]) -> str:
    """Equal for two shapes whose rows can be merged into one table."""
    shape = [[(column.name, column.lake_type) for column in columns], sorted(key_names)]
    return hashlib.sha256(json.dumps(shape).encode()).hexdigest()[:16]
