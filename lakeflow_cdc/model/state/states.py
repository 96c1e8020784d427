"""The states of a route. `RouteState.current` works one out from the control tables.

The first copy:

            the snapshot job           the last chunk              apply passes the
            begins a copy              is recorded                 last high watermark
    New ───────────────────► Copying ─────────────────► CatchingUp ───────────────────► Live

    A copy that begins empty, as a feed's does, has nothing to read, and so skips Copying. Shards that share a
    staging table stay in Copying until the last chunk of the last of them is recorded.

A new copy, from any state that has a copy:

    a gap in the log, changed                        the snapshot job    ┌─► Recopying ── apply swaps the ──► Live
    rules, or `resnapshot` ───► AwaitingRecopy ───── begins a copy ──────┤                staging table in
                                                           ▲             └─► Copying, if there is no earlier table
    the target was removed, or must become shared ─────────┤                 for the copy to replace or continue
    Dropped, and a new table takes the name ───────────────┘

Pauses, stops and drops, from any state:

    `pause` ────────────────────► Paused ─── `resume` ────────► the state that it would have without the pause
    a `StopKind` arises ────────► Stopped ── its cause ends ──► the earlier state, or a new copy
    the source drops the table ─► Dropped
    `on_drop: drop`, once the snapshot job sees the drop
                      └─────────► Leaving ── apply removes the rows ──► Dropped, and then the route is forgotten

`name` is what `status` shows. Several states share a name, since users need fewer distinctions than the jobs do.
"""

from dataclasses import dataclass
from typing import ClassVar, Literal

from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.model.state.progress import Applied

StateName = Literal["copying", "live", "recopying", "paused", "stopped"]

StopKind = Literal[
    "error",  # a job has met an error that retrying cannot repair. `resume` tries again.
    "failing",  # its work has failed too many times in a row. The jobs still try it now and then.
    "refused",  # the copy that it needs cannot begin. Every run of the snapshot job tries again.
    "held_back",  # capture keeps a feed's changes back. It continues when capture does.
    "needs_approval",  # it needs a new copy or a schema change, which `resume` must allow first
    "rules_conflict",  # the rows in its target break its new rules, and no copy can repair that
]


@dataclass(frozen=True)
class New:
    """The source has the table, and no copy has begun."""

    name: ClassVar[StateName] = "copying"
    reason: ClassVar[None] = None


@dataclass(frozen=True)
class Copying:
    """The snapshot job is reading the chunks, and the target has no rows from an earlier copy."""

    name: ClassVar[StateName] = "copying"
    reason: ClassVar[None] = None

    copy: Copy


@dataclass(frozen=True)
class CatchingUp:
    """All chunks have landed, and apply is merging the changes that were made during the copy."""

    name: ClassVar[StateName] = "copying"
    reason: ClassVar[None] = None

    copy: Copy
    applied: Applied


@dataclass(frozen=True)
class Live:
    """The target equals the source table at `applied.position`."""

    name: ClassVar[StateName] = "live"
    reason: ClassVar[None] = None

    copy: Copy
    applied: Applied


@dataclass(frozen=True)
class AwaitingRecopy:
    """The current copy is outdated, and the snapshot job has not yet begun the next one."""

    name: ClassVar[StateName] = "recopying"

    reason: str


@dataclass(frozen=True)
class Recopying:
    """A new copy is filling a staging table, or catching up there. Readers still see the earlier rows."""

    name: ClassVar[StateName] = "recopying"

    copy: Copy
    reason: str | None


@dataclass(frozen=True)
class Leaving:
    """The source has dropped the table, and apply is to remove its rows from the target."""

    name: ClassVar[StateName] = "recopying"

    reason: str


@dataclass(frozen=True)
class Paused:
    """A person holds the route where it is. No job copies it or applies its changes, which wait in Kafka."""

    name: ClassVar[StateName] = "paused"

    reason: str


@dataclass(frozen=True)
class Stopped:
    """The route makes no progress until a person removes the cause."""

    name: ClassVar[StateName] = "stopped"

    kind: StopKind
    reason: str


@dataclass(frozen=True)
class Dropped:
    """The source no longer has the table. `status` lists it apart from the others."""

    name: ClassVar[Literal["dropped"]] = "dropped"
    reason: ClassVar[None] = None


State = New | Copying | CatchingUp | Live | AwaitingRecopy | Recopying | Leaving | Paused | Stopped | Dropped
