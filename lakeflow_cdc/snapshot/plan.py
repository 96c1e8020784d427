"""Which chunks come next."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise

from lakeflow_cdc.model.chunks import Chunk, Copy, Key
from lakeflow_cdc.sources.protocol import TableSize

CHUNK_BYTES = 64 << 20


def in_rounds(copies: Sequence[Copy]) -> list[list[Copy]]:
    """A table that cascades pass through is copied before its children: it must be live where they catch up from."""

    def depth(copy: Copy) -> int:
        return len({key.table for key in copy.schema.foreign_keys} - {copy.table.name})

    return [[copy for copy in copies if depth(copy) == level] for level in sorted(set(map(depth, copies)))]


def rows_per_chunk(wanted: int, size: TableSize) -> int:
    return max(1, min(wanted, CHUNK_BYTES // max(size.row_bytes, 1)))


def resume_key(copy: Copy) -> Key | None:
    return copy.chunks[-1].chunk.end if copy.chunks else None


def remaining_chunks(copy: Copy, cuts: Iterable[Key]) -> Iterator[Chunk]:
    """Both outer ends are open, so that a key inserted later always belongs to some chunk."""
    limits = chain([resume_key(copy)], cuts, [None])
    return (Chunk(number, start, end) for number, (start, end) in enumerate(pairwise(limits), len(copy.chunks)))


def chunks_per_reader(previous: int, seconds: float) -> int:
    """Waves aim at 10 s: long enough to hide the cost of their commits, and little to lose in a crash."""
    return max(1, min(round(previous * 10 / max(seconds, 0.1)), previous * 4, 64))
