"""What `erase` reports."""

from dataclasses import dataclass
from datetime import datetime

from lakeflow_cdc.model.stored import stored


@stored("target rows still_in_source left deleted detached")
@dataclass(frozen=True)
class Erased:
    """What was erased from one target or view."""

    target: str
    rows: int  # removed from the target's history
    still_in_source: int  # rows that match, or once did, and are left with their history
    left: tuple[str, ...]  # what else could not be removed
    deleted: int = 0  # rows of the source that match, or referred to one that does, and that it has deleted
    detached: int = 0  # rows of the history that stay, and lose their reference to an erased row


@stored("tables kafka_keeps_until left dropped_copies kafka_is_cleared dry_run")
@dataclass(frozen=True)
class Erasure:
    """The result of `erase`."""

    tables: tuple[Erased, ...]
    kafka_keeps_until: datetime | None  # None means forever
    left: tuple[str, ...] = ()  # what could not be removed outside the tables
    dropped_copies: tuple[str, ...] = ()  # the tables whose stopped copy is removed, and begins again
    kafka_is_cleared: bool = False
    dry_run: bool = False
