"""Maps the WAL's byte addresses, its LSNs, to positions.

A transaction's position is the LSN at which its commit record starts. Records start and end at multiples of 8, and
are at least 24 bytes long. So the position of a boundary between two records can be any of the seven numbers before
it. It is the first of them. That leaves the others for the DDL which capture notices there, and which has no LSN.
"""

from datetime import UTC, datetime

from lakeflow_cdc.model.log.position import MAJORS_PER_EPOCH, Epoch, Position
from lakeflow_cdc.sources.postgres.client.connection import Connection

_ALIGNMENT, _HALF = 8, 32
_PAGE_HEADER_BYTES, _SEGMENT_HEADER_BYTES = 24, 40
_END = (
    "SELECT clock_timestamp(), pg_current_wal_insert_lsn()::text, current_setting('wal_block_size')::int, "
    "pg_size_bytes(current_setting('wal_segment_size'))"
)


def parse(text: str) -> int:
    high, low = text.split("/")
    return int(high, 16) << _HALF | int(low, 16)


def printed(lsn: int) -> str:
    return f"{lsn >> _HALF:X}/{lsn % (1 << _HALF):X}"


def first_major(epoch: Epoch | None) -> int:
    return epoch.number * MAJORS_PER_EPOCH if epoch else 0


def position_at(lsn: int, epoch: Epoch | None) -> Position:
    return Position(first_major(epoch) + (lsn >> _HALF), lsn % (1 << _HALF))


def lsn_of(position: Position) -> int:
    return position.major % MAJORS_PER_EPOCH << _HALF | position.minor


def boundary(lsn: int) -> int:
    """Return the number that stands for the boundary at the start or the end of a record."""
    return aligned(lsn) - _ALIGNMENT + 1


def aligned(lsn: int) -> int:
    """Return the LSN of the boundary that the number stands for. A new slot's position is such an LSN itself."""
    return -(-lsn // _ALIGNMENT) * _ALIGNMENT


def without_header(insert_lsn: int, page_bytes: int, segment_bytes: int) -> int:
    """Return where the last record ends. At the start of a page, the insert position lies past the page's header."""
    if insert_lsn % segment_bytes == _SEGMENT_HEADER_BYTES:
        return insert_lsn - _SEGMENT_HEADER_BYTES
    return insert_lsn - _PAGE_HEADER_BYTES if insert_lsn % page_bytes == _PAGE_HEADER_BYTES else insert_lsn


def wal_end(connection: Connection) -> tuple[datetime, int]:
    """Return the server's time, and an LSN that lies after every commit that is visible at that time.

    It is the insert position, since an asynchronous commit is visible before it has been written.
    """
    [(now, text, page_bytes, segment_bytes)] = connection.query(_END)
    return now.astimezone(UTC), without_header(parse(text), page_bytes, segment_bytes)
