"""Splits one table into chunks, and reads them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime
from decimal import Decimal
from functools import partial
from typing import Any, cast

import numpy as np
import pyarrow as pa

from lakeflow_cdc.compute.vectorized import Flags
from lakeflow_cdc.model.errors import TableError, TransientError
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.problems import Problem
from lakeflow_cdc.model.rules.table_rule import TableRule
from lakeflow_cdc.model.state.chunks import Chunk, Key
from lakeflow_cdc.sources.boundaries import calculated_boundaries
from lakeflow_cdc.sources.mysql.checks import table as table_checks
from lakeflow_cdc.sources.mysql.client.connection import Connection, of_one_table, quote
from lakeflow_cdc.sources.mysql.schema import catalog, collations, types
from lakeflow_cdc.sources.mysql.schema.definition import MySqlColumn, quote_table
from lakeflow_cdc.sources.mysql.schema.keys import choose_key
from lakeflow_cdc.sources.mysql.schema.to_lake import schema_of
from lakeflow_cdc.sources.mysql.snapshot import key_sql, visibility
from lakeflow_cdc.sources.mysql.snapshot.resultset import decode_block
from lakeflow_cdc.sources.protocol import RowBlock, TableReader

BLOCK_BYTES = 4 << 20
_KEYS_PER_QUERY = 1000


class MySqlTableReader(TableReader):
    """One MySQL table. The constructor raises TableError if the table cannot be replicated."""

    def __init__(self, connection: Connection, name: TableName, rule: TableRule, max_rows: int | None = None) -> None:
        self._connection, self._limit = connection, f" LIMIT {max_rows:d}" if max_rows else ""
        # The catalog hides the columns that the user may not read. This query fails instead.
        self._query(f"SELECT * FROM {quote_table(name)} LIMIT 0")
        self._table = table = catalog.describe(connection, name)
        table_checks.require_full_log(table)
        self._key = key = choose_key(table, rule.key)
        self.schema = schema_of(table, rule, partial(catalog.describe, connection))
        table_checks.require_logged(connection, [name, *self.schema.ancestors])
        self._index = None if self.schema.is_read_whole(name) else key.index
        self._from = f"FROM {quote_table(name)}" + (f" FORCE INDEX ({quote(self._index)})" if self._index else "")

    def warnings(self) -> list[Problem]:
        return list(table_checks.warnings(self._table, self._key, self.schema))

    def require_visible(self) -> None:
        name, inserts_concurrently = self._table.name, self._table.engine in table_checks.INSERTS_CONCURRENTLY
        if inserts_concurrently and not visibility.wait_until_unlocked(self._connection, name):
            raise TransientError(
                f"{name} was never free of other statements, so it cannot be read safely. "
                "Set concurrent_insert=NEVER, or convert it to InnoDB."
            )

    @property
    def is_transactional(self) -> bool:
        return self._table.engine == table_checks.TRANSACTIONAL

    @property
    def key_order(self) -> str:
        return repr([(part.column.collation, part.column.labels) for part in self._key.parts])

    def integer_keys(self) -> range | None:
        if self._index is None:
            return None
        first, *others = self._key.parts
        if others or first.descending or first.column.kind not in types.INTEGERS:
            return None
        name = quote(first.column.name)
        smallest, largest = self._query(f"SELECT MIN({name}), MAX({name}) {self._from}")[0]
        return None if smallest is None else range(int(smallest), int(largest) + 1)

    def boundaries(self, after: Key | None, chunk_rows: int) -> Iterator[Key]:
        if self._index is None or self._limit:
            return iter(())
        if keys := self.integer_keys():
            rows = catalog.size(self._connection, self._table.name).rows
            if calculated := calculated_boundaries(keys, rows, after, chunk_rows):
                return calculated
        return self._queried_boundaries(after, chunk_rows)

    def _queried_boundaries(self, after: Key | None, chunk_rows: int) -> Iterator[Key]:
        """Yield boundaries by asking the server for the key that lies `chunk_rows` rows further on."""
        key = self._key.parts
        texts = ", ".join(key_sql.key_text(part.column) for part in key)
        while True:
            where, skip = (key_sql.compare(key, ">", after), chunk_rows - 1) if after else ("TRUE", chunk_rows)
            where += f" AND {key_sql.can_be_boundary(key)}"
            sql = f"SELECT {texts} {self._from} WHERE {where} ORDER BY {key_sql.order(key)} LIMIT 1 OFFSET {skip}"
            rows = self._query(sql)
            if not rows:
                return
            after = rows[0]
            yield after

    def read(self, chunk: Chunk) -> Iterator[RowBlock]:
        selected = ", ".join(column.selected for column in self._table.columns)
        with of_one_table():
            packets = self._connection.select(
                f"SELECT {selected} {self._from} WHERE {key_sql.within(self._key.parts, chunk)}{self._limit}"
            )
        while True:
            with of_one_table(), self._connection.errors():
                block = packets.read(BLOCK_BYTES)
            if len(block.bounds) > 1:
                zero_dates = Counter[str]()
                yield RowBlock(decode_block(block, self.schema.columns, zero_dates), zero_dates)
            if block.last:
                return

    def sort_keys(self, collation: str, texts: Sequence[str]) -> list[str]:
        return collations.sort_keys(self._connection, collation, texts)

    def keys_in_chunk(self, chunk: Chunk, rows: pa.Table) -> Flags | None:
        key = self._key.parts
        try:
            parts = [[_text(part.column, value) for value in rows[part.column.name].to_pylist()] for part in key]
        except TableError:
            return None
        keys = list(zip(*parts, strict=True))
        in_chunk = np.zeros(len(keys), np.bool_)
        for start in range(0, len(keys), _KEYS_PER_QUERY):
            indexes = self._query(key_sql.which_within(key, chunk, keys[start : start + _KEYS_PER_QUERY]))
            in_chunk[[start + int(index) for (index,) in indexes]] = True
        return in_chunk

    @of_one_table()
    def _query(self, sql: str) -> list[tuple[Any, ...]]:
        return self._connection.query(sql)


def _text(column: MySqlColumn, value: object) -> str:
    """Return a landed value as a part of a `Key`."""
    if column.kind == "enum":
        return str(_label_number(column, cast(str, value)) if value else 0)
    if column.kind == "set":
        return str(sum(1 << _label_number(column, label) - 1 for label in cast(str, value).split(",") if label))
    if isinstance(value, bytes):
        return value.hex()
    if isinstance(value, datetime):
        return value.replace(tzinfo=None).isoformat(" ")
    if isinstance(value, Decimal):
        return f"{value:f}"
    return str(int(value) if isinstance(value, bool) else value)


def _label_number(column: MySqlColumn, label: str) -> int:
    if column.labels.count(label) != 1:
        raise TableError(f"The catalog does not tell the number of a label of {column.name}.")
    return column.labels.index(label) + 1
