"""The columns that name a table, in both control tables."""

import pyarrow as pa

from lakeflow_cdc.control.store import Record
from lakeflow_cdc.model.tables import SourceTable, TableName

NAME_FIELDS = [("source", pa.string()), ("database", pa.string()), ("table", pa.string())]


def name_record(table: SourceTable) -> Record:
    return {"source": table.source, "database": table.name.database, "table": table.name.table}


def named_in(record: Record) -> SourceTable:
    return SourceTable(record["source"], TableName(record["database"], record["table"]))
