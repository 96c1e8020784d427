"""Decides from a header whether a route must halt at that message."""

from itertools import chain

from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.model.log.segment import Gap
from lakeflow_cdc.model.rules.masks import FORMS, LETTERS, hides_more
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.model.state.progress import Halt
from lakeflow_cdc.topic.messages import CascadeTrackingHeader, GapHeader, Header, Heartbeat, RowsHeader, captured_since

MISSING = Halt(
    "recopy",
    "Kafka lacks changes that it needs: they expired, the source's log was purged before capture read it, "
    "or the table was not being captured.",
)


def fault_at(header: Header, follows: bool, copy: Copy, reached: Position) -> Halt | None:
    """Return the halt that the message causes, or None if the route can pass the message.

    The route has every change before `reached`. `follows` says that the message's group is whole so far.
    """
    name = copy.table.name
    if isinstance(header, Heartbeat) and _is_of_another_history(header, copy, reached):
        return Halt("recopy", "The source has another history than its copy: it was restored, reset or replaced.")
    if header.after > reached or not follows:
        return MISSING
    if isinstance(header, Heartbeat):
        return _at_heartbeat(header, copy, reached)
    if isinstance(header, RowsHeader) and header.table == name and header.last >= reached:
        return _at_rows(header, copy)
    if isinstance(header, GapHeader) and header.gap.position >= reached:
        return _at_gap(header.gap, copy)
    is_tracked_late = (
        isinstance(header, CascadeTrackingHeader) and header.table == name and copy.replay_after < header.since
    )
    if is_tracked_late and copy.schema.foreign_keys:
        return Halt("recopy", "For a time since its copy, capture was not following the cascades into it.")
    return None


def _is_of_another_history(beat: Heartbeat, copy: Copy, reached: Position) -> bool:
    """Return whether the heartbeat shows that the source is on another timeline than the copy.

    A heartbeat from before the copy does not count. Its time is compared too, because positions alone cannot show which
    came first if the topics were lost.
    """
    if beat.timeline == copy.timeline:
        return False
    return not (beat.position < reached and copy.read_at and beat.complete_through < copy.read_at)


def _at_heartbeat(beat: Heartbeat, copy: Copy, reached: Position) -> Halt | None:
    ended = beat.after
    highs = filter(None, chain((chunk.high for chunk in copy.chunks), [copy.read_to]))
    if ended.epoch < beat.position.epoch and any(high > ended and high.epoch == ended.epoch for high in highs):
        return Halt("recopy", "A failover came before capture had read as far as its copy.")
    if beat.position <= reached:
        return None
    since = captured_since(beat.periods, copy.table.name)
    return MISSING if since is None or since > reached else None


def _at_rows(header: RowsHeader, copy: Copy) -> Halt | None:
    if header.fingerprint != copy.schema.fingerprint:
        return Halt("recopy", "Its columns are no longer those that were copied.")
    if lacking := _lacking(header, copy):
        return Halt("recopy", f"Capture had other rules, and did not send its column {lacking} as it lands.")
    return None


def _lacking(header: RowsHeader, copy: Copy) -> str | None:
    """Return the name of a column that capture has masked in a way that the route cannot use, if there is one."""
    mask, forms = copy.rule.mask, {LETTERS[form]: form for form in FORMS}
    for column, letter in zip(copy.schema.columns, header.hidden, strict=False):
        sent, wanted = forms[letter], mask.hiding(column.name)
        if hides_more(sent, wanted) or (sent == wanted == "hash" and header.key_id != mask.key_id):
            return column.name
    return None


def _at_gap(gap: Gap, copy: Copy) -> Halt | None:
    if gap.direct and gap.touches(copy.table.name):
        return Halt(gap.kind, gap.reason)
    for name in sorted(copy.schema.ancestors) if gap.cascades else ():
        if gap.touches(name):
            return Halt("recopy", f"Changes to {name} cascade into it, and the log does not tell them. {gap.reason}")
    return None
