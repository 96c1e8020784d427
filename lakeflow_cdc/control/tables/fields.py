"""The columns that the control tables share."""

from functools import lru_cache

import pyarrow as pa
from pydantic import TypeAdapter

from lakeflow_cdc.control.tables.store import Record
from lakeflow_cdc.model.names import Route, SourceTable, TableName
from lakeflow_cdc.model.schema.table import TableSchema, arrow_type
from lakeflow_cdc.model.state.progress import Halt

_MAX_CACHED = 20_000  # must exceed the number of routes, or each read parses their values again
SCHEMA = TypeAdapter(TableSchema)
schema_in = lru_cache(_MAX_CACHED)(SCHEMA.validate_json)
NAME_FIELDS = [(name, pa.string()) for name in ("source", "database", "table", "target_database", "target_table")]


def name_record(route: Route) -> Record:
    source, name, target = route.table.source, route.table.name, route.target
    parts = (source, name.database, name.table, target.database, target.table)
    return {field: part for (field, _), part in zip(NAME_FIELDS, parts, strict=True)}


def route_in(record: Record) -> Route:
    """Return the route that a record belongs to."""
    return _route(*[record[field] for field, _ in NAME_FIELDS])


@lru_cache(_MAX_CACHED)
def _route(source: str, *parts: str) -> Route:
    return Route(SourceTable(source, TableName(*parts[:2])), TableName(*parts[2:]))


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
