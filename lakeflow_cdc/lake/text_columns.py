"""Gives a table the text columns that it lacks."""

import uuid

from lakeflow_cdc.lake.protocol import LakeTable
from lakeflow_cdc.lake.schema_diff import SchemaDiff
from lakeflow_cdc.model.log.schema_change import Origin
from lakeflow_cdc.model.schema.layout import Layout
from lakeflow_cdc.model.schema.table import RESERVED_COLUMNS, TEXT_PREFIX, TableSchema
from lakeflow_cdc.model.schema.target import find


def add_text_columns(table: LakeTable, landed: TableSchema) -> None:
    """Add each missing text column after the column that it follows in `landed`.

    This writes no row, and is safe to repeat.
    """
    current = tuple(column for column in table.columns() if not find(RESERVED_COLUMNS, column.name))
    columns, index = list(current), 0
    for column in landed.columns:
        if existing := find(columns, column.name):
            index = columns.index(existing) + 1
        elif column.name.startswith(TEXT_PREFIX):
            columns.insert(index, column)
            index += 1
    if len(columns) > len(current):
        origins = tuple(Origin(column.name if column in current else None) for column in columns)
        # With no key and no layout, the table's properties stay as they are.
        change = SchemaDiff(TableSchema(current, ()), TableSchema(tuple(columns), ()), origins)
        table.reshape(change, uuid.uuid4().hex, Layout())
