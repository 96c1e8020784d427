"""The list of chunks that each data commit carries, so that a table's history shows which chunks have landed."""

from dataclasses import dataclass

from pydantic import TypeAdapter

from lakeflow_cdc.lake.protocol import Lake
from lakeflow_cdc.model.errors import OutdatedError
from lakeflow_cdc.model.state.chunks import CopiedChunk
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.model.stored import stored


@stored("chunks planned", token="tenure")
@dataclass(frozen=True)
class CommitMetadata:
    """What the snapshot job stores with one commit of a copy's rows."""

    chunks: list[CopiedChunk]
    # True for Spark's writer, which takes the metadata before it has read a row. Every watermark is then a position
    # from before the wave. With any later position as the high watermark, apply replays more and the chunks converge.
    planned: bool
    token: str = ""  # the fencing token of the job that made the commit

    def to_json(self) -> str:
        return _ADAPTER.dump_json(self).decode()


_ADAPTER = TypeAdapter(CommitMetadata)
LANDED_LATE = "A commit that seemed to have failed landed late, after its rows had been read again."


def committed_metadata(lake: Lake, copy: Copy, last_chunk_rows: int | None = None) -> list[CommitMetadata]:
    """Return the metadata of the copy's commits in chunk order. Raise OutdatedError if a chunk has landed twice."""
    table = lake.table(copy.chunk_table)
    commits = sorted(
        map(_ADAPTER.validate_json, table.commit_metadata_history()), key=lambda commit: commit.chunks[0].chunk.number
    )
    numbers = [copied.chunk.number for commit in commits for copied in commit.chunks]
    if len(numbers) == len(set(numbers)):
        return commits
    # A table that is read whole is read again if its commit had no rows, so its one chunk may be listed twice.
    may_be_reread = copy.schema.is_read_whole(copy.table.name) and all(commit.planned for commit in commits)
    if not may_be_reread:
        raise OutdatedError(LANDED_LATE)
    if last_chunk_rows is not None and lake.session().table(table.sql_name).count() != last_chunk_rows:
        raise OutdatedError(LANDED_LATE)
    return commits[:1]
