"""How far each table has come."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from lakeflow_cdc.model.chunks import Copy
from lakeflow_cdc.model.position import Position


@dataclass(frozen=True)
class Copied:
    """What the snapshot job knows of a table. A table that was refused has a reason and no copy."""

    copy: Copy | None
    stopped: str | None = None


@dataclass(frozen=True)
class Applied:
    """What the apply job knows of a finished copy."""

    copy_id: str
    position: Position  # every change before it is in the table
    topic_offset: int  # of a heartbeat at or before `position`, where reading resumes
    complete_through: datetime | None = None
    merging_to: Position | None = None  # the end of a MERGE that may or may not have been committed
    stopped: str | None = None
    merging_from: int | None = None  # the table's version before that MERGE, if the MERGE is worked out from it


def applied_to(copy: Copy, recorded: Applied | None) -> Applied:
    """The record if it is of this copy, else where the copy starts to catch up."""
    if recorded and recorded.copy_id == copy.id:
        return recorded
    return Applied(copy.id, copy.replay_after, copy.topic_offset)


def is_live(copy: Copy, applied: Applied) -> bool:
    return applied.complete_through is not None and applied.position >= copy.high


def recopy_advice(cause: str, place: str) -> str:
    return f"{cause} To have the table copied afresh, move or delete {place}."


@dataclass(frozen=True)
class Problem:
    """Something that `check` found. An error stops the pipeline, and a table problem only its table."""

    severity: Literal["error", "table", "warning"]
    cause: str
    fix: str

    @property
    def is_fatal(self) -> bool:
        return self.severity == "error"

    def __str__(self) -> str:
        return f"{self.cause}\n  Fix: {self.fix}"
