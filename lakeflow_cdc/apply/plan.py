"""Decides, from headers alone, which messages a table merges next and where that leaves it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lakeflow_cdc.model.bounds import Bounds, widest
from lakeflow_cdc.model.chunks import Copy
from lakeflow_cdc.model.position import Position
from lakeflow_cdc.model.state import Applied
from lakeflow_cdc.topic.messages import GapHeader, Header, Heartbeat, RowsHeader, carried_since

_MISSING = (
    "Kafka lacks changes that it needs: they expired, the binlog was purged before capture read it, "
    "or capture was not carrying the table."
)


@dataclass(frozen=True)
class Message:
    offset: int
    header: Header


@dataclass(frozen=True)
class Merge:
    offsets: tuple[int, ...]  # of the messages that hold its rows
    bytes: int
    bounds: Bounds


@dataclass(frozen=True)
class Step:
    copy: Copy
    before: Applied
    after: Applied
    merge: Merge | None = None


def entry(messages: Sequence[Message], position: Position) -> int | None:
    """The index of the last message from which on the topic holds every change after `position`."""
    for index in reversed(range(len(messages))):
        header = messages[index].header
        if (header.index == 0 and header.after <= position) or (
            isinstance(header, Heartbeat) and header.position <= position
        ):
            return index
    return None


def next_step(copy: Copy, applied: Applied, messages: Sequence[Message], max_bytes: int) -> Step | None:
    """`messages` are consecutive, and reach as far back as the topic has any for this table.

    A step ends at a heartbeat, so it never holds part of a transaction. None if there is nothing to do.
    """
    start = entry(messages, applied.position)
    if start is None:
        return Step(copy, applied, replace(applied, stopped=_MISSING))
    step: Step | None = None
    reached, index = applied.position, messages[start].header.index
    wanted: list[tuple[int, RowsHeader]] = []
    size, end, whole = 0, None, 0
    for message in messages[start:]:
        header = message.header
        if fault := _fault(header, copy, reached, index):
            # What came before the fault is applied first. The next step starts at it, and stops the table.
            step = None if whole else Step(copy, applied, replace(applied, stopped=fault))
            break
        index = 0 if isinstance(header, Heartbeat) else index + 1
        if isinstance(header, RowsHeader) and header.table == copy.table.name and header.last >= applied.position:
            wanted.append((message.offset, header))
            size += header.bytes
        elif isinstance(header, Heartbeat):
            reached = max(reached, header.position)
            # A MERGE may have been committed just before a crash. Ending earlier would take its rows back in time.
            if header.position >= (applied.merging_to or applied.position):
                if whole and size > max_bytes:
                    break
                end, whole = (message.offset, header), len(wanted)
    if step or end is None:
        return step
    return _step_to(copy, applied, *end, wanted[:whole])


def _step_to(
    copy: Copy, applied: Applied, offset: int, end: Heartbeat, rows: Sequence[tuple[int, RowsHeader]]
) -> Step | None:
    through = max(end.complete_through, applied.complete_through or end.complete_through)
    after = Applied(copy.id, end.position, offset, through)
    if not rows:
        return None if after == applied else Step(copy, applied, after)
    offsets, headers = zip(*rows, strict=True)
    merge = Merge(offsets, sum(header.bytes for header in headers), widest(header.bounds for header in headers))
    return Step(copy, applied, after, merge)


def _fault(header: Header, copy: Copy, reached: Position, index: int) -> str | None:
    """Why the table, which has every change before `reached`, cannot pass this message."""
    name = copy.table.name
    if header.after > reached or header.index != index:
        return _MISSING
    if isinstance(header, GapHeader):
        return header.gap.reason if header.gap.position >= reached and header.gap.touches(name) else None
    if isinstance(header, RowsHeader):
        differs = header.table == name and header.last >= reached and header.fingerprint != copy.schema.fingerprint
        return "Its columns or its key are no longer those that were copied." if differs else None
    if header.server != copy.server:
        return "Its changes now come from another server than its copy did."
    if header.position > reached:
        since = carried_since(header.carried, name)
        return _MISSING if since is None or since > reached else None
    return None
