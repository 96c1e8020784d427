"""Turns a statement's effects on definitions into what the landed tables must do."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.model.log.schema_change import SchemaChange
from lakeflow_cdc.model.log.segment import Gap
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.rules.table_rule import TableRule
from lakeflow_cdc.model.schema.table import TableSchema
from lakeflow_cdc.sources.mysql.binlog.table_errors import cause_for_table
from lakeflow_cdc.sources.mysql.ddl.altering import TableEdit
from lakeflow_cdc.sources.mysql.ddl.effects import Effects
from lakeflow_cdc.sources.mysql.schema.definition import MySqlTable
from lakeflow_cdc.sources.mysql.schema.to_lake import schema_of

Tables = Mapping[TableName, MySqlTable]


def outcomes(
    effects: Effects, before: Tables, after: Tables, position: Position, rules: Callable[[TableName], TableRule | None]
) -> Iterator[SchemaChange | Gap]:
    """Yield a statement's schema changes and gaps. `rules` returns None for a table that is not included.

    A change to a parent can also change the schemas of its descendants.
    """
    yield from effects.gaps
    yield from (SchemaChange(position, name) for name in effects.emptied if rules(name))
    for name, deletion in effects.deleted.items():
        if rule := rules(name):
            schema = _schema(name, before, rule)
            gap = Gap(position, deletion.reason, name.database, name.table, cascades=False)
            yield SchemaChange(position, name, before=schema.fingerprint, deleted=deletion) if schema else gap
    for name, table in after.items():
        edited = name in effects.edits or name in effects.created
        if not (edited or table.foreign_keys) or any(gap.touches(name) for gap in effects.gaps):
            continue
        if (rule := rules(name)) is None:
            continue
        try:
            outcome = _outcome(name, effects, before, after, position, rule)
        except Exception as error:
            reason = f"DDL changed it, or a table that cascades into it. {cause_for_table(error)}"
            outcome = Gap(position, reason, name.database, name.table, cascades=False)
        if outcome:
            yield outcome


def _outcome(
    name: TableName, effects: Effects, before: Tables, after: Tables, position: Position, rule: TableRule
) -> SchemaChange | Gap | None:
    """Return one table's schema change or gap, or None if its target is not affected."""
    old, new, table = _schema(name, before, rule), _schema(name, after, rule), after[name]
    edit = effects.edits.get(name) or TableEdit.none(table)
    if name in effects.created and new:
        return SchemaChange(position, name, new)
    # Chunks that were planned in one key order do not cover the table in another, so a running copy must learn of it.
    reordered = old and new and _comparisons(before[name], old) != _comparisons(table, new)
    is_same = old == new and edit.origins == TableEdit.none(table).origins and name not in effects.copied_rows
    if is_same and not (edit.reprinted or reordered or name in effects.created):
        return None
    # Apply skips a schema change that has only reprinted dates, if the table keeps no text of such dates.
    if old and new and not (is_same and edit.reprinted and reordered):
        rows = effects.copied_rows.get(name)
        return SchemaChange(position, name, new, edit.origins, old.fingerprint, rows, edit.reprinted)
    reason = "DDL changed it, or a table that cascades into it, in a way that cannot be followed."
    return Gap(position, reason, name.database, name.table, cascades=False)


def _comparisons(table: MySqlTable, schema: TableSchema) -> list[object]:
    """Return what decides how the source compares the key and the foreign keys. A schema's equality ignores that."""
    key = [(column.collation, column.labels) for name in schema.key_names if (column := table.column(name))]
    return [*key, *(comparison.collation for foreign in schema.foreign_keys for comparison in foreign.comparisons)]


def _schema(name: TableName, tables: Tables, rule: TableRule) -> TableSchema | None:
    try:
        return schema_of(_defined(tables, name), rule, partial(_defined, tables))
    except TableError:
        return None


def _defined(tables: Tables, name: TableName) -> MySqlTable:
    if name not in tables:
        raise TableError("Its definition is not known.")
    return tables[name]
