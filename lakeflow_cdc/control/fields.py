"""The columns that the control tables share."""

import pyarrow as pa
from pydantic import TypeAdapter

from lakeflow_cdc.control.store import Record
from lakeflow_cdc.model.schema import TableSchema, arrow_type
from lakeflow_cdc.model.state import Halt
from lakeflow_cdc.model.tables import SourceTable, TableName

SCHEMA = TypeAdapter(TableSchema)
NAME_FIELDS = [("source", pa.string()), ("database", pa.string()), ("table", pa.string())]


def name_record(table: SourceTable) -> Record:
    return {"source": table.source, "database": table.name.database, "table": table.name.table}


def named_in(record: Record) -> SourceTable:
    return SourceTable(record["source"], TableName(record["database"], record["table"]))


HALT_FIELDS = [
    ("halt", pa.string()),
    ("reason", pa.string()),
    ("halted_at", arrow_type("timestamp")),
    ("resumes", pa.int64()),
]


def halt_record(halt: Halt | None) -> Record:
    return {"halt": halt.kind, "reason": halt.reason, "halted_at": halt.at, "resumes": halt.resumes} if halt else {}


def halt_in(record: Record) -> Halt | None:
    return Halt(record["halt"], record["reason"], record["halted_at"], record["resumes"]) if record["halt"] else None
