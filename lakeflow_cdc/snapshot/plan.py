"""Pure functions that choose the copies of the next waves, and the sizes of chunks and waves."""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import chain, pairwise
from math import inf

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.model.names import SourceTable
from lakeflow_cdc.model.state.chunks import Chunk, Key
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.model.state.failures import Failures
from lakeflow_cdc.model.state.route_state import RouteStates
from lakeflow_cdc.snapshot.read.rate_limit import CHUNK_SECONDS
from lakeflow_cdc.sources.protocol import TableSize

CHUNK_BYTES = 64 << 20
_DEFAULT_MAX_READERS = 8
_CHUNKS_PER_READER = 16  # so that no reader is idle for long while the others finish
_DEFAULT_MIN_CHUNK_ROWS = 50_000
_FILES_IN_A_SHORT_WAVE = 80  # of one reader
_MAX_CHUNKS_PER_READER = 64  # in one wave
_SCANS_OF_A_LARGE_TARGET = 32
_MANY_CHUNKS, _FIRST_CHUNKS_PER_READER = 16, 4


Unfinished = Sequence[tuple[Copy, Failures | None]]


@dataclass(frozen=True)
class NextWaves:
    """A wave of one table that has failed, and then a wave of the other tables, so that neither kind waits long."""

    apart: Copy | None = None
    is_suspect: bool = False  # whether `apart` may have killed the job
    together: Sequence[Copy] = ()
    retry_at: datetime | None = None  # the earliest retry of a table that is failing but not yet stopped

    @property
    def has_work(self) -> bool:
        return bool(self.apart or self.together)


def unfinished(route_states: RouteStates) -> Unfinished:
    """Return the active copies that still have chunks to read, each with its failures."""
    return [
        (state.copy, state.failures)
        for state in route_states.values()
        if state.is_active and state.copy and not state.copy.finished
    ]


def next_waves(copies: Unfinished, now: datetime, tried: Collection[str]) -> NextWaves:
    """Choose the copies of the next waves.

    A stopped table holds up no other table. Once its copy's id is in `tried`, it does not keep the job from ending
    either.
    """
    failing = {copy.id: failures for copy, failures in copies if failures}
    unstopped = [copy for copy, failures in copies if not (failures and failures.is_stopped)]
    stopped = [
        copy for copy, failures in copies if failures and failures.is_stopped and (unstopped or copy.id not in tried)
    ]
    due = [copy for copy in ready(unstopped) + stopped if copy.id not in failing or failing[copy.id].is_due(now)]
    apart = {copy.id for copy, failures in copies if failures and (failures.errors or failures.is_suspect)}
    first = min(
        (copy for copy in due if copy.id in apart), key=lambda copy: failing[copy.id].retry_at or now, default=None
    )
    times = (
        failures.awaited_retry for failures in failing.values() if failures.awaited_retry and not failures.is_due(now)
    )
    return NextWaves(
        first,
        first is not None and failing[first.id].is_suspect,
        [copy for copy in due if copy.id not in apart],
        min(times, default=None),
    )


def ready(copies: Sequence[Copy]) -> list[Copy]:
    """Return the copies that may be read now, smallest first.

    A table that cascades pass through is copied before its children, since it must be live where they start to catch
    up.
    """

    def cascades_through(copy: Copy) -> set[SourceTable]:
        return {SourceTable(copy.table.source, key.table) for key in copy.schema.foreign_keys} - {copy.table}

    depths = {copy.table: len(cascades_through(copy)) for copy in copies}
    free = (
        copy for copy in copies if all(depths.get(table, inf) >= depths[copy.table] for table in cascades_through(copy))
    )
    return sorted(free, key=lambda copy: (copy.estimated_chunks, copy.route))


def rows_per_chunk(config: PipelineConfig, size: TableSize) -> int:
    """Return the chunk size that fits the settings, memory and the rate limit, and gives each reader many chunks."""
    readers = readers_of(config)
    share = share_of_rate(config, readers)
    paced = share * CHUNK_SECONDS if share else inf
    balanced = max(size.rows // (readers * _CHUNKS_PER_READER), _DEFAULT_MIN_CHUNK_ROWS)
    return max(1, int(min(config.snapshot.chunk_rows, CHUNK_BYTES // max(size.row_bytes, 1), paced, balanced)))


def share_of_rate(config: PipelineConfig, readers: int) -> float | None:
    """Return how many rows a second each of that many readers may read, or None if there is no limit."""
    limit = config.snapshot.max_rows_per_second
    return limit / readers if limit else None


def resume_key(copy: Copy) -> Key | None:
    return copy.chunks[-1].chunk.end if copy.chunks else None


def remaining_chunks(copy: Copy, boundaries: Iterable[Key]) -> Iterator[Chunk]:
    """Yield the copy's unread chunks. Both outer ends are open, so a key that is inserted later is in some chunk."""
    limits = chain([resume_key(copy)], boundaries, [None])
    return (Chunk(number, start, end) for number, (start, end) in enumerate(pairwise(limits), len(copy.chunks)))


def chunks_per_reader(previous: int, seconds: float, files_per_reader: float = 0) -> int:
    """Return the next wave's size. Waves aim at 10 s, which hides a commit's cost and loses little in a crash.

    A reader may write a file for each partition in each wave. With many files, a wave may take up to two minutes.
    """
    stretch = min(max(files_per_reader / _FILES_IN_A_SHORT_WAVE, 1), 12)
    return max(1, min(round(previous * stretch * min(10 / max(seconds, 0.1), 4)), _MAX_CHUNKS_PER_READER))


def before_large_table(copies: Sequence[Copy], chunks_per_reader: int) -> tuple[Sequence[Copy], int]:
    """Return the next wave's copies and size. A size that has grown on small tables is too much for a large one.

    So the small tables end first, and the first large one begins with a short wave, which shows its speed.
    """
    large = [copy for copy in copies if copy.estimated_chunks > _MANY_CHUNKS]
    if chunks_per_reader <= _FIRST_CHUNKS_PER_READER or not large or any(copy.chunks for copy in large):
        return copies, chunks_per_reader
    small = [copy for copy in copies if copy.estimated_chunks <= _MANY_CHUNKS]
    return (small, chunks_per_reader) if small else (large, _FIRST_CHUNKS_PER_READER)


def chunks_to_compare(copy: Copy, readers: int) -> int:
    """Return the size of a comparing copy's next wave. Each wave may scan the whole target, so they grow quickly.

    The executors' disks hold a wave, and a crash loses one, so they stop growing at a share of the table.
    """
    largest = max(readers * _MAX_CHUNKS_PER_READER, copy.estimated_chunks // _SCANS_OF_A_LARGE_TARGET)
    return min(max(readers, 3 * len(copy.chunks)), largest)


def readers_of(config: PipelineConfig, beside_merges: bool = False) -> int:
    """Return how many chunks are read at the same time."""
    cores = (os.cpu_count() or 1) if config.spark.is_local else _DEFAULT_MAX_READERS
    cores = max(cores - beside_merges, 1)  # a MERGE needs a free task slot many times over
    limits = [source.max_readers for source in config.sources.values() if source.max_readers]
    return min([config.snapshot.parallelism or min(cores, _DEFAULT_MAX_READERS), *limits])
