"""One connection to a PostgreSQL database, as the jobs use it. Only the watermarks need the slot."""

import math
from datetime import UTC, datetime

from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.sources.postgres.client.connection import Connection
from lakeflow_cdc.sources.postgres.config.keys import PostgresConfig
from lakeflow_cdc.sources.postgres.position import lsn
from lakeflow_cdc.sources.postgres.position.resume import started_at
from lakeflow_cdc.sources.postgres.position.slot import confirmed_lsn
from lakeflow_cdc.sources.postgres.schema import catalog
from lakeflow_cdc.sources.postgres.snapshot import sizes
from lakeflow_cdc.sources.postgres.snapshot.exact import begin_exact_snapshot
from lakeflow_cdc.sources.postgres.snapshot.table_reader import PostgresTableReader
from lakeflow_cdc.sources.protocol import Rules, TableSession, TableSize

_CONFIRMED = """
SELECT confirmed_flush_lsn::text FROM pg_replication_slots
WHERE slot_name = $1 AND database = current_database() AND confirmed_flush_lsn IS NOT NULL
"""
_COLUMNS = """
SELECT nspname::text, relname::text, ARRAY(
  SELECT attname::text FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum)
FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
WHERE relkind IN ('r', 'p') AND NOT relispartition AND relpersistence <> 't'
  AND nspname NOT IN ('pg_catalog', 'information_schema')
ORDER BY 1, 2
"""


class PostgresSession(TableSession):
    """One connection to a PostgreSQL database."""

    def __init__(
        self, connection: Connection, config: PostgresConfig, rules: Rules, max_rows: int | None = None
    ) -> None:
        self._connection, self._config, self._rules, self._max_rows = connection, config, rules, max_rows
        self._low_lsn, self._in_snapshot = 0, False

    def now(self) -> datetime:
        now: datetime = self._connection.value("SELECT clock_timestamp()")
        return now.astimezone(UTC)

    def position(self) -> Position:
        """Return the end of the WAL. Capture may have confirmed a higher number for the same boundary."""
        _, end = lsn.wal_end(self._connection)
        confirmed = [lsn.parse(text) for (text,) in self._connection.query(_CONFIRMED, self._config.slot)]
        return self._position_at(max(lsn.boundary(end), self._low_lsn, *confirmed))

    def low_watermark(self, captured_to: Position | None = None) -> Position:
        """Return the slot's position. Capture confirms a checkpoint after storing it, and a restart can undo that."""
        stored = lsn.lsn_of(captured_to) if captured_to else 0
        self._low_lsn = max(confirmed_lsn(self._connection, self._config), stored)
        return self._position_at(self._low_lsn)

    def wait_until_visible(self) -> bool:
        return True  # Capture has waited, before it passed the low watermark.

    def begin_snapshot(self) -> Position:
        exact_lsn, self._in_snapshot = begin_exact_snapshot(self._connection, self._config), True
        return self._position_at(max(lsn.boundary(exact_lsn), self._low_lsn))

    def start_position(self) -> Position:
        return self.position()

    def oldest_position(self) -> Position:
        """Return the epoch's first position. A slot keeps all that capture needs, or else it is lost as a whole."""
        return self._position_at(0)

    def log_retention_seconds(self) -> float:
        return math.inf

    def may_be_restored(self, position: Position, time: datetime | None) -> bool:
        return time is None or started_at(self._connection) >= time

    def tables(self) -> list[TableName]:
        return list(catalog.list_included(self._connection, self._config.selection))

    def catalog(self) -> dict[TableName, list[str]]:
        return {TableName(schema, table): columns for schema, table, columns in self._connection.query(_COLUMNS)}

    def is_access_denied(self, name: TableName) -> bool:
        return False  # The catalog lists a table whether or not the user may read it.

    def size(self, name: TableName) -> TableSize:
        return sizes.size(self._connection, name)

    def table(self, name: TableName) -> PostgresTableReader:
        rule = self._rules(name)
        return PostgresTableReader(self._connection, self._config, name, rule, self._max_rows, self._in_snapshot)

    def _position_at(self, number: int) -> Position:
        return lsn.position_at(number, self._connection.epoch)
