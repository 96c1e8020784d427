"""Describes a followed change of a table's columns, for apply and for the decoder."""

from collections.abc import Mapping

from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.model.log.schema_change import Origin, SchemaChange
from lakeflow_cdc.model.rules.table_rule import TableRule
from lakeflow_cdc.sources.postgres.schema.definition import PgColumn, PgTable
from lakeflow_cdc.sources.postgres.schema.to_lake import key_columns, schema_of
from lakeflow_cdc.sources.postgres.stream.batch import Layout
from lakeflow_cdc.sources.postgres.stream.matching import ColumnNumbers
from lakeflow_cdc.sources.postgres.values.convert import origin_value

MissingValues = Mapping[int, str | None]  # as `Described` has them


def schema_change(old: PgTable, new: PgTable, missing: MissingValues, rule: TableRule, at: Position) -> SchemaChange:
    """Return the change from one definition to the other. Raise TableError if the lake cannot follow it."""

    def origin(column: PgColumn) -> Origin:
        if column.number in old.by_number:
            return Origin(old.by_number[column.number].name)
        text = _missing_value(column, missing)
        return Origin(value=None if text is None else origin_value(column, text))

    return SchemaChange(
        at, new.name, schema_of(new, rule), tuple(map(origin, new.columns)), schema_of(old, rule).fingerprint
    )


def layout_of(table: PgTable, numbers: ColumnNumbers, missing: MissingValues) -> Layout:
    """Return where messages with those columns have the definition's. Raise TableError if a value is unknown."""
    places = {number: place for place, number in enumerate(numbers)}
    return Layout(
        tuple(places.get(column.number) for column in table.columns),
        tuple(None if column.number in places else _missing_value(column, missing) for column in table.columns),
    )


def key_numbers(table: PgTable, rule: TableRule) -> frozenset[int] | None:
    """Return the columns that name a landed row, or None if the rule's `key` does not fit the table."""
    try:
        return frozenset(column.number for column in key_columns(table, rule))
    except TableError:
        return None


def _missing_value(column: PgColumn, missing: MissingValues) -> str | None:
    if column.number not in missing:
        raise TableError(f"The catalog does not tell what its earlier rows hold in the new column {column.name}.")
    return missing[column.number]
