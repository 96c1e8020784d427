"""A table's copy, and the key ranges that it is read in."""

from dataclasses import dataclass

from lakeflow_cdc.model.position import Position
from lakeflow_cdc.model.schema import TableSchema
from lakeflow_cdc.model.tables import SourceTable

# One text for each part. Numbers are in decimal, times in ISO form and UTC, bytes in hex.
Key = tuple[str, ...]


@dataclass(frozen=True)
class Chunk:
    """The keys in `[start, end)`, in the order of the source's index. None is no limit."""

    number: int
    start: Key | None
    end: Key | None


@dataclass(frozen=True)
class CopiedChunk:
    chunk: Chunk
    rows: int
    low: Position
    high: Position
    # `high` if the changes between the watermarks were folded into the rows, else `low`.
    replay_after: Position


@dataclass(frozen=True)
class Copy:
    """One reading of a whole table."""

    table: SourceTable
    id: str  # also a property of the landed table, which shows that it is ours
    number: int  # 1 for the first
    schema: TableSchema
    server: str  # whose log the watermarks belong to
    topic_offset: int  # no change that the copy needs lies before it
    estimated_chunks: int
    chunks: tuple[CopiedChunk, ...] = ()  # in key order, with no hole

    @property
    def finished(self) -> bool:
        return bool(self.chunks) and self.chunks[-1].chunk.end is None

    @property
    def rows(self) -> int:
        return sum(copied.rows for copied in self.chunks)

    @property
    def replay_after(self) -> Position:
        return min(copied.replay_after for copied in self.chunks)

    @property
    def high(self) -> Position:
        return max(copied.high for copied in self.chunks)
