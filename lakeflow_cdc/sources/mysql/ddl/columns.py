"""Parses a column's definition."""

import re
from dataclasses import dataclass, replace
from typing import Any, Literal

from lakeflow_cdc.model.log.cascades import ForeignKey
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.sources.mysql.ddl.references import read_reference
from lakeflow_cdc.sources.mysql.ddl.words import NotUnderstoodError, Words
from lakeflow_cdc.sources.mysql.schema import types
from lakeflow_cdc.sources.mysql.schema.definition import MySqlColumn

_KINDS = types.INTEGERS | types.TEXTS | types.BINARIES | types.SPATIAL | types.DATES | types.ADDRESSES
_KINDS |= {"decimal", "float", "double", "bit", "time", "year", "enum", "set", "json", "vector"}
_SYNONYMS = {
    **dict.fromkeys(("bool", "boolean", "int1"), "tinyint"),
    **dict.fromkeys(("integer", "int4"), "int"),
    **dict.fromkeys(("dec", "numeric", "fixed"), "decimal"),
    "int2": "smallint",
    "int3": "mediumint",
    "int8": "bigint",
    "middleint": "mediumint",
    "float4": "float",
    "float8": "double",
    "varcharacter": "varchar",
    "serial": "bigint",
    "real": "double",
    "character": "char",
    "nchar": "char",
    "nvarchar": "varchar",
}
UNROUNDED = {"float": 12, "double": 22}  # the precision that the catalog gives where none was declared
_IGNORED = (
    "SIGNED",
    "VISIBLE",
    "INVISIBLE",
    "VIRTUAL",
    "STORED",
    "PERSISTENT",
    "ENFORCED",
    "NOT ENFORCED",
    "NOT SECONDARY",
)
_NOW = ("CURRENT_TIMESTAMP", "NOW", "LOCALTIMESTAMP", "LOCALTIME")
_TODAY = ("CURRENT_DATE", "CURDATE")
_EMPTY_DOCUMENTS = {"JSON_ARRAY ( )": "[]", "JSON_OBJECT ( )": "{}"}
_INTRODUCERS = ("_UTF8MB4", "_UTF8MB3", "_UTF8", "_LATIN1", "_ASCII", "_BINARY", "N")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(E[+-]?\d+)?", re.ASCII)


@dataclass(frozen=True)
class Default:
    """The DEFAULT of a column, as the statement spells it."""

    kind: Literal["null", "number", "string", "hex", "bits", "now", "today", "expression"]
    text: str = ""
    bracketed: bool = False  # the server stores a bracketed default as an expression, and checks it only for each row


@dataclass(frozen=True)
class ColumnSpec:
    """A column as a statement defines it, before it inherits anything from its table."""

    column: MySqlColumn  # with the character set and collation that the statement names, if any
    default: Default | None = None
    says_null: bool = False
    primary: bool = False
    unique: bool = False
    binary_collation: bool = False
    size: int | None = None  # the n of TEXT(n) or BLOB(n), which picks the kind
    reference: ForeignKey | None = None  # the column's REFERENCES, if that cascades
    constraint: str = ""  # the name of that foreign key


def read_column(words: Words, table: TableName) -> ColumnSpec:
    """Parse a column's definition, which ends before FIRST, AFTER or a partition clause."""
    if not words.query.usual_types:
        raise NotUnderstoodError
    spec = _read_type(words.name(), words)
    while words and words.peek() not in ("FIRST", "AFTER", "PARTITION", "REMOVE"):
        if words.peek() == "REFERENCES":
            spec = replace(spec, reference=read_reference(words, table, (spec.column.name,)))
        elif (of_column := _read_column_attribute(words)) is not None:
            spec = replace(spec, column=replace(spec.column, **of_column))
        else:
            spec = replace(spec, **_read_other_attribute(words))
    column = spec.column
    if column.kind == "timestamp" and not words.query.explicit_timestamps and not spec.says_null:
        # The column is then NOT NULL, and the first such column gets the present time.
        spec = replace(spec, column=replace(column, nullable=False), default=spec.default or Default("expression"))
    return replace(spec, column=replace(spec.column, nullable=False)) if column.is_auto_increment else spec


def _read_type(name: str, words: Words) -> ColumnSpec:
    national, word = words.take("NATIONAL"), words.token().lower()
    kind = "varchar" if words.take_any("VARYING", "VARCHAR") else _SYNONYMS.get(word, word)
    if word == "long":
        kind = "mediumblob" if words.take("VARBINARY") else "mediumtext"
    words.take("PRECISION")
    if kind not in _KINDS:
        raise NotUnderstoodError
    column = MySqlColumn(name, kind, charset="utf8" if national or word in ("nchar", "nvarchar") else None)
    if word == "serial":
        return ColumnSpec(replace(column, unsigned=True, is_auto_increment=True), unique=True)
    if kind == "json" and words.query.dialect.mariadb:
        return ColumnSpec(replace(column, kind="longtext", collation="utf8mb4_bin"))
    items = list(words.group().items()) if words.peek() == "(" else []
    if kind in ("enum", "set"):
        return ColumnSpec(replace(column, labels=tuple(item.string().rstrip(" ") for item in items)))
    numbers = [item.number() for item in items]
    return ColumnSpec(_sized(column, numbers), size=numbers[0] if kind in ("text", "blob") and any(numbers) else None)


