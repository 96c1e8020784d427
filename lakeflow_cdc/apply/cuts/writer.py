"""Writes the rows of `_cdc_commits` beside the batches, and for at most a tenth of the time."""

import time
from collections.abc import Sequence
from threading import Lock, Timer

from lakeflow_cdc.control.locking.locks import Locks
from lakeflow_cdc.lake.metadata.cut_lookup import LAST_CUT, last_cut_number
from lakeflow_cdc.lake.metadata.tables import MetadataTables, Row
from lakeflow_cdc.telemetry.failpoints import failpoint
from lakeflow_cdc.telemetry.logs import log_and_continue

MIN_PAUSE_SECONDS, _PAUSES_PER_WRITE = 2.0, 10
PAUSE_AFTER_FAILURE_SECONDS = 10.0


class CutWriter:
    """A queue of rows that a timer writes. Rows that cannot be written are tried again with a later batch."""

    def __init__(self, metadata_tables: MetadataTables, locks: Locks) -> None:
        self._metadata_tables, self._locks, self._lock = metadata_tables, locks, Lock()
        self._rows: list[Row] = []
        self._timer: Timer | None = None
        self._next_at = 0.0

    @property
    def waiting(self) -> int:
        return len(self._rows)

    def last_number(self) -> int:
        """Return a number that no row's cut exceeds, so that the cuts of two jobs never interleave."""
        return last_cut_number(self._locks.state)

    def discard(self) -> None:
        """Empty the queue. A write that is under way may still land its rows."""
        with self._lock:
            self._rows = []

    def add(self, rows: Sequence[Row], soon: bool) -> None:
        """Queue the rows. With `soon`, their write does not wait for the pause after the last write."""
        with self._lock:
            self._rows += rows
            if self._rows and (soon or not self._timer):
                self._cancel()
                self._timer = Timer(0 if soon else max(self._next_at - time.monotonic(), 0), self.write)
                self._timer.daemon = True
                self._timer.start()

    def write(self) -> None:
        with log_and_continue("Writing _cdc_commits"), self._locks.named("ledger"):
            with self._lock:
                self._cancel()
                queue, rows, started = self._rows, list(self._rows), time.monotonic()
            pause = PAUSE_AFTER_FAILURE_SECONDS
            try:
                failpoint("apply.cuts", rows=rows)
                if (number := max((row.cut for row in rows), default=0)) > self.last_number():
                    self._locks.state.replace_file(LAST_CUT, str(number).encode())
                self._metadata_tables.add_commits(rows)
                with self._lock:
                    del queue[: len(rows)]
                pause = MIN_PAUSE_SECONDS
            finally:
                ended = time.monotonic()
                self._next_at = ended + max(pause, (ended - started) * _PAUSES_PER_WRITE)

    def _cancel(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None
