"""Decides, from headers alone, what a table does next and where that leaves it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from lakeflow_cdc.apply.lineage import Lineage, Span
from lakeflow_cdc.model.alterations import Alteration
from lakeflow_cdc.model.bounds import Bounds, widest
from lakeflow_cdc.model.cascades import Cause
from lakeflow_cdc.model.changes import Gap
from lakeflow_cdc.model.chunks import Copy
from lakeflow_cdc.model.position import Position
from lakeflow_cdc.model.state import Applied, Halt, as_applied
from lakeflow_cdc.model.tables import TableName
from lakeflow_cdc.topic.messages import (
    ActionsHeader,
    AlterationHeader,
    GapHeader,
    Header,
    Heartbeat,
    RowsHeader,
    ValueHeader,
    WatchHeader,
    carried_since,
)

_ACTIONS_PER_STEP = 100_000  # one task holds them, with the rows that they reach
_MISSING = Halt(
    "recopy",
    "Kafka lacks changes that it needs: they expired, the binlog was purged before capture read it, "
    "or capture was not carrying the table.",
)


@dataclass(frozen=True)
class Message:
    offset: int
    header: Header


@dataclass(frozen=True)
class Values:
    """Messages to read."""

    offsets: tuple[int, ...]
    bytes: int
    in_pieces: bool = False  # some value is spread over several of them

    @classmethod
    def of(cls, messages: Sequence[tuple[int, ValueHeader]]) -> "Values":
        offsets, headers = tuple(offset for offset, _ in messages), [header for _, header in messages]
        return cls(offsets, sum(header.bytes for header in headers), any(header.pieces > 1 for header in headers))


@dataclass(frozen=True)
class Merge:
    rows: Values
    bounds: Bounds
    actions: Mapping[Cause, Values] = field(default_factory=dict)  # logged changes to its parents
    # The parents that a cascade may have changed on its way here, each with the id of its copy.
    through: Mapping[TableName, str] = field(default_factory=dict)

    @property
    def cascades(self) -> bool:
        return bool(self.actions or self.through)


@dataclass(frozen=True)
class Swap:
    """The staging table replaces the target."""


@dataclass(frozen=True)
class Step:
    copy: Copy
    before: Applied
    after: Applied
    work: Merge | Alteration | Swap | None = None

    @property
    def merge(self) -> Merge | None:
        return self.work if isinstance(self.work, Merge) else None


def entry(messages: Sequence[Message], position: Position) -> int | None:
    """The index of the last message from which on the topic holds every change after `position`."""
    for index in reversed(range(len(messages))):
        header = messages[index].header
        if (header.index == 0 and header.after <= position) or (
            isinstance(header, Heartbeat) and header.position <= position
        ):
            return index
    return None


def next_step(
    copy: Copy, applied: Applied, messages: Sequence[Message], max_bytes: int, spans: Mapping[TableName, Span]
) -> Step | None:
    """`messages` are consecutive, and reach as far back as the topic has any for this table.

    A step ends at a heartbeat, so it never holds part of a transaction. None if there is nothing to do.
    """
    if applied.replaces and applied.position >= max(copy.high, applied.replaces) and not applied.merging_to:
        return Step(copy, applied, replace(applied, replaces=None), Swap())
    start = entry(messages, applied.position)
    if start is None:
        return Step(copy, applied, replace(applied, halt=_MISSING))
    lineage = Lineage(copy, applied.position, spans)
    # A MERGE may have been committed just before a crash, so it is made again to the same end. Cascades that chunks
    # may already hold are judged together.
    earliest = applied.merging_to or max(applied.position, copy.high if copy.schema.foreign_keys else applied.position)
    reached, index = applied.position, messages[start].header.index
    wanted: list[tuple[int, RowsHeader | ActionsHeader]] = []
    through: set[TableName] = set()
    size, actions, end, whole = 0, 0, None, 0
    alteration: Alteration | None = None
    for message in messages[start:]:
        header = message.header
        if fault := _fault(header, copy, reached, index) or lineage.fault(header):
            # What came before the fault is applied first. The next step starts at it, and halts the table.
            if not whole:
                return Step(copy, applied, replace(applied, halt=fault))
            break
        index = 0 if isinstance(header, Heartbeat) else index + 1
        if isinstance(header, AlterationHeader) and _is_due(header.alteration, copy, reached):
            if whole:
                break
            alteration = header.alteration
        elif isinstance(header, Heartbeat):
            if alteration:
                return _altering(copy, applied, message.offset, header, alteration)
            reached = max(reached, header.position)
            if header.position >= earliest:
                full = size > max_bytes or actions > _ACTIONS_PER_STEP
                if (whole and full) or any(header.position > spans[name].end for name in through):
                    break
                end, whole = (message.offset, header), len(wanted)
                if applied.merging_to:
                    break
        elif isinstance(header, RowsHeader | ActionsHeader) and _is_wanted(header, copy, applied, lineage):
            wanted.append((message.offset, header))
            size += header.bytes
            if isinstance(header, ActionsHeader):
                through, actions = through | lineage.passes_through(header.cause), actions + header.rows
    return end and _step_to(copy, applied, *end, _merge_of(wanted[:whole], lineage))


def _is_wanted(header: RowsHeader | ActionsHeader, copy: Copy, applied: Applied, lineage: Lineage) -> bool:
    concerns = header.table == copy.table.name if isinstance(header, RowsHeader) else lineage.concerns(header.cause)
    return concerns and header.last >= applied.position


def _is_due(alteration: Alteration, copy: Copy, reached: Position) -> bool:
    return alteration.table == copy.table.name and alteration.position >= reached


def _altering(copy: Copy, applied: Applied, offset: int, end: Heartbeat, alteration: Alteration) -> Step | None:
    during_copy = alteration.position < copy.high
    if during_copy and not alteration.empties:
        reason = "DDL changed it during its copy."
    elif alteration.before not in (None, copy.schema.fingerprint):
        reason = "Its columns are no longer those that were copied."
    elif not alteration.keeps_key(copy.schema):
        reason = "Its key has changed."
    else:
        # Once the table is emptied, every later change counts, whatever the chunks held.
        emptied_at = alteration.position if during_copy else applied.emptied_at
        altered = replace(applied, schema=alteration.schema or applied.schema, emptied_at=emptied_at)
        return Step(copy, applied, _moved(as_applied(copy, altered), altered, offset, end), alteration)
    return Step(copy, applied, replace(applied, halt=Halt("recopy", reason)))


def _moved(copy: Copy, applied: Applied, offset: int, end: Heartbeat) -> Applied:
    through = applied.complete_through
    if end.position >= copy.high and not applied.replaces:
        through = max(end.complete_through, through or end.complete_through)
    return Applied(
        copy.id,
        end.position,
        offset,
        through,
        schema=applied.schema,
        emptied_at=applied.emptied_at,
        replaces=applied.replaces,
    )


def _step_to(copy: Copy, applied: Applied, offset: int, end: Heartbeat, merge: Merge | None) -> Step | None:
    after = _moved(copy, applied, offset, end)
    return None if after == applied and not merge else Step(copy, applied, after, merge)


def _merge_of(wanted: Sequence[tuple[int, RowsHeader | ActionsHeader]], lineage: Lineage) -> Merge | None:
    rows = [(offset, header) for offset, header in wanted if isinstance(header, RowsHeader)]
    actions = [(offset, header) for offset, header in wanted if isinstance(header, ActionsHeader)]
    if not actions:
        return Merge(Values.of(rows), widest(header.bounds for _, header in rows)) if rows else None
    causes = {header.cause for _, header in actions}
    direct = {cause: Values.of([one for one in actions if one[1].cause == cause]) for cause in causes & lineage.direct}
    return Merge(Values.of(rows), {}, direct, lineage.copies_passed(causes))


def _fault(header: Header, copy: Copy, reached: Position, index: int) -> Halt | None:
    """Why the table, which has every change before `reached`, cannot pass this message."""
    name = copy.table.name
    if header.after > reached or header.index != index:
        return _MISSING
    if isinstance(header, GapHeader):
        return _halt_at(header.gap, copy) if header.gap.position >= reached else None
    if isinstance(header, WatchHeader):
        if header.table == name and copy.schema.foreign_keys and copy.replay_after < header.since:
            return Halt("recopy", "For a time since its copy, capture was not following the cascades into it.")
    elif isinstance(header, RowsHeader):
        if header.table == name and header.last >= reached and header.fingerprint != copy.schema.fingerprint:
            return Halt("recopy", "Its columns are no longer those that were copied.")
    elif isinstance(header, Heartbeat):
        if header.server != copy.server:
            return Halt("recopy", "Its changes now come from another server than its copy did.")
        if header.position > reached:
            since = carried_since(header.carried, name)
            return _MISSING if since is None or since > reached else None
    return None


def _halt_at(gap: Gap, copy: Copy) -> Halt | None:
    if gap.touches(copy.table.name):
        return Halt(gap.kind, gap.reason)
    for name in sorted(copy.schema.ancestors) if gap.cascades else ():
        if gap.touches(name):
            return Halt("recopy", f"Changes to {name} cascade into it, and the log does not tell them. {gap.reason}")
    return None
