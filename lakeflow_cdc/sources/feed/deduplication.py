"""Tells repeats, and messages that came too late, from those that count.

A repeat that is let through does no lasting harm to a mirror, since all that followed it is then let through too.
A new message that is taken for a repeat would be lost. So every doubt counts for the message.
"""

from hashlib import blake2b
from itertools import zip_longest
from typing import Any

from lakeflow_cdc.sources.feed.message import BadMessageError, Incoming, Stamp
from lakeflow_cdc.sources.feed.state import PartitionProgress, TableState

_DIGESTS_KEPT = 64
_TOO_LATE = "came after later changes from another partition had landed. Send this table through one partition."


def digest(content: object) -> str:
    return blake2b(repr(content).encode(errors="replace"), digest_size=8).hexdigest()


def is_spent(state: TableState, partition: str, message: Incoming, keys: list[str]) -> bool:
    """`keys` has a digest of each key that it changes."""
    if not (stamp := message.stamp):
        return False
    if state.emptied and stamp.precedes(state.emptied):
        return True
    if message.kind == "truncate":
        return message.may_repeat and stamp == state.emptied
    lane = state.lanes.get(_lane_name(partition, stamp))
    if not (lane and message.may_repeat):
        return False
    if stamp.place == lane.mark.place and keys:  # to make a key's last change again changes nothing
        return all(lane.digests.get(key) == digest(message.images) for key in keys)
    return stamp.precedes(lane.mark)


def is_past_mark(state: TableState, partition: str, message: Incoming) -> bool:
    stamp = message.stamp
    lane = stamp and state.lanes.get(_lane_name(partition, stamp))
    return not (stamp and lane and (stamp.place == lane.mark.place or stamp.precedes(lane.mark)))


def is_newest(state: TableState, message: Incoming) -> bool:
    """Whether it is from after the last change of columns."""
    stamp, shaped = message.stamp, state.shaped
    if message.is_tombstone or not (stamp and shaped):
        return not message.is_tombstone
    return stamp.place > shaped.place or stamp.clocks[:1] > shaped.clocks[:1]


def is_overtaken(state: TableState, stamp: Stamp | None, key: str) -> bool:
    """Whether the row has since left this key, by a change that came through another partition."""
    return bool(stamp and key in state.moved and stamp.precedes(state.moved[key]))


def require_in_time(state: TableState, partition: str, message: Incoming, moves_a_row: bool) -> None:
    """A truncate, and an update that changes a key, bear on rows that other partitions carry."""
    stamp, is_truncate = message.stamp, message.kind == "truncate"
    if not stamp or not (is_truncate or moves_a_row):
        return
    marks = [lane.mark for name, lane in state.lanes.items() if not name.startswith(f"{partition} ")]
    if any(stamp.precedes(mark) for mark in marks):
        raise BadMessageError(f"This {'truncate' if is_truncate else 'change of a key'} {_TOO_LATE}")


def require_ordered(state: TableState, partition: str, message: Incoming) -> None:
    """Of a truncate and a row at one place in two partitions, nothing tells which came first."""
    if not (stamp := message.stamp) or message.is_snapshot:
        return
    if message.kind == "truncate":
        others = [lane.mark for name, lane in state.lanes.items() if not name.startswith(f"{partition} ")]
    else:
        others = [state.emptied] if state.emptied and state.emptied_through != partition else []
    if any(stamp.place == other.place for other in others):
        raise BadMessageError(
            "A truncate and a change in another partition cannot be put in order. Give its topic one partition."
        )


def note(state: TableState, partition: str, message: Incoming, keys: list[str], left: list[str]) -> None:
    """Of a message that was taken. `left` has the keys that its rows have left."""
    if not (stamp := message.stamp) or message.is_snapshot:  # what follows it may begin anywhere
        for name in [name for name in state.lanes if name.startswith(f"{partition} ")]:
            del state.lanes[name]
        return
    if message.kind == "truncate":
        state.emptied, state.emptied_through = stamp, partition
    name = _lane_name(partition, stamp)
    lane = state.lanes.get(name) or PartitionProgress(mark=stamp)
    clocks = tuple(map(max, zip_longest(stamp.clocks, lane.mark.clocks, fillvalue=0)))
    if stamp.place != lane.mark.place:
        lane.digests.clear()
    lane.mark, state.lanes[name] = Stamp(stamp.place, clocks, stamp.server, stamp.transaction), lane
    if message.may_repeat:
        lane.digests.update(dict.fromkeys(keys, digest(message.images)))
    state.moved.update(dict.fromkeys(left, stamp))


def trim(state: TableState) -> None:
    """To what is worth storing."""
    maps: list[dict[str, Any]] = [state.moved, *(lane.digests for lane in state.lanes.values())]
    for kept in maps:
        for key in list(kept)[:-_DIGESTS_KEPT]:
            del kept[key]


def _lane_name(partition: str, stamp: Stamp) -> str:
    return f"{partition} {stamp.server}"
