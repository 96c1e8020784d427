"""Reads one chunk between two watermarks."""

import random
import time
from collections import Counter
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from itertools import chain

import pyarrow as pa
from pydantic import SecretStr

from lakeflow_cdc.model.errors import OutdatedError, TableError, TransientError
from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.model.log.segment import READ
from lakeflow_cdc.model.names import Route, SourceTable, TableName
from lakeflow_cdc.model.rules.masks import Mask
from lakeflow_cdc.model.schema.table import COMMITTED_AT, OP, POSITION, TableSchema, arrow_schema, arrow_type
from lakeflow_cdc.model.schema.text_columns import as_landed, padded, require_room, stacked
from lakeflow_cdc.model.state.chunks import Chunk, CopiedChunk
from lakeflow_cdc.rules.masking import Masker
from lakeflow_cdc.snapshot.read.backfill import backfill_rows, read_window
from lakeflow_cdc.snapshot.read.rate_limit import Pace
from lakeflow_cdc.sources.protocol import RereadableSource, RowBlock, TableReader, TableSession, TableSource

# A chunk that has grown past this since it was planned is written as it arrives, with no backfill.
MAX_BUFFERED_BYTES = 256 << 20
_VISIBILITY_TRIES = 12
QUIET_SECONDS = 120
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 0.5


@dataclass(frozen=True)
class ChunkTask:
    """All that a Spark task needs to know about the chunk that it reads."""

    route: Route
    schema: TableSchema
    chunk: Chunk
    mask: Mask = Mask()
    rows_per_second: float | None = None
    key_order: str | None = None  # the order of keys in which the chunk's boundaries were chosen
    captured_to: Position | None = None  # a checkpoint of capture, from no earlier than the copy's `topic_offset`

    @property
    def table(self) -> SourceTable:
        return self.route.table


@dataclass(frozen=True)
class ChunkReport:
    """What is known about a chunk once its last row has been read."""

    copied: CopiedChunk
    zero_dates: dict[str, int]  # by column, how many values became NULL


