"""A table's copy, and the key ranges that it is read in."""

from dataclasses import dataclass
from datetime import datetime

from lakeflow_cdc.model.position import Position
from lakeflow_cdc.model.schema import OWN_PREFIX, TableSchema
from lakeflow_cdc.model.tables import SourceTable, TableName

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
class Succession:
    """How a copy relates to the earlier ones of its table."""

    reason: str | None = None
    replaces: tuple[str, ...] = ()  # the copies that may own the target. With any, this one is made in a staging table.
    recopies: tuple[datetime, ...] = ()  # when the last few began that no person asked for
    restarts: int = 0  # how many in a row were voided before their end


@dataclass(frozen=True)
class Copy:
    """One reading of a whole table."""

    table: SourceTable
    id: str  # also a property of the landed table, which shows that it is ours
    number: int  # 1 for the first; 0 for one that began empty, because `start` asked for no reading
    schema: TableSchema
    server: str  # whose log the watermarks belong to
    topic_offset: int  # no change that the copy needs lies before it
    estimated_chunks: int
    chunks: tuple[CopiedChunk, ...] = ()  # in key order, with no hole
    succession: Succession = Succession()
    began_at: datetime | None = None
    retention_seconds: int | None = None  # of the topic, then

    @property
    def staging(self) -> TableName | None:
        name = f"{OWN_PREFIX}_staging_{self.id.replace('-', '')}"
        return TableName(self.table.name.database, name) if self.succession.replaces else None

    @property
    def filled(self) -> TableName:
        """The table that its chunks go into."""
        return self.staging or self.table.name

    @property
    def owners(self) -> tuple[str, ...]:
        return (self.id, *self.succession.replaces)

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
