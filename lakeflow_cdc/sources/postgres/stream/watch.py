"""Reads the catalog for capture, and keeps the product's own publication in step with it."""

import time
from collections.abc import Mapping
from dataclasses import dataclass

from lakeflow_cdc.model.errors import TransientError
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.sources.postgres.client.connection import Connection
from lakeflow_cdc.sources.postgres.config.keys import PostgresConfig
from lakeflow_cdc.sources.postgres.position.lsn import wal_end
from lakeflow_cdc.sources.postgres.position.publication import align
from lakeflow_cdc.sources.postgres.position.transactions import open_transactions
from lakeflow_cdc.sources.postgres.schema import catalog
from lakeflow_cdc.sources.postgres.schema.catalog import Described
from lakeflow_cdc.sources.postgres.schema.catalog_types import printing_version
from lakeflow_cdc.sources.postgres.schema.definition import PgTable
from lakeflow_cdc.sources.postgres.schema.eligibility import find_obstacle, why_unpublishable
from lakeflow_cdc.sources.postgres.schema.membership import Publication, read_publication
from lakeflow_cdc.sources.postgres.values.money import require_two_decimals
from lakeflow_cdc.telemetry.failpoints import failpoint

# Between two readings that no message calls for. The pause grows with the catalog, so that they cost the server little.
_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS, _PAUSE_PER_SECOND_OF_READING = 0.25, 10.0, 50
_WITH_PAGES = "SELECT true FROM unnest($1::oid[]) oid WHERE coalesce(pg_relation_size(oid), 1) > 0 LIMIT 1"
# Detaching a partition updates the row of each of its own columns, and not that of `ctid`.
_SEEMS_DETACHED = """
SELECT true FROM pg_attribute a JOIN pg_attribute ctid USING (attrelid) JOIN pg_class c ON c.oid = attrelid
WHERE attrelid = $1::bigint::oid AND NOT relispartition AND a.attnum > 0 AND NOT a.attisdropped
  AND ctid.attname = 'ctid'
HAVING bool_and(NOT a.xmin = ctid.xmin)
"""


@dataclass(frozen=True)
class Reading:
    """What a reading of the catalog has found since the one before it."""

    changed: Mapping[TableName, Described | None]  # None if no table has the name now
    lsn: int  # All the DDL that it shows was committed before this.
    excluded: Mapping[TableName, PgTable]  # an outline of each table that `exclude` names exactly, changed or not


class CatalogWatch:
    """Finds the included tables whose definitions have changed, and describes only those again."""

    def __init__(self, connection: Connection, config: PostgresConfig) -> None:
        self._connection, self._config = connection, config
        self._tables: dict[TableName, Described] = {}
        self._excluded = catalog.exactly_excluded(config.selection)
        self._versions: dict[int, str] = {}
        self._publication: Publication | None = None
        self._printing_version = ""
        self._lsn, self._read_at, self._pause = 0, 0.0, 0.0
        self.has_tables_to_publish = not config.publication  # or to take out of the publication

    def is_due(self, end_lsn: int) -> bool:
        """Return whether to read the catalog, given the WAL's end. DDL can also become visible after it was logged."""
        has_news = end_lsn != self._lsn or self.has_tables_to_publish
        return time.monotonic() > self._read_at + (self._pause if has_news else _LONGEST_PAUSE_SECONDS)

    def read(self) -> Reading:
        began = time.monotonic()
        changed = self._changed()
        excluded = catalog.outline_all(self._connection, self._excluded)
        pause = max((time.monotonic() - began) * _PAUSE_PER_SECOND_OF_READING, _SHORTEST_PAUSE_SECONDS)
        if not self._config.publication and (changed or self.has_tables_to_publish):
            if align(self._connection, self._config, {name: found.table for name, found in self._tables.items()}):
                changed |= self._changed()
            self.has_tables_to_publish = any(map(self._is_out_of_step, self._tables.values()))
        self._lsn, self._read_at, self._pause = self.end_lsn(), time.monotonic(), min(pause, _LONGEST_PAUSE_SECONDS)
        failpoint("postgres.catalog_read", changed=changed)
        return Reading(changed, self._lsn, excluded)

    def end_lsn(self) -> int:
        return wal_end(self._connection)[1]

    def open_transactions(self) -> frozenset[int]:
        return open_transactions(self._connection)

    def has_relation(self, oid: int) -> bool:
        return bool(self._connection.query("SELECT true FROM pg_class WHERE oid = $1::bigint::oid", oid))

    def seems_detached(self, oid: int) -> bool:
        return bool(self._connection.query(_SEEMS_DETACHED, oid))

    def require_known_currency(self, table: PgTable) -> None:
        require_two_decimals(self._connection, table)

    def is_empty(self, table: PgTable) -> bool:
        """Return whether the table is known to have no page, and so has had no row that the stream does not tell of."""
        try:
            with self._connection.transaction():
                self._connection.query("SET LOCAL lock_timeout = '10ms'")
                return not self._connection.query(_WITH_PAGES, list(table.streamed_oids))
        except TransientError:  # If the connection is lost, its next use says so.
            return False

    def _is_out_of_step(self, described: Described) -> bool:
        table = described.table
        return bool(why_unpublishable(table)) if table.membership.token else not find_obstacle(table, self._config)

    def _changed(self) -> dict[TableName, Described | None]:
        connection, before = self._connection, self._tables
        with connection.transaction(catalog.ONE_MOMENT):
            publication, oids = self._same_publication(), catalog.list_included(connection, self._config.selection)
            versions = catalog.versions(connection, oids.values())
            printing = printing_version(
                connection, (key for found in before.values() for key, _ in found.table.printing)
            )
            kept = {
                name: found
                for name, found in before.items()
                if oids.get(name) == found.table.oid
                and versions[found.table.oid] == self._versions[found.table.oid]
                and (printing == self._printing_version or not found.table.printing)
            }
            kept = kept if publication == self._publication else {}
            described = catalog.describe_all(connection, [oids[name] for name in oids.keys() - kept], publication)
        self._tables, self._versions = kept | described, versions
        self._publication, self._printing_version = publication, printing
        changed = {name: found for name, found in described.items() if found != before.get(name)}
        return {**dict.fromkeys(before.keys() - oids.keys()), **changed}

    def _same_publication(self) -> Publication:
        publication = read_publication(self._connection, self._config)
        if not publication.oid or publication.oid != (self._publication or publication).oid:
            raise TransientError(f"The publication {publication.name} was dropped.")
        return publication
