"""Keeps the headers of earlier batches for the tables that are slow or paced, so that no header is read twice."""

from collections.abc import Iterable, Sequence

from lakeflow_cdc.apply.read.header_index import HeaderIndex, Message
from lakeflow_cdc.model.log.position import Position


def extended(index: HeaderIndex, arrived: Sequence[Message]) -> HeaderIndex:
    """Return the index with the new messages added.

    If the offsets go back, the topic has been created again, and the earlier headers are dropped.
    """
    if arrived and index.messages and arrived[0].offset <= index.messages[-1].offset:
        return HeaderIndex(arrived)
    index.extend(arrived)
    return index


def trimmed(index: HeaderIndex, positions: Iterable[Position], max_headers: int) -> HeaderIndex:
    """Return an index of the headers that tables at those positions have yet to pass.

    A table that needs more than `max_headers` reads its headers from Kafka again.
    """
    count, beat = len(index.messages), index.last_heartbeat
    entries = map(index.entry, {*positions, *([beat.position] if beat else [])})
    first = min((entry for entry in entries if entry is not None and count - entry <= max_headers), default=count)
    # Building a new index costs as much as the headers that stay, so wait until at least as many can go.
    return index.since(first) if first and (2 * first >= count or count > max_headers) else index
