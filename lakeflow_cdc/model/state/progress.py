"""What the snapshot job and apply each record about a route."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Literal

from lakeflow_cdc.model.errors import OutdatedError, TableError
from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.model.log.segment import GapKind
from lakeflow_cdc.model.names import Route, TableName
from lakeflow_cdc.model.rules.masks import Mask
from lakeflow_cdc.model.schema.table import TableSchema
from lakeflow_cdc.model.state.copy import Copy


@dataclass(frozen=True)
class Halt:
    """The record of why a copy goes no further.

    A `stop` needs a person. `gone` is a drop that the snapshot job has dealt with. With `remove`, the snapshot job asks
    apply to take the route's rows out, and apply answers `removed` or `unremoved`. The other kinds come from a gap.
    """

    kind: Literal["stop", "gone", "remove", "removed", "unremoved"] | GapKind
    reason: str
    at: datetime | None = None
    resumes: int = 0  # how often `resume` had been run by then. One more run lifts a stop.

    @classmethod
    def of(cls, error: TableError) -> "Halt":
        return cls("recopy" if isinstance(error, OutdatedError) else "stop", str(error))


@dataclass(frozen=True)
class Copied:
    """The snapshot job's record of a route."""

    copy: Copy | None
    halt: Halt | None = None
    refused: str | None = None  # why the copy that it needs cannot begin
    is_partial: bool = False  # whether the copy began empty, and so has only the rows that have changed since
    is_waiting: bool = False  # whether the copy is finished, but another copy in the same staging table is not


def with_waiting(copies: Mapping[Route, Copied]) -> dict[Route, Copied]:
    """Mark the copies that apply must leave alone, because the snapshot job still writes their staging table.

    No copy joins a staging table later, so once none waits there, none ever will.
    """
    unfinished = (copied.copy for copied in copies.values() if copied.copy and not copied.copy.finished)
    filling = {copy.spec.staging_id for copy in unfinished} - {None}
    return {
        route: replace(copied, is_waiting=True)
        if copied.copy and copied.copy.finished and copied.copy.spec.staging_id in filling
        else copied
        for route, copied in copies.items()
    }


@dataclass(frozen=True)
class Applied:
    """Apply's record of a finished copy."""

    copy_id: str
    position: Position  # every change before it is in the table
    topic_offset: int  # of a heartbeat at or before `position`, where reading resumes
    complete_through: datetime | None = None  # of what readers see, which may be an earlier copy
    merging_to: Position | None = None  # the end of a step that may or may not have been committed
    halt: Halt | None = None
    merging_from: int | None = None  # the table's version before that MERGE, if the MERGE is worked out from it
    schema: TableSchema | None = None  # if DDL has changed it since the copy
    emptied_at: Position | None = None  # of a TRUNCATE during the copy, after which no chunk counts
    replaces: Position | None = None  # the target's position, for as long as this copy is in its staging table
    changed: Position | None = None  # the end of the last step that wrote anything
    mask: Mask | None = None  # under which `schema` has landed
    held_back: str | None = None  # why capture keeps its changes back. It goes on by itself when capture does.
    waits_for: str | None = None  # the id of the pause of a parent, through which a cascade reaches its next change
    rewritten: str | None = None  # the id of the last of the copy's rewrites that is done
    read_to: Position | None = None  # the high watermark of the last rows that were read again while it caught up
    postponed: int = (
        0  # how often in a row `merging_to` has been moved, to include changes to rows that were read again
    )


def is_rewrite_due(copy: Copy, applied: Applied) -> bool:
    """Return whether the rows in the target have yet to be brought under the copy's edited rule."""
    return bool(copy.spec.rewrites) and copy.spec.rewrites[-1].id != applied.rewritten


def applied_to(copy: Copy, recorded: Applied | None) -> Applied:
    """Return the record if it belongs to this copy, and otherwise a record of where the copy starts to catch up."""
    if recorded and recorded.copy_id == copy.id:
        return recorded
    start = Applied(copy.id, copy.replay_after, copy.topic_offset)
    if not copy.staging:
        return start
    if not recorded or not copy.recopy_history.has_earlier_rows:
        return replace(start, replaces=start.position)
    if copy.recopy_history.renumbered:
        return replace(start, complete_through=recorded.complete_through, replaces=start.position)
    shown = max(filter(None, (recorded.position, recorded.merging_to, recorded.replaces)))
    return replace(start, complete_through=recorded.complete_through, replaces=shown)


def as_applied(copy: Copy, applied: Applied) -> Copy:
    """Return the copy as later DDL and later reads have changed it."""
    if mark := applied.emptied_at:
        copy = replace(
            copy, chunks=tuple(replace(chunk, low=mark, high=mark, replay_after=mark) for chunk in copy.chunks)
        )
    copy = replace(copy, read_to=applied.read_to) if applied.read_to else copy
    copy = copy.with_mask(applied.mask) if applied.mask and not is_rewrite_due(copy, applied) else copy
    return replace(copy, schema=applied.schema) if applied.schema else copy


def written_to(copy: Copy, applied: Applied | None) -> TableName:
    """Return the table that the route's rows go into now: its staging table until the swap, and then its target."""
    return copy.route.target if applied and not applied.replaces else copy.chunk_table


def after_reading_again(before: Applied, after: Applied, high: Position) -> Applied:
    """Return the progress after a step that has landed rows which the source had just before `high`."""
    through = after.complete_through if after.position >= high else before.complete_through
    return replace(after, read_to=high, complete_through=through)


def awaits_capture(applied: Applied) -> bool:
    """Return whether the route must pass a read of the source that came after its last step."""
    return bool(applied.postponed or (applied.read_to and applied.position < applied.read_to))


def is_catching_up(copy: Copy, applied: Applied) -> bool:
    """Return whether the route's next step writes a table that may hold rows which are later than its position."""
    return bool(applied.replaces) or applied.position < copy.high


def is_live(copy: Copy, applied: Applied) -> bool:
    """Return whether the copy is in its target, and apply has passed its last high watermark."""
    return applied.complete_through is not None and applied.position >= copy.high and not applied.replaces
