"""Works out the time, by the server's clock, through which the stream is complete."""

from collections import deque
from datetime import UTC, datetime, timedelta

from lakeflow_cdc.sources.postgres.client.connection import Connection
from lakeflow_cdc.sources.postgres.position.lsn import wal_end

_SAMPLES_KEPT = 1000
_START_OF_TIME = datetime.fromtimestamp(0, UTC)


def commit_time(microseconds: int) -> datetime:
    return _START_OF_TIME + timedelta(microseconds=microseconds)


class Freshness:
    """Goes by the commits' own times, and by samples of where the WAL ended at some time."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._samples = deque[tuple[datetime, int]](maxlen=_SAMPLES_KEPT)
        self.complete_through: datetime | None = None

    def sample(self) -> int:
        """Take a sample, and return the WAL's end."""
        self._samples.append(wal_end(self._connection))
        return self._samples[-1][1]

    def passed_commit(self, microseconds: int) -> None:
        self._advance(commit_time(microseconds))

    def reached(self, lsn: int) -> None:
        while self._samples and self._samples[0][1] <= lsn:
            self._advance(self._samples.popleft()[0])

    def _advance(self, time: datetime) -> None:
        self.complete_through = max(time, self.complete_through or time)
