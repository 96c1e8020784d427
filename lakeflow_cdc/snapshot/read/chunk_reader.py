"""Reads one chunk between two watermarks."""

import random
import time
from collections import Counter
from collections.abc import Iterator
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
from lakeflow_cdc.snapshot.read.backfill import fold, read_window
from lakeflow_cdc.snapshot.read.rate_limit import Pace
from lakeflow_cdc.sources.protocol import TableReader, TableSession, TableSource

# A chunk that has grown past this since it was planned is written as it comes, and left for the stream to mend.
HELD_BYTES = 256 << 20
_VISIBILITY_TRIES = 12
QUIET_SECONDS = 120
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 0.5


@dataclass(frozen=True)
class ChunkTask:
    route: Route
    schema: TableSchema
    chunk: Chunk
    mask: Mask = Mask()
    rows_per_second: float | None = None
    key_order: str | None = None  # in which the chunk was cut

    @property
    def table(self) -> SourceTable:
        return self.route.table


class ChunkReader:
    """Go through `rows`. After the last, `copied` has the watermarks of just those rows."""

    copied: CopiedChunk

    def __init__(
        self, source: TableSource, task: ChunkTask, backfill: bool, reader: int | None, key: SecretStr
    ) -> None:
        self._masker = Masker(key, source.decode)
        self._source, self._task, self._backfill, self._reader = source, task, backfill, reader
        self._pace = Pace(task.rows_per_second)
        self.zero_dates: Counter[str] = Counter()

    def rows(self) -> Iterator[pa.Table]:
        task = self._task
        names, landed = [column.name for column in task.schema.columns], as_landed(task.schema, task.mask)
        for rows in self._whole() if task.schema.is_read_whole(task.table.name) else self._range():
            masked = self._masker.masked(rows, task.mask, names)
            require_room(masked, task.schema)
            yield padded(masked, landed).select([column.name for column in landed.landed_columns])
        self._pace.settle()

    def _range(self) -> Iterator[pa.Table]:
        task = self._task
        with self._source.connect() as session:
            low = _low_watermark(self._source, session)
            table = self._table(session)
            coming = self._pace.of(table.read(task.chunk, self.zero_dates))
            held, whole = _hold(coming, task.schema)
            time_read, high = (session.now(), session.position()) if whole else (None, None)
            folded = self._fold(held, table, low, high) if high else None
            replay_after, count = high if high and folded is not None else low, 0
            for rows in chain([held if folded is None else folded], coming):
                count += rows.num_rows
                yield _landed(rows, replay_after)
            time_read, high = time_read or session.now(), high or session.position()
            self.copied = CopiedChunk(task.chunk, count, low, high, replay_after, time_read)

    def _whole(self) -> Iterator[pa.Table]:
        """No change can be replayed over these rows, so none may lie between the watermarks."""
        task = self._task
        for _ in _tries(QUIET_SECONDS):
            self.zero_dates.clear()
            with self._source.connect() as session:
                low = _low_watermark(self._source, session)
                session.begin_snapshot()
                time_read, high = session.now(), session.position()
                table = self._table(session)
                if not table.is_transactional or self._is_quiet(low, high):
                    coming = self._pace.of(table.read(task.chunk, self.zero_dates))
                    first = next(coming, arrow_schema(task.schema.columns).empty_table())
                    if not table.is_transactional:  # only the start of the read has fixed its moment
                        with self._source.connect() as other:
                            high = other.position()
                        if not self._is_quiet(low, high):
                            continue
                    count = 0
                    for rows in chain([first], coming):
                        count += rows.num_rows
                        yield _landed(rows, high)
                    self.copied = CopiedChunk(task.chunk, count, low, high, high, time_read)
                    return
        raise TableError(
            f"It must be read at a moment when nothing writes to it, and none came in {QUIET_SECONDS} s. "
            "Pause its writers for a second. If it has no key, add one, or name one with a rule's `key`."
        )

    def _is_quiet(self, low: Position, high: Position) -> bool:
        task = self._task
        return low == high or read_window(self._source, task.table.name, task.schema, low, high, self._reader) == []

    def _table(self, session: TableSession) -> TableReader:
        """Described after the low watermark: DDL before that shows here, and DDL after it shows in the log."""
        table = described(session, self._task.table.name, self._task.schema)
        if self._task.key_order not in (None, table.key_order):
            raise OutdatedError("The order of its key changed during its copy.")
        table.require_visible()
        return table

    def _fold(self, rows: pa.Table, table: TableReader, low: Position, high: Position) -> pa.Table | None:
        if low == high or not self._backfill:
            return None
        window = read_window(self._source, self._task.table.name, table.schema, low, high, self._reader)
        if window is None:
            return None
        return fold(rows, stacked(window), self._task.chunk, table, self._source.decode) if window else rows


def _tries(seconds: float) -> Iterator[None]:
    """Each costs the source connections and a read of its log, so the pauses between them grow."""
    deadline, pause = time.monotonic() + seconds, _FIRST_PAUSE_SECONDS
    while time.monotonic() < deadline:
        yield
        # At random, so that the tries do not fall in step with a regular writer.
        time.sleep(pause * random.uniform(0.5, 1))
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


def described(session: TableSession, name: TableName, schema: TableSchema) -> TableReader:
    table = session.table(name)
    if table.schema != schema:
        raise OutdatedError("Its columns, its key or its cascades changed during its copy.")
    return table


def _low_watermark(source: TableSource, session: TableSession) -> Position:
    for _ in range(_VISIBILITY_TRIES):
        low = session.position()
        if session.wait_until_visible():
            return low
    raise TransientError(
        "The source's logged commits did not become visible, so no chunk can be read safely. "
        + source.visibility_advice
    )


def _hold(coming: Iterator[pa.Table], schema: TableSchema) -> tuple[pa.Table, bool]:
    """The first rows, and whether they are all."""
    held, size = [arrow_schema(schema.columns).empty_table()], 0
    for rows in coming:
        held.append(rows)
        size += rows.nbytes
        if size > HELD_BYTES:
            break
    return stacked(held), size <= HELD_BYTES


def _landed(rows: pa.Table, position: Position) -> pa.Table:
    rows = rows.append_column(POSITION, pa.repeat(position.sortable, rows.num_rows))
    rows = rows.append_column(OP, pa.repeat(READ, rows.num_rows))
    return rows.append_column(COMMITTED_AT, pa.nulls(rows.num_rows, arrow_type("timestamp")))
