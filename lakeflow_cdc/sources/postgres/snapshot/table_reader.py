"""Splits one table into chunks, and reads them."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import cached_property
from typing import Any

import pyarrow as pa

from lakeflow_cdc.model.errors import DeniedError, OutdatedError, TableError, TransientError
from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.problems import Problem
from lakeflow_cdc.model.rules.table_rule import TableRule
from lakeflow_cdc.model.state.chunks import Chunk, Key
from lakeflow_cdc.sources.boundaries import calculated_boundaries
from lakeflow_cdc.sources.postgres.checks import table as table_checks
from lakeflow_cdc.sources.postgres.client.connection import Connection, connect, quote, sqlstate_of
from lakeflow_cdc.sources.postgres.config.keys import PostgresConfig
from lakeflow_cdc.sources.postgres.position.lsn import position_at
from lakeflow_cdc.sources.postgres.position.slot import confirmed_lsn
from lakeflow_cdc.sources.postgres.schema import catalog
from lakeflow_cdc.sources.postgres.schema.comparison import is_current
from lakeflow_cdc.sources.postgres.schema.eligibility import why_unpublishable, why_unpublished, why_unreadable
from lakeflow_cdc.sources.postgres.schema.to_lake import key_columns, schema_of
from lakeflow_cdc.sources.postgres.snapshot import key_sql, sizes
from lakeflow_cdc.sources.postgres.snapshot.copy_out import read_blocks
from lakeflow_cdc.sources.postgres.snapshot.key_lists import conditions_for
from lakeflow_cdc.sources.postgres.snapshot.key_order import KeyOrder, key_order
from lakeflow_cdc.sources.postgres.snapshot.locks import locked, own_rows, reading
from lakeflow_cdc.sources.postgres.stream.entries import Entry
from lakeflow_cdc.sources.postgres.values.money import require_two_decimals
from lakeflow_cdc.sources.protocol import AwaitsCaptureError, RowBlock, TableReader
from lakeflow_cdc.telemetry.failpoints import failpoint

_INTEGERS = ("int2", "int4", "int8")
_INVALID_TEXT = "22P02"


class PostgresTableReader(TableReader):
    """One PostgreSQL table. The constructor raises TableError if the table cannot be replicated."""

    def __init__(
        self,
        connection: Connection,
        config: PostgresConfig,
        name: TableName,
        rule: TableRule,
        max_rows: int | None = None,
        in_snapshot: bool = False,
    ) -> None:
        """`max_rows` makes it a sample. `in_snapshot` says that the connection sees the database as it was earlier."""
        self._connection, self._config, self._max_rows, self._in_snapshot = connection, config, max_rows, in_snapshot
        self._table = table = catalog.describe(connection, config, name)
        # Capture leaves out the changes of a table with any of these faults, so a copy that has begun is void.
        if reason := why_unpublishable(table):
            raise OutdatedError(reason)
        if reason := why_unreadable(table, config.user):
            raise DeniedError(reason)
        if not max_rows and (reason := why_unpublished(table, config)):
            raise OutdatedError(reason)
        require_two_decimals(connection, table)
        self._key, self.schema = key_columns(table, rule), schema_of(table, rule)

    def warnings(self) -> list[Problem]:
        return table_checks.warnings(self._table, self.schema, not self._key or self._order.is_indexed)

    def captured_since(self, definition: str | None) -> Position | None:
        if self._max_rows:
            return None
        entry = Entry.decode(definition) if definition else None
        if not entry or entry.since is None:
            raise AwaitsCaptureError(
                "Its copy waits for capture to take it in, which needs all older transactions on the source to end."
            )
        if not is_current(entry.table, self._table) or confirmed_lsn(self._connection, self._config) < entry.since:
            raise AwaitsCaptureError("Its copy waits for capture to pass the DDL that last changed it.")
        return position_at(entry.since, self._connection.epoch)

    @property
    def key_order(self) -> str:
        return repr([(column.type_id, column.collation) for column in self._key])

    def integer_keys(self) -> range | None:
        if len(self._key) != 1 or self._key[0].type.kind not in _INTEGERS or not self._order.is_indexed:
            return None
        name = quote(self._key[0].name)
        [(smallest, largest)] = self._query(f"SELECT min({name}), max({name}) FROM {own_rows(self._table)}")
        return None if smallest is None else range(smallest, largest + 1)

    def boundaries(self, after: Key | None, chunk_rows: int) -> Iterator[Key]:
        if self._max_rows or not self._order.is_indexed:
            return iter(())
        keys = self.integer_keys()
        rows = sizes.size(self._connection, self._table.name).rows if keys else 0
        return (keys and calculated_boundaries(keys, rows, after, chunk_rows)) or self._queried(after, chunk_rows)

    def read(self, chunk: Chunk) -> Iterator[RowBlock]:
        return self._select([self._within(chunk)], chunk.number)

    def read_keys(self, keys: pa.Table) -> Iterator[RowBlock]:
        return self._select(conditions_for(self._order, keys), None)

    def _select(self, conditions: Iterable[str], chunk_number: int | None) -> Iterator[RowBlock]:
        """Yield the rows that meet each condition in turn. The table is locked only until the last of them."""
        table, limit = self._table, f" LIMIT {self._max_rows:d}" if self._max_rows else ""
        selected = ", ".join(quote(column.name) for column in table.columns)
        failpoint("postgres.lock", table=table.name, chunk=chunk_number)
        with locked(self._connection, table):
            self._require_unchanged()
            failpoint("postgres.select", table=table.name, chunk=chunk_number)
            for condition in conditions:
                select = f"SELECT {selected} FROM {own_rows(table)} WHERE {condition}{limit}"
                yield from read_blocks(self._connection, select, table.columns)
        failpoint("postgres.selected", table=table.name, chunk=chunk_number)

    @cached_property
    def _order(self) -> KeyOrder:
        return key_order(self._connection, self._table, self._key)

    def _queried(self, after: Key | None, chunk_rows: int) -> Iterator[Key]:
        """Yield boundaries by asking the server for the key that lies `chunk_rows` rows further on."""
        while after := self._boundary_after(after, chunk_rows - bool(after)):
            yield after

    def _boundary_after(self, after: Key | None, skipped: int) -> Key | None:
        key, rows = self._order.parts, own_rows(self._table)
        conditions = key_sql.possible_boundaries(key, after)
        for condition in conditions:
            if found := self._query(key_sql.boundary_after(key, rows, condition, skipped)):
                return found[0]
            if condition != conditions[-1]:
                skipped = max(skipped - self._query(f"SELECT count(*) FROM {rows} WHERE {condition}")[0][0], 0)
        return None

    def _within(self, chunk: Chunk) -> str:
        if not (limit := chunk.start or chunk.end):
            return "true"
        key = self._order.parts
        # This also shows whether the ends are still values of the key's types.
        [equal] = self._query(key_sql.equal_parts(key, own_rows(self._table), limit, chunk.end or limit))
        return key_sql.within(key, chunk, [*equal[:-1], False].index(False))

    def _require_unchanged(self) -> None:
        """Raise an error if DDL has come between the table's description and its lock."""
        table = self._table
        if not self._in_snapshot:
            if not is_current(table, catalog.describe(self._connection, self._config, table.name)):
                raise OutdatedError("DDL changed it during its copy.")
            return
        with closing(connect(self._config, self._connection.epoch)) as connection:
            present = catalog.describe(connection, self._config, table.name)
        # After a TRUNCATE or a rewrite, an older snapshot sees no rows.
        if not is_current(table, present) or table.filenode != present.filenode:
            raise TransientError(f"DDL changed {table.name} just before it was read.")

    def _query(self, sql: str) -> list[tuple[Any, ...]]:
        """Run a query on the key. It may fail because DDL has changed the key's type, or one of its labels."""
        try:
            with reading(self._connection):
                return self._connection.query(sql)
        except TableError as error:
            if sqlstate_of(error) == _INVALID_TEXT:
                raise OutdatedError("The type of its key changed during its copy.") from error
            self._require_unchanged()
            raise
