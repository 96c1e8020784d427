"""Reads the publication, and tells whether it sends all the changes of a table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.sources.postgres.client.connection import Connection, quote
from lakeflow_cdc.sources.postgres.config.keys import PostgresConfig
from lakeflow_cdc.sources.postgres.schema.definition import Membership

_FIRST_WITH_FILTERS = 15
FIRST_WITH_GENERATED = 18  # the first version whose stream can have stored generated columns
_PUBLICATION = """
SELECT oid, xmin::text, puballtables, pubinsert AND pubupdate AND pubdelete AND pubtruncate, pubviaroot, {generated}
FROM pg_publication WHERE pubname = $1
"""
_TABLES = "SELECT prrelid, oid, {filtered} FROM pg_publication_rel WHERE prpubid = $1"
_SCHEMAS = "SELECT pnnspid, oid FROM pg_publication_namespace WHERE pnpubid = $1"


@dataclass(frozen=True)
class Publication:
    name: str
    oid: int | None = None  # None if it does not exist
    version: str = ""  # the `xmin` of its row
    has_all_tables: bool = False
    has_every_operation: bool = True
    is_via_root: bool = False
    has_generated: bool = True  # whether it sends stored generated columns, on a server that can
    # For each table and each schema that it lists, the OID of that entry.
    tables: Mapping[int, int] = field(default_factory=dict)
    schemas: Mapping[int, int] = field(default_factory=dict)
    filtered: frozenset[int] = frozenset()  # the tables with a row filter or a column list

    def membership(
        self,
        name: TableName,
        oid: int,
        schema: tuple[int, str | None],
        partitions: Sequence[int],
        is_partitioned: bool,
        has_generated: bool,
    ) -> Membership:
        """`schema` has the OID of the table's schema, and a text that changes if the table leaves it for a moment."""
        schema_oid, schema_link = schema
        by_schema = f"{self.schemas[schema_oid]}:{schema_link}" if schema_oid in self.schemas else None
        entry = self.oid if self.has_all_tables else by_schema or self.tables.get(oid)
        if not entry:
            return Membership()
        alter, table, obstacle = f"ALTER PUBLICATION {quote(self.name)}", quote(name.database, name.table), None
        if not self.has_every_operation:
            fix = f"{alter} SET (publish = 'insert, update, delete, truncate');"
            obstacle = f"leaves out some kinds of change. Run: {fix}"
        elif not self.filtered.isdisjoint([oid, *partitions]):
            fix = f"{alter} DROP TABLE ONLY {table}; {alter} ADD TABLE ONLY {table};"
            obstacle = f"filters its rows or columns. Use a rule for that, and run: {fix}"
        elif is_partitioned and self.is_via_root:
            obstacle = f"would hide a TRUNCATE of a partition. Run: {alter} SET (publish_via_partition_root = false);"
        elif has_generated and not self.has_generated:
            obstacle = f"leaves out its generated columns. Run: {alter} SET (publish_generated_columns = stored);"
        return Membership(f"{self.version}:{entry}", obstacle and f"The publication {self.name} {obstacle}")


def read_publication(connection: Connection, config: PostgresConfig) -> Publication:
    name, has_filters = config.publication_name, connection.version >= _FIRST_WITH_FILTERS
    generated = "pubgencols = 's'" if connection.version >= FIRST_WITH_GENERATED else "true"
    if not (rows := connection.query(_PUBLICATION.format(generated=generated), name)):
        return Publication(name)
    oid, version, has_all_tables, has_every_operation, is_via_root, has_generated = rows[0]
    filtered = "prqual IS NOT NULL OR prattrs IS NOT NULL" if has_filters else "false"
    tables = connection.query(_TABLES.format(filtered=filtered), oid)
    return Publication(
        name,
        oid,
        version,
        has_all_tables,
        has_every_operation,
        is_via_root,
        has_generated,
        {table: entry for table, entry, _ in tables},
        dict(connection.query(_SCHEMAS, oid)) if has_filters else {},
        frozenset(table for table, _, is_filtered in tables if is_filtered),
    )
