"""Turns a PostgreSQL table's definition into the schema that the table lands with."""

import re
from dataclasses import replace

from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.rules.table_rule import TableRule
from lakeflow_cdc.model.schema.source_types import Declared, SqlType
from lakeflow_cdc.model.schema.table import Column, Generated, KeyPart, TableSchema, element_of, reserved_name_refusal
from lakeflow_cdc.sources.postgres.schema import types
from lakeflow_cdc.sources.postgres.schema.definition import PgColumn, PgTable, PgType
from lakeflow_cdc.sources.postgres.schema.eligibility import quoted_name

_TYPES_WITH_TEXTS = ("date", "timestamp_ntz", "timestamp", "decimal", "array")
# With the types that may become NULL, these sort in Arrow as they do on the server.
_ORDERED_KINDS = {"bool", "int2", "int4", "int8", "oid", "uuid", "bytea"}
# The server cannot sort these, so it cannot split a table by them.
_UNSORTED_KINDS = {"json", "jsonpath", "xml", "point", "line", "lseg", "box", "path", "polygon", "circle", "xid", "cid"}
# The types whose modifier is a length or a number of digits, each with how much more than that it is.
_SIZE_HEADERS = dict.fromkeys(("bit", "varbit", "time", "timetz", "timestamp", "timestamptz"), 0)
_SIZE_HEADERS |= dict.fromkeys(("varchar", "bpchar"), types.MODIFIER_HEADER)


def schema_of(table: PgTable, rule: TableRule) -> TableSchema:
    names = [column.name for column in table.columns]
    if refusal := reserved_name_refusal(names) or _case_refusal(names):
        raise TableError(refusal)
    key = key_columns(table, rule)
    return TableSchema(
        tuple(Column(column.name, types.lake_type(column.type)) for column in table.columns),
        tuple(map(_key_part, key)),
        _is_enforced(table, key),
        generated=_generated(table),
        types_with_texts=_TYPES_WITH_TEXTS,
    )


def key_columns(table: PgTable, rule: TableRule) -> tuple[PgColumn, ...]:
    """Return the columns that identify a row. A table with none is a multiset."""
    own = tuple(table.by_number[number] for number in table.key if number in table.by_number)
    if len(own) < len(table.key):
        raise TableError("Its key has a generated column, which the WAL lacks. Give it another key.")
    wanted = own if rule.key is None else tuple(dict.fromkeys(_named_column(table, name) for name in rule.key))
    if set(wanted) == set(own):
        return own
    if table.is_partitioned:
        raise TableError("A rule gives it another `key`, but a partitioned table needs its primary key. Remove `key`.")
    if not table.logs_whole_rows:
        raise TableError(
            "A rule gives it a `key` that is not its replica identity, so the WAL does not say which row has changed. "
            f"Remove `key` from the rule, or run: ALTER TABLE {quoted_name(table)} REPLICA IDENTITY FULL;"
        )
    return wanted


def declared_of(table: PgTable, rule: TableRule) -> Declared:
    """Return the key and the types for subscribers. A wrong `key` counts as none, since the snapshot job reports it."""
    try:
        key = tuple(column.name for column in key_columns(table, rule))
    except TableError:
        key = ()
    declared = {column.name: replace(_sql_type(column.type), required=column.is_required) for column in table.columns}
    return Declared(key, declared, _generated(table))


def _case_refusal(names: list[str]) -> str | None:
    spellings: dict[str, str] = {}
    for name in names:
        if (other := spellings.setdefault(name.casefold(), name)) != name:
            return f"Its columns {other} and {name} differ only by case, which Spark ignores. Rename one of them."
    return None


def _named_column(table: PgTable, name: str) -> PgColumn:
    column = next((column for column in table.columns if column.name.casefold() == name.casefold()), None)
    if column is None:
        is_generated = name.casefold() in (unlogged.casefold() for unlogged, _ in table.unlogged_columns)
        lack = "the WAL lacks that generated column" if is_generated else "it has no such column"
        raise TableError(f"A rule has {name} in its `key`, but {lack}. Correct the rule.")
    if column.number not in table.key and types.innermost(column.type).kind in _UNSORTED_KINDS:
        raise TableError(f"A rule has {name} in its `key`, and PostgreSQL cannot sort {column.declared}. Correct it.")
    return column


def _key_part(column: PgColumn) -> KeyPart:
    may_become_null = types.may_become_null(column.type)
    return KeyPart(
        column.name,
        ordered=may_become_null or column.type.kind in _ORDERED_KINDS,
        nullable=may_become_null or not column.is_required,
        has_infinities=column.type.kind in types.DATES,
    )


def _is_enforced(table: PgTable, key: tuple[PgColumn, ...]) -> bool:
    """Return whether two rows must also differ in their landed keys. Two arrays may differ in their shape alone."""
    is_unique = bool(table.key) and {column.number for column in key} >= set(table.key)
    return not key or (is_unique and not any(element_of(types.lake_type(column.type)) for column in key))


def _generated(table: PgTable) -> Generated:
    return tuple(
        (column.name, tuple(table.by_number[number].name for number in column.inputs if number in table.by_number))
        for column in table.columns
        if column.inputs is not None
    )


def _sql_type(described: PgType) -> SqlType:
    """Return the type as subscribers get it. An array that lands as a string counts as text."""
    if element := types.landed_element(described):
        return replace(_sql_type(element), array=True)
    kind, modifier = described.kind, described.modifier
    if described.element or not re.fullmatch("[a-z][a-z0-9_]*", kind):
        return SqlType("text")
    if digits := types.numeric_digits(described):
        return SqlType(kind, *digits)
    size = modifier - _SIZE_HEADERS[kind] if kind in _SIZE_HEADERS and modifier >= 0 else None
    return SqlType(kind, size, labels=described.labels)
