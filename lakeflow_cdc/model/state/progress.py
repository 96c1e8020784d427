"""How far each table has come."""

from dataclasses import dataclass, replace
from datetime import datetime
from typing import Literal

from lakeflow_cdc.model.errors import OutdatedError, TableError
from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.model.log.segment import GapKind
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.rules.masks import Mask
from lakeflow_cdc.model.schema.table import TableSchema
from lakeflow_cdc.model.state.copy import Copy


@dataclass(frozen=True)
class Halt:
    """Why a copy goes no further. A `stop` needs a person. `gone` is a drop that the snapshot job has dealt with.

    With `remove`, the snapshot job asks apply to take the route's rows out. Apply answers `removed` or `unremoved`.
    """

    kind: Literal["stop", "gone", "remove", "removed", "unremoved"] | GapKind
    reason: str
    at: datetime | None = None
    resumes: int = 0  # how many had been asked for by then; one more lifts a stop

    @classmethod
    def of(cls, error: TableError) -> "Halt":
        return cls("recopy" if isinstance(error, OutdatedError) else "stop", str(error))


@dataclass(frozen=True)
class Copied:
    """What the snapshot job knows of a table."""

    copy: Copy | None
    halt: Halt | None = None
    refused: str | None = None  # why the copy that it needs cannot begin
    is_partial: bool = False  # of the copy


@dataclass(frozen=True)
class Applied:
    """What the apply job knows of a finished copy."""

    copy_id: str
    position: Position  # every change before it is in the table
    topic_offset: int  # of a heartbeat at or before `position`, where reading resumes
    complete_through: datetime | None = None  # of what readers see, which may be an earlier copy
    merging_to: Position | None = None  # the end of a step that may or may not have been committed
    halt: Halt | None = None
    merging_from: int | None = None  # the table's version before that MERGE, if the MERGE is worked out from it
    schema: TableSchema | None = None  # if DDL has changed it since the copy
    emptied_at: Position | None = None  # of a TRUNCATE during the copy, after which no chunk counts
    replaces: Position | None = None  # where the target stands, for as long as this copy is in its staging table
    changed: Position | None = None  # the end of the last step that wrote anything
    mask: Mask | None = None  # under which `schema` has landed
    paused: str | None = None  # why capture keeps its changes back. It goes on by itself when capture does.


def applied_to(copy: Copy, recorded: Applied | None) -> Applied:
    """Returns the record if it is of this copy, and otherwise where the copy starts to catch up."""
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
    """Returns the copy with what DDL has made of it."""
    if mark := applied.emptied_at:
        copy = replace(
            copy, chunks=tuple(replace(chunk, low=mark, high=mark, replay_after=mark) for chunk in copy.chunks)
        )
    copy = copy.with_mask(applied.mask) if applied.mask else copy
    return replace(copy, schema=applied.schema) if applied.schema else copy


def written_to(copy: Copy, applied: Applied | None) -> TableName:
    return copy.route.target if applied and not applied.replaces else copy.filled


def is_live(copy: Copy, applied: Applied) -> bool:
    return applied.complete_through is not None and applied.position >= copy.high and not applied.replaces
