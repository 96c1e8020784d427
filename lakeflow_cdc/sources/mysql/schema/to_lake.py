"""Turns a MySQL table's definition into the schema that the table lands with."""

from collections.abc import Callable

from lakeflow_cdc.model.errors import DeniedError, TableError
from lakeflow_cdc.model.log.cascades import ForeignKey
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.rules.table_rule import TableRule
from lakeflow_cdc.model.schema.table import TableSchema, reserved_name_refusal
from lakeflow_cdc.sources.mysql.schema.definition import MySqlTable
from lakeflow_cdc.sources.mysql.schema.keys import choose_key

Describe = Callable[[TableName], MySqlTable]  # raises TableError


def schema_of(table: MySqlTable, rule: TableRule, describe: Describe) -> TableSchema:
    if refusal := reserved_name_refusal(column.name for column in table.columns):
        raise TableError(refusal)
    key = choose_key(table, rule.key)
    return TableSchema(
        tuple(column.landed for column in table.columns),
        tuple(part.landed for part in key.parts),
        key.is_enforced,
        _foreign_key_graph(table, describe) if rule.cascades else (),
        table.generated,
    )


def key_names(table: MySqlTable, rule: TableRule) -> tuple[str, ...]:
    """Return the names of the key's columns, or none if the rule's `key` is wrong. The snapshot job reports that."""
    try:
        return choose_key(table, rule.key).names
    except TableError:
        return ()


def _foreign_key_graph(table: MySqlTable, describe: Describe) -> tuple[ForeignKey, ...]:
    """Return the cascading foreign keys of a table and of all its ancestors."""
    keys, tables = list(table.foreign_keys), {table.name: table}
    for key in keys:  # the list grows during the loop
        if key.parent not in tables:
            try:
                tables[key.parent] = describe(key.parent)
            except TableError as error:
                raise (DeniedError if isinstance(error, DeniedError) else TableError)(
                    f"A foreign key cascades into it from {key.parent}, which cannot be read: {error} "
                    "Grant SELECT on that table, or give this one a rule with `cascades: ignore`."
                ) from error
            keys += tables[key.parent].foreign_keys
        for child_column, parent_column in zip(key.columns, key.parent_columns, strict=True):
            pair = (tables[key.table].column(child_column), tables[key.parent].column(parent_column))
            if len({column and (column.landed.lake_type, column.labels) for column in pair}) > 1:
                raise TableError(
                    f"The foreign key column {child_column} of {key.table} is not of the type of its parent, "
                    "so its cascades cannot be followed. "
                    "Make the types equal, or give the table a rule with `cascades: ignore`."
                )
    return tuple(keys)
