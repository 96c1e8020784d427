"""Counts what the jobs of this process have done. Each value has one writer, and any thread may read it."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import datetime
from threading import Lock

from lakeflow_cdc.model.names import Route
from lakeflow_cdc.model.stored import stored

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


@stored("rows merges merge_seconds written_bytes backlog")
@dataclass(frozen=True)
class RouteCounts:
    """What apply has done for one route. A merge of several routes counts for the first of them."""

    rows: int = 0  # the row images that have landed
    merges: int = 0
    merge_seconds: float = 0
    written_bytes: int | None = None  # None until the bytes of some merge could be counted
    backlog: int | None = 0  # the row images that have yet to land, or None if apply has not seen all of them

    def plus(self, later: "RouteCounts") -> "RouteCounts":
        """Return the sums of the two, with the later backlog."""
        sizes = [size for size in (self.written_bytes, later.written_bytes) if size is not None]
        return RouteCounts(
            self.rows + later.rows,
            self.merges + later.merges,
            self.merge_seconds + later.merge_seconds,
            sum(sizes) if sizes else None,
            later.backlog,
        )


Counts = Mapping[Route, RouteCounts]  # A route that is left out has had no changes.


class ApplyMeter:
    """Adds up the counts of this process's streaming queries. Each query counts from zero."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._read: Callable[[], Counts | None] = lambda: None
        self._earlier: Counts = {}
        self._current: Counts | None = None

    def follow(self, read: Callable[[], Counts | None]) -> None:
        """Go over to a new query. `read` returns its counts, or None if there are none to be had."""
        with self._lock:
            self._earlier = self._totals()
            self._read, self._current = read, None

    def totals(self) -> tuple[Counts, bool]:
        """Return the totals, and whether the current query has measured the backlogs."""
        with self._lock:
            return self._totals(), self._current is not None

    def _totals(self) -> Counts:
        if (counts := self._read()) is not None:
            self._current = counts
        current, zero = self._current or {}, RouteCounts()
        routes = {*self._earlier, *current}
        return {route: self._earlier.get(route, zero).plus(current.get(route, zero)) for route in routes}


@dataclass
class Meters:
    """The values behind one pipeline's metrics."""

    captures: dict[str, CaptureMeter] = field(default_factory=dict)  # by source
    batches: tuple[int, float] = 0, 0.0  # the number of apply's batches, and their total seconds
    apply: ApplyMeter = field(default_factory=ApplyMeter)
    uses_lake: bool = False  # whether a job has opened the lake, so that the metrics may read the control tables
    are_served: bool = False  # whether the metrics are being served
