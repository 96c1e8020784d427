"""Keeps the headers of earlier batches for the tables that are slow or held back, so that none is read twice."""

from collections.abc import Iterable, Sequence

from lakeflow_cdc.apply.read.header_index import HeaderIndex, Message
from lakeflow_cdc.model.log.position import Position


def extended(index: HeaderIndex, arrived: Sequence[Message]) -> HeaderIndex:
    """If the offsets go back, the topic was made anew, and the earlier headers no longer describe it."""
    if arrived and index.messages and arrived[0].offset <= index.messages[-1].offset:
        return HeaderIndex(arrived)
    index.extend(arrived)
    return index


def trimmed(index: HeaderIndex, positions: Iterable[Position], max_headers: int) -> HeaderIndex:
    """Keeps what tables at those positions have yet to pass. A table that needs more than `most` reads them again."""
    count, beat = len(index.messages), index.last_heartbeat
    entries = map(index.entry, {*positions, *([beat.position] if beat else [])})
    first = min((entry for entry in entries if entry is not None and count - entry <= max_headers), default=count)
    # A new index costs what stays, so it waits until at least as much goes.
    return index.since(first) if first and (2 * first >= count or count > max_headers) else index
