"""Limits one reader to its share of `snapshot.max_rows_per_second`."""

import time
from collections.abc import Iterable, Iterator

from lakeflow_cdc.sources.protocol import RowBlock

# A chunk is planned to have as many rows as a reader may read in this many seconds.
CHUNK_SECONDS = 5
# A reader may be this far ahead within a chunk. So a chunk of about the planned size is read at full speed and paid for
# afterwards, and the stretch of log between its watermarks stays short.
_AHEAD_SECONDS = 2 * CHUNK_SECONDS
_LONGEST_PAUSE_SECONDS = 300  # within a query: the source drops a reader that takes nothing for twice as long


class Pace:
    """The rate limit for one chunk. With no `rows_per_second` it never waits."""

    def __init__(self, rows_per_second: float | None) -> None:
        self._rows_per_second, self._due = rows_per_second, time.monotonic()

    def of(self, blocks: Iterable[RowBlock]) -> Iterator[RowBlock]:
        """Yield the blocks, pausing whenever the reader is too far ahead of its rate."""
        for block in blocks:
            self._wait(min(self._due - _AHEAD_SECONDS, time.monotonic() + _LONGEST_PAUSE_SECONDS))
            if self._rows_per_second:
                self._due += block.rows.num_rows / self._rows_per_second
            yield block

    def settle(self) -> None:
        """Wait until the rate allows all of the rows that were read."""
        self._wait(self._due)

    def _wait(self, until: float) -> None:
        if (seconds := until - time.monotonic()) > 0:
            time.sleep(seconds)
