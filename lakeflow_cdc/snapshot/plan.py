"""Which chunks come next."""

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
_MOST_READERS_UNASKED = 8
_CHUNKS_PER_READER = 16  # so that none stands idle for long while the others finish
_FEWEST_ROWS_UNASKED = 50_000


Unfinished = Sequence[tuple[Copy, Failures | None]]


@dataclass(frozen=True)
class Turn:
    """A wave of one table that has failed, and then a wave of the others. So neither kind keeps the other waiting."""

    apart: Copy | None = None
    is_suspect: bool = False  # whether that one may have killed the job
    together: Sequence[Copy] = ()
    retry_at: datetime | None = None  # the first of those that are failing and not yet stopped

    @property
    def has_work(self) -> bool:
        return bool(self.apart or self.together)


def unfinished(route_states: RouteStates) -> Unfinished:
    return [
        (one.copy, one.failures)
        for one in route_states.values()
        if one.is_active and one.copy and not one.copy.finished
    ]


def next_turn(copies: Unfinished, now: datetime, tried: Collection[str]) -> Turn:
    """A stopped table holds up no other. If it is among `tried`, it does not keep the job from ending either."""
    failing = {copy.id: one for copy, one in copies if one}
    hopeful = [copy for copy, one in copies if not (one and one.is_stopped)]
    stopped = [copy for copy, one in copies if one and one.is_stopped and (hopeful or copy.id not in tried)]
    due = [copy for copy in ready(hopeful) + stopped if copy.id not in failing or failing[copy.id].is_due(now)]
    apart = {copy.id for copy, one in copies if one and (one.errors or one.is_suspect)}
    first = min(
        (copy for copy in due if copy.id in apart), key=lambda copy: failing[copy.id].retry_at or now, default=None
    )
    times = (one.awaited_retry for one in failing.values() if one.awaited_retry and not one.is_due(now))
    return Turn(
        first,
        first is not None and failing[first.id].is_suspect,
        [copy for copy in due if copy.id not in apart],
        min(times, default=None),
    )


def ready(copies: Sequence[Copy]) -> list[Copy]:
    """Small ones first. A table that cascades pass through must be live where its children catch up from."""

    def passed(copy: Copy) -> set[SourceTable]:
        return {SourceTable(copy.table.source, key.table) for key in copy.schema.foreign_keys} - {copy.table}

    depths = {copy.table: len(passed(copy)) for copy in copies}
    free = (copy for copy in copies if all(depths.get(one, inf) >= depths[copy.table] for one in passed(copy)))
    return sorted(free, key=lambda copy: (copy.estimated_chunks, copy.route))


def rows_per_chunk(config: PipelineConfig, size: TableSize) -> int:
    readers = readers_of(config)
    share = share_of_rate(config, readers)
    paced = share * CHUNK_SECONDS if share else inf
    spread = max(size.rows // (readers * _CHUNKS_PER_READER), _FEWEST_ROWS_UNASKED)
    return max(1, int(min(config.snapshot.chunk_rows, CHUNK_BYTES // max(size.row_bytes, 1), paced, spread)))


def share_of_rate(config: PipelineConfig, readers: int) -> float | None:
    """The rows a second that each of that many readers may take."""
    limit = config.snapshot.max_rows_per_second
    return limit / readers if limit else None


def resume_key(copy: Copy) -> Key | None:
    return copy.chunks[-1].chunk.end if copy.chunks else None


def remaining_chunks(copy: Copy, boundaries: Iterable[Key]) -> Iterator[Chunk]:
    """Both outer ends are open, so that a key inserted later always belongs to some chunk."""
    limits = chain([resume_key(copy)], boundaries, [None])
    return (Chunk(number, start, end) for number, (start, end) in enumerate(pairwise(limits), len(copy.chunks)))


def chunks_per_reader(previous: int, seconds: float) -> int:
    """Waves aim at 10 s: long enough to hide the cost of their commits, and little to lose in a crash."""
    return max(1, min(round(previous * 10 / max(seconds, 0.1)), previous * 4, 64))


def readers_of(config: PipelineConfig, beside_merges: bool = False) -> int:
    cores = (os.cpu_count() or 1) if config.spark.is_local else _MOST_READERS_UNASKED
    cores = max(cores - beside_merges, 1)  # a MERGE needs a free task slot many times over
    limits = [source.most_readers for source in config.sources.values() if source.most_readers]
    return min([config.snapshot.parallelism or min(cores, _MOST_READERS_UNASKED), *limits])
