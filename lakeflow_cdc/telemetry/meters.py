"""Counts what the jobs of this process have done. Each value has one writer, and any thread may read it."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import datetime

# This is called with True when the job on this thread starts to wait for another job, and with False when it stops.
on_waiting = ContextVar[Callable[[bool], None]]("on_waiting", default=lambda _: None)


@contextmanager
def waiting() -> Iterator[None]:
    """Report that the job on this thread is waiting within the block, while another job does its work."""
    report = on_waiting.get()
    report(True)
    try:
        yield
    finally:
        report(False)


@dataclass
class CaptureMeter:
    """The progress of one source's capture."""

    row_images: Counter[str] = field(default_factory=Counter)  # by table
    complete_through: datetime | None = None


@dataclass
class Meters:
    """The values behind one pipeline's metrics."""

    captures: dict[str, CaptureMeter] = field(default_factory=dict)  # by source
    batches: tuple[int, float] = 0, 0.0  # the number of apply's batches, and their total seconds
    uses_lake: bool = False  # whether a job has opened the lake, so that the metrics may read the control tables
    are_served: bool = False  # whether the metrics are being served
