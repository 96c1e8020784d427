"""What `erase` reports."""

from dataclasses import dataclass
from datetime import datetime


@dataclass(frozen=True)
class Erased:
    target: str
    rows: int  # removed from its past
    still_in_source: int  # rows that match, or once did, and are left with their past
    left: tuple[str, ...]  # what else could not be removed
    deleted: int = 0  # rows of the source that match, or referred to one that does, and that it has deleted
    detached: int = 0  # rows of its past that stay, and lose their reference to an erased row


@dataclass(frozen=True)
class Erasure:
    tables: tuple[Erased, ...]
    kafka_keeps_until: datetime | None  # None is for ever
    left: tuple[str, ...] = ()  # what could not be removed outside the tables
    dropped_copies: tuple[str, ...] = ()  # the tables whose stopped copy is removed, and begins again
    kafka_is_cleared: bool = False
    dry_run: bool = False
