"""The entries of the schema history: table definitions that are stored with capture's position."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from pydantic import TypeAdapter

from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.model.names import Selection, TableName
from lakeflow_cdc.model.stored import stored
from lakeflow_cdc.sources.mysql.binlog.table_errors import cause_for_table
from lakeflow_cdc.sources.mysql.client.connection import Connection
from lakeflow_cdc.sources.mysql.ddl.shadows import Shadow
from lakeflow_cdc.sources.mysql.ddl.widening import storage
from lakeflow_cdc.sources.mysql.position.binlog_files import log_status
from lakeflow_cdc.sources.mysql.schema import catalog
from lakeflow_cdc.sources.mysql.schema.definition import MySqlTable
from lakeflow_cdc.sources.mysql.schema.keys import choose_key
from lakeflow_cdc.telemetry.failpoints import failpoint


@stored("table earliest latest predicted shadow has_deleted", tracks_cascades="watched")
@dataclass(frozen=True)
class SchemaEntry:
    """A table's definition, with the stretch of the log in which it is known to have held."""

    table: MySqlTable
    earliest: Position  # the definition was read at some moment between `earliest` and `latest`
    latest: Position
    tracks_cascades: bool = False  # the parent changes that cascade into the table are being sent
    predicted: bool = False  # the definition was worked out from DDL, and the catalog has not confirmed it yet
    shadow: Shadow | None = None
    has_deleted: bool = False  # rows were deleted by partition bounds that the catalog has not confirmed yet

    def encode(self) -> str:
        return _ADAPTER.dump_json(self, exclude_defaults=True).decode()

    @classmethod
    def decode(cls, text: str) -> "SchemaEntry":
        return _ADAPTER.validate_json(text)


_ADAPTER = TypeAdapter(SchemaEntry)


def agree(predicted: SchemaEntry, described: SchemaEntry) -> bool:
    """Return whether a predicted definition matches the catalog's in all that affects the landed rows."""
    partitioning = predicted.table.partitioning
    if predicted.has_deleted and partitioning and described.table.partitioning != partitioning:
        return False

    def essence(table: MySqlTable) -> object:
        columns = [(column.name, storage(column), column.nullable) for column in table.columns]
        return columns, set(choose_key(table, None).names), set(table.foreign_keys), table.engine

    return essence(predicted.table) == essence(described.table)


def describe_all(connection: Connection, names: Iterable[TableName]) -> dict[TableName, SchemaEntry]:
    """Read the tables' definitions from the catalog. A table that cannot be described is left out."""
    earliest, tables = log_status(connection).position, {}
    for name in names:
        if table := _described(connection, name):
            tables[name] = table
    latest = log_status(connection).position
    return {name: SchemaEntry(table, earliest, latest) for name, table in tables.items()}


def describe_missing(
    connection: Connection,
    selection: Selection,
    entries: Mapping[TableName, SchemaEntry],
    named: Iterable[TableName] = (),
) -> dict[TableName, SchemaEntry]:
    """Describe the included tables and their foreign key ancestors, except those that are in `entries`.

    A table that cannot be described is left out, and is reported where it is needed.

    DDL is logged before the catalog shows it. Describing a table waits for that, but listing the tables does not. So
    `named` adds the tables that the log has mentioned.
    """
    earliest = log_status(connection).position
    tables: dict[TableName, MySqlTable] = {}
    mentioned = {name for name in named if name in selection and name.database not in catalog.SYSTEM_DATABASES}
    names = sorted({*catalog.list_included(connection, selection), *mentioned})
    listed = set(names)
    for name in names:  # the loop appends each table's parents
        if table := entries[name].table if name in entries else _described(connection, name):
            tables |= {} if name in entries else {name: table}
            parents = {key.parent for key in table.foreign_keys} - listed
            names += parents
            listed |= parents
    latest = log_status(connection).position
    return {name: SchemaEntry(table, earliest, latest) for name, table in tables.items()}


def _described(connection: Connection, name: TableName) -> MySqlTable | None:
    try:
        failpoint("capture.describe", table=name)
        return catalog.describe(connection, name, with_partitions=True)
    except Exception as error:
        cause_for_table(error)
        return None
