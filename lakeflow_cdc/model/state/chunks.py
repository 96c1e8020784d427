"""The key ranges in which a table is copied."""

from dataclasses import dataclass, field
from datetime import datetime

from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.model.stored import stored

# One text for each part. Numbers are in decimal, times in ISO form and UTC, bytes in hex.
Key = tuple[str, ...]


@stored("number start end")
@dataclass(frozen=True)
class Chunk:
    """The keys in `[start, end)`, in the order of the source's index. None is no limit."""

    number: int
    start: Key | None
    end: Key | None


@stored("chunk rows low high replay_after read_at")
@dataclass(frozen=True)
class CopiedChunk:
    """A chunk that has been read, with its number of rows and its watermarks."""

    chunk: Chunk
    rows: int
    low: Position
    high: Position
    # Apply replays the changes after this position. It is `high` if the rows were backfilled, and otherwise `low`.
    replay_after: Position
    read_at: datetime | None = field(default=None, compare=False)  # the source's time at `high`
