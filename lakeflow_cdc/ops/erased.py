"""What `erase` reports."""

from dataclasses import dataclass
from datetime import datetime


@dataclass(frozen=True)
class Erased:
    target: str
    rows: int  # removed from its past
    still_in_source: int  # rows that match, or once did, and are left with their past
    left: tuple[str, ...]  # what else could not be removed


@dataclass(frozen=True)
class Erasure:
    tables: tuple[Erased, ...]
    kafka_keeps_until: datetime | None  # None is for ever
