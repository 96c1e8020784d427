"""Cuts one table into chunks, and reads them."""

from collections import Counter
from collections.abc import Iterator
from datetime import datetime
from decimal import Decimal
from typing import cast

import numpy as np
import pyarrow as pa

from lakeflow_cdc.model.chunks import Chunk, Key
from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.tables import TableName
from lakeflow_cdc.sources.mysql import catalog, key_sql, types
from lakeflow_cdc.sources.mysql.connection import Connection, quote
from lakeflow_cdc.sources.mysql.resultset import decode_block
from lakeflow_cdc.sources.mysql.vectors import Flags, require_whole_keys

_BLOCK_BYTES = 4 << 20
# Up to this many possible keys for each row, a chunk cut by arithmetic cannot be much too large.
_SPARSEST = 4
_KEYS_PER_QUERY = 1000


class MySqlTableReader:
    def __init__(self, connection: Connection, name: TableName) -> None:
        self._connection = connection
        self._table = catalog.describe(connection, name)
        self._from = f"FROM {catalog.quote_table(name)} FORCE INDEX (PRIMARY)"
        self.schema = self._table.schema

    def cuts(self, after: Key | None, chunk_rows: int) -> Iterator[Key]:
        first, *others = self._table.key
        if not others and not first.descending and first.column.kind in types.INTEGERS:
            name = quote(first.column.name)
            least, greatest = self._connection.query(f"SELECT MIN({name}), MAX({name}) {self._from}")[0]
            span, rows = int(greatest or 0) - int(least or 0), catalog.size(self._connection, self._table.name).rows
            if least is not None and span < _SPARSEST * rows:
                step = max(chunk_rows, chunk_rows * span // rows)
                start = max(int(least), int(after[0])) if after else int(least)
                return ((str(cut),) for cut in range(start + step, int(greatest) + 1, step))
        return self._asked_cuts(after, chunk_rows)

    def _asked_cuts(self, after: Key | None, chunk_rows: int) -> Iterator[Key]:
        key = self._table.key
        texts = ", ".join(key_sql.key_text(part.column) for part in key)
        while True:
            where, skip = (key_sql.compare(key, ">", after), chunk_rows - 1) if after else ("TRUE", chunk_rows)
            sql = f"SELECT {texts} {self._from} WHERE {where} ORDER BY {key_sql.order(key)} LIMIT 1 OFFSET {skip}"
            found = self._connection.query(sql)
            if not found:
                return
            after = found[0]
            yield after

    def read(self, chunk: Chunk, zero_dates: Counter[str]) -> Iterator[pa.Table]:
        selected = ", ".join(column.selected for column in self._table.columns)
        packets = self._connection.select(
            f"SELECT {selected} {self._from} WHERE {key_sql.within(self._table.key, chunk)}"
        )
        while True:
            with self._connection.errors():
                block = packets.read(_BLOCK_BYTES)
            if len(block.bounds) > 1:
                rows = decode_block(block, self.schema.columns, zero_dates)
                require_whole_keys(rows, self.schema.key_names)
                yield rows
            if block.last:
                return

    def holds(self, chunk: Chunk, rows: pa.Table) -> Flags | None:
        key = self._table.key
        try:
            parts = [[_text(part.column, value) for value in rows[part.column.name].to_pylist()] for part in key]
        except TableError:
            return None
        keys = list(zip(*parts, strict=True))
        held = np.zeros(len(keys), np.bool_)
        for start in range(0, len(keys), _KEYS_PER_QUERY):
            found = self._connection.query(key_sql.which_within(key, chunk, keys[start : start + _KEYS_PER_QUERY]))
            held[[start + int(index) for (index,) in found]] = True
        return held


def _text(column: catalog.MySqlColumn, value: object) -> str:
    """A landed value as a part of a `Key`."""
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


def _label_number(column: catalog.MySqlColumn, label: str) -> int:
    if column.labels.count(label) != 1:
        raise TableError(f"The catalog does not tell the number of a label of {column.name}.")
    return column.labels.index(label) + 1