def _sized(column: MySqlColumn, numbers: list[int]) -> MySqlColumn:
    """Return the column with the numbers in its type's brackets applied."""
    kind, (first, second, *_) = column.kind, [*numbers, 0, 0]
    if kind in UNROUNDED:
        kind = "double" if len(numbers) == 1 and first > 24 else kind
        return replace(column, kind=kind, precision=first if len(numbers) == 2 else UNROUNDED[kind], scale=second)
    if kind in ("decimal", "bit"):
        return replace(column, precision=first or (10 if kind == "decimal" else 1), scale=second)
    if kind in types.SIZED:
        return replace(column, length=first if numbers else 1)
    if kind == "year" and first == 2:
        raise NotUnderstoodError
    return replace(column, fraction=first) if kind in ("datetime", "timestamp", "time") else column


def _read_column_attribute(words: Words) -> dict[str, Any] | None:
    """Parse an attribute that belongs to `MySqlColumn`, and return the fields to set. Return None for any other."""
    flags = {
        "UNSIGNED": {"unsigned": True},
        "ZEROFILL": {"unsigned": True, "zerofill": True},
        "NOT NULL": {"nullable": False},
        "AUTO_INCREMENT": {"is_auto_increment": True},
    }
    if phrase := words.take_any(*flags):
        return flags[phrase]
    if words.take_any("CHARACTER SET", "CHAR SET", "CHARSET"):
        return {"charset": words.setting()}
    if words.take("COLLATE"):
        return {"collation": words.setting()}
    return {"generated_from": words.group().text()} if words.take_any("GENERATED ALWAYS AS", "AS") else None


def _read_other_attribute(words: Words) -> dict[str, Any]:
    """Parse any other attribute, and return the fields of `ColumnSpec` to set."""
    flags = {"NULL": "says_null", "BINARY": "binary_collation", "PRIMARY KEY": "primary", "KEY": "primary"}
    flags |= {"UNIQUE KEY": "unique", "UNIQUE": "unique"}
    if phrase := words.take_any(*flags):
        return {flags[phrase]: True}
    if words.take("DEFAULT"):
        return {"default": read_default(words)}
    if words.take("ON UPDATE"):
        read_default(words)
    elif words.take("COMMENT"):
        words.string()
    elif words.take_any("COLUMN_FORMAT", "STORAGE", "SRID", "ENGINE_ATTRIBUTE", "SECONDARY_ENGINE_ATTRIBUTE"):
        words.setting()
    elif words.peek(1) != "CHECK" and words.take("CONSTRAINT"):
        return {"constraint": words.name()}
    elif words.take_any("CONSTRAINT CHECK", "CHECK"):
        words.group()
    elif not words.take_any(*_IGNORED):
        raise NotUnderstoodError
    return {}


def read_default(words: Words) -> Default:
    if words.peek() == "(":
        inner = words.group()
        try:
            default = read_default(inner)
        except NotUnderstoodError:
            return Default("expression")
        return Default("expression") if inner else replace(default, bracketed=True)
    if constant := words.take_any("NULL", "TRUE", "FALSE"):
        return Default("null") if constant == "NULL" else Default("number", str(int(constant == "TRUE")))
    if words.take_any(*_NOW):
        return Default("now", words.group().text() if words.peek() == "(" else "")
    if words.take_any(*_TODAY):
        words.take("( )")
        return Default("today")
    if call := words.take_any(*_EMPTY_DOCUMENTS):
        return Default("string", _EMPTY_DOCUMENTS[call])
    if words.peek(1)[:1] == "'" and (prefix := words.take_any("X", "B")):
        return Default("hex" if prefix == "X" else "bits", words.string())
    introduced = words.take_any(*_INTRODUCERS)
    if words.at_string:
        text = words.string()
        return Default("expression") if introduced and not text.isascii() else Default("string", text)
    if match := re.fullmatch("0(X[0-9A-F]+|B[01]+)", words.peek()):
        return Default("hex" if match[1][0] == "X" else "bits", words.token()[2:])
    return _read_number(words) or _read_call(words)


def _read_number(words: Words) -> Default | None:
    """Parse a number, if one follows. A sign, a point and an exponent's sign are separate tokens."""
    for count in range(6, 0, -1):
        tokens = [words.peek(ahead) for ahead in range(count)]
        if all(tokens) and _NUMBER.fullmatch("".join(tokens)):
            return Default("number", "".join(words.token() for _ in tokens).upper())
    return None


def _read_call(words: Words) -> Default:
    words.name()
    words.group()
    return Default("expression")