class ChunkReader:
    """Reads one chunk, masked and in the columns that it lands with. `_read_range` is the usual algorithm."""

    def __init__(
        self, source: TableSource, task: ChunkTask, backfill: bool, reader: int | None, key: SecretStr
    ) -> None:
        """`reader` is the number that `changes_between` takes. `key` is the secret for hashed columns."""
        self._masker = Masker(key, source.decode)
        self._source, self._task, self._backfill, self._reader = source, task, backfill, reader
        self._pace = Pace(task.rows_per_second)

    def read(self) -> Iterator[pa.Table | ChunkReport]:
        """Yield at least one block of rows, and then one report with the watermarks of exactly those rows."""
        return self._read(self._task.schema.is_read_whole(self._task.table.name))

    def rows(self) -> Iterator[pa.Table]:
        """Yield only the rows, for a caller that needs no watermarks. So the server is asked for no exact position."""
        is_whole = self._task.schema.is_read_whole(self._task.table.name) and isinstance(self._source, RereadableSource)
        return (item for item in self._read(is_whole) if not isinstance(item, ChunkReport))

    def _read(self, is_whole: bool) -> Iterator[pa.Table | ChunkReport]:
        task = self._task
        names, landed = [column.name for column in task.schema.columns], as_landed(task.schema, task.mask)
        for item in self._read_whole() if is_whole else self._read_range():
            if isinstance(item, ChunkReport):
                self._pace.settle()
                yield item
            else:
                masked = self._masker.masked(item, task.mask, names)
                require_room(masked, task.schema)
                yield padded(masked, landed).select([column.name for column in landed.landed_columns])

    def _read_range(self) -> Iterator[pa.Table | ChunkReport]:
        """Take the low watermark, select the rows, take the high watermark, and backfill the changes in between."""
        task, zero_dates = self._task, Counter[str]()
        with self._source.connect() as session:
            low = self._low_watermark(session)
            table = self._table(session)
            blocks = self._pace.of(table.read(task.chunk))
            buffered, is_complete = _buffer(blocks, task.schema)
            read_at, high = (session.now(), session.position()) if is_complete else (None, None)
            backfilled = self._backfilled(buffered.rows, table, low, high) if high else None
            replay_after, count = high if high and backfilled is not None else low, 0
            first = buffered if backfilled is None else RowBlock(backfilled, buffered.zero_dates)
            for block in chain([first], blocks):
                count += block.rows.num_rows
                zero_dates += block.zero_dates
                yield _with_cdc_columns(block.rows, replay_after)
            read_at, high = read_at or session.now(), high or session.position()
        yield ChunkReport(CopiedChunk(task.chunk, count, low, high, replay_after, read_at), dict(zero_dates))

    def _read_whole(self) -> Iterator[pa.Table | ChunkReport]:
        """Read a table over whose rows no change can be replayed. No change to it may lie between the watermarks."""
        for _ in _tries(QUIET_SECONDS):
            if report := (yield from self._read_whole_if_quiet()):
                yield report
                return
        raise TableError(
            f"It must be read at a moment when nothing writes to it, and none came in {QUIET_SECONDS} s. "
            "Pause its writers for a second. If it has no key, add one, or name one with a rule's `key`."
        )

    def _read_whole_if_quiet(self) -> Generator[pa.Table, None, ChunkReport | None]:
        """Yield the rows and return the report. If the table changed between the watermarks, do neither."""
        task, zero_dates = self._task, Counter[str]()
        with self._source.connect() as session:
            low, exact = self._low_watermark(session), session.begin_snapshot()
            read_at, low, high = session.now(), exact or low, exact or session.position()
            table = self._table(session)
            if table.is_transactional and not self._is_quiet(low, high):
                return None
            blocks = self._pace.of(table.read(task.chunk))
            first = next(blocks, _empty_block(task.schema))
            if not table.is_transactional:  # what such a table shows is fixed only when the SELECT starts
                with self._source.connect() as second_session:
                    high = second_session.position()
                if not self._is_quiet(low, high):
                    return None
            count = 0
            for block in chain([first], blocks):
                count += block.rows.num_rows
                zero_dates += block.zero_dates
                yield _with_cdc_columns(block.rows, high)
        return ChunkReport(CopiedChunk(task.chunk, count, low, high, high, read_at), dict(zero_dates))

    def _low_watermark(self, session: TableSession) -> Position:
        """Return a position of the log, once every commit before that position is visible to readers."""
        for _ in range(_VISIBILITY_TRIES):
            low = session.low_watermark(self._task.captured_to)
            if session.wait_until_visible():
                return low
        raise TransientError(
            "The source's logged commits did not become visible, so no chunk can be read safely. "
            + self._source.visibility_advice
        )

    def _is_quiet(self, low: Position, high: Position) -> bool:
        """Return whether the log shows that the table did not change between the two positions."""
        task = self._task
        return low == high or read_window(self._source, task.table.name, task.schema, low, high, self._reader) == []

    def _table(self, session: TableSession) -> TableReader:
        """Describe the table. Call this after the low watermark: earlier DDL shows here, and later DDL in the log."""
        table = unchanged_table(session, self._task.table.name, self._task.schema)
        if self._task.key_order not in (None, table.key_order):
            raise OutdatedError("The order of its key changed during its copy.")
        table.require_visible()
        return table

    def _backfilled(self, rows: pa.Table, table: TableReader, low: Position, high: Position) -> pa.Table | None:
        """Return the rows as of `high`, or None if the backfill is skipped."""
        if low == high or not self._backfill:
            return None
        window = read_window(self._source, self._task.table.name, table.schema, low, high, self._reader)
        if window is None:
            return None
        return backfill_rows(rows, stacked(window), self._task.chunk, table, self._source.decode) if window else rows


def _tries(seconds: float) -> Iterator[None]:
    """Yield once for each try. A try costs connections and a read of the log, so the pauses between tries grow."""
    deadline, pause = time.monotonic() + seconds, _FIRST_PAUSE_SECONDS
    while time.monotonic() < deadline:
        yield
        # At random, so that the tries do not fall in step with a regular writer.
        time.sleep(pause * random.uniform(0.5, 1))
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


def unchanged_table(session: TableSession, name: TableName, schema: TableSchema) -> TableReader:
    """Return a reader of the table, or raise OutdatedError if the table no longer has that schema."""
    table = session.table(name)
    if table.schema != schema:
        raise OutdatedError("Its columns, its key or its cascades changed during its copy.")
    return table


def _empty_block(schema: TableSchema) -> RowBlock:
    return RowBlock(arrow_schema(schema.columns).empty_table(), Counter())


def _buffer(blocks: Iterator[RowBlock], schema: TableSchema) -> tuple[RowBlock, bool]:
    """Return the first rows, up to the size limit, and whether they are all of the rows."""
    buffered, size = [_empty_block(schema)], 0
    for block in blocks:
        buffered.append(block)
        size += block.rows.nbytes
        if size > MAX_BUFFERED_BYTES:
            break
    zero_dates = sum((block.zero_dates for block in buffered), Counter[str]())
    return RowBlock(stacked(block.rows for block in buffered), zero_dates), size <= MAX_BUFFERED_BYTES


def _with_cdc_columns(rows: pa.Table, position: Position) -> pa.Table:
    rows = rows.append_column(POSITION, pa.repeat(position.sortable, rows.num_rows))
    rows = rows.append_column(OP, pa.repeat(READ, rows.num_rows))
    return rows.append_column(COMMITTED_AT, pa.nulls(rows.num_rows, arrow_type("timestamp")))
