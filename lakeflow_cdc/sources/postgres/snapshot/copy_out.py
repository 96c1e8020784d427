"""Reads a query's rows through COPY, which prints values as the stream does.

Its text format costs the server a fifth less than CSV, and Arrow's CSV reader can split that too.
"""

import select as sockets
from collections import Counter
from collections.abc import Generator, Sequence
from contextlib import closing, suppress

import pyarrow as pa
import pyarrow.csv

from lakeflow_cdc.model.errors import LakeflowError, TableError
from lakeflow_cdc.sources.postgres.client.connection import Connection, driver, sqlstate_of
from lakeflow_cdc.sources.postgres.schema.definition import PgColumn
from lakeflow_cdc.sources.postgres.schema.types import lake_type
from lakeflow_cdc.sources.postgres.values.convert import to_lake
from lakeflow_cdc.sources.postgres.values.escapes import unescaped
from lakeflow_cdc.sources.protocol import RowBlock

BLOCK_BYTES = 2 << 20
# TLS may hold bytes that the socket no longer shows, so no wait is for ever.
_WAIT_MILLISECONDS = 200
_INTEGERS = {"int": pa.int32(), "bigint": pa.int64()}
_NOT_UTF8 = ("22021", "22P05")
# Arrow drops a byte order mark from the start of its input. So each block begins with this row, which is skipped.
_FIRST_ROW = b"-\n"
_LINES = pyarrow.csv.ParseOptions(delimiter="\t", quote_char=False, ignore_empty_lines=False)


def read_blocks(connection: Connection, select: str, columns: Sequence[PgColumn]) -> Generator[RowBlock, None, None]:
    """Yield the rows of a query that selects these columns, a few MB at a time.

    Closing the generator early cancels the query, and with it any open transaction.
    """
    try:
        with closing(_Copy(connection)) as copy:
            copy.begin(f"COPY ({select}) TO STDOUT")
            while block := copy.next_block():
                counts = Counter[str]()
                yield RowBlock(to_lake(columns, _split(block, columns), counts), counts)
    except LakeflowError as error:
        if sqlstate_of(error) not in _NOT_UTF8:
            raise
        raise TableError(
            "It holds text that is not valid UTF-8, and cannot be converted to it. "
            "Repair that text in PostgreSQL, or exclude the table."
        ) from None


def _split(block: bytearray, columns: Sequence[PgColumn]) -> list[pa.Array]:
    """Return the text of each column. Integers are parsed at once, which spares a copy of their text."""
    kinds = {str(number): _INTEGERS.get(lake_type(column.type), pa.binary()) for number, column in enumerate(columns)}
    whole = pyarrow.csv.ReadOptions(use_threads=False, block_size=len(block) + 1, skip_rows=1, column_names=list(kinds))
    fields = pyarrow.csv.ConvertOptions(column_types=kinds, null_values=["\\N"], strings_can_be_null=True)
    try:
        rows = pyarrow.csv.read_csv(pa.BufferReader(pa.py_buffer(block)), whole, _LINES, fields)
    except pa.ArrowInvalid:  # Its message quotes the row, which a rule may hide.
        raise TableError("A row from PostgreSQL does not fit its columns. Run `resnapshot`.") from None
    [batch] = rows.combine_chunks().to_batches()
    return [unescaped(values) if values.type == pa.binary() else values for values in batch.columns]


class _Copy:
    """One COPY statement. It never waits inside libpq, where it would hold up the process's other threads."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._pgconn = connection, connection.pgconn
        self._has_rows = False

    def begin(self, statement: str) -> None:
        with self._connection.errors():
            self._pgconn.send_query(statement.encode())
            while self._pgconn.flush():
                self._receive(sockets.POLLOUT)
            self._take_results()

    def next_block(self) -> bytearray | None:
        """Return whole rows, after `_FIRST_ROW`, or None once the statement has succeeded."""
        block, next_row = bytearray(_FIRST_ROW), self._pgconn.get_copy_data
        with self._connection.errors():
            while self._has_rows and len(block) < BLOCK_BYTES:
                size, row = next_row(1)
                while size > 0:  # It ends with the bytes that have arrived.
                    block += row
                    size, row = next_row(1)
                if size:
                    self._take_results()
                else:
                    self._receive()
        return block if len(block) > len(_FIRST_ROW) else None

    def close(self) -> None:
        """Leave the connection ready for another statement, or else closed."""
        active = driver().pq.TransactionStatus.ACTIVE
        try:
            if self._pgconn.transaction_status == active:
                with suppress(LakeflowError):
                    self._connection.cancel()
                    while self.next_block():
                        pass
        finally:
            if self._pgconn.transaction_status == active:
                self._connection.close()

    def _take_results(self) -> None:
        """Read up to the first row, or to the statement's end. Raise its error if it has failed."""
        status, error = driver().pq.ExecStatus, None
        self._has_rows = False
        while not self._has_rows:
            try:
                while self._pgconn.is_busy():
                    self._receive()
            except driver().Error as lost:
                raise error or lost from None
            if (result := self._pgconn.get_result()) is None:
                break
            self._has_rows = result.status == status.COPY_OUT
            if result.status == status.FATAL_ERROR:
                error = error or driver().errors.error_from_result(result)
        if error:
            raise error

    def _receive(self, other_events: int = 0) -> None:
        poller = sockets.poll()
        poller.register(self._pgconn.socket, sockets.POLLIN | other_events)
        poller.poll(_WAIT_MILLISECONDS)
        self._pgconn.consume_input()
