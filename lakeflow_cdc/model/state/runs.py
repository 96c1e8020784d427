"""What a job records about itself from its start to its end, and what a reader may conclude from that record."""

import hashlib
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Literal

from lakeflow_cdc.model.stored import stored

JobName = Literal["capture", "snapshot", "apply", "maintain"]
JobState = Literal["running", "waiting", "ended", "failed", "killed", "unknown"]

RENEWAL_SECONDS = 10.0
SILENCE = timedelta(seconds=3 * RENEWAL_SECONDS)
KILLED = "It was killed, or its machine went down. The system's log tells whether it ran out of memory."
SILENT = "It fell silent: it was killed, or lost its machine or its access to the state."


@stored("job source host pid file_version state since seen_at error writer complete_through")
@dataclass(frozen=True, kw_only=True)
class Run:
    """The record of one run of a job, which the job renews while it lives."""

    job: JobName
    source: str | None  # of a capture
    host: str
    pid: int
    file_version: str | None  # None for a pipeline that was given as a dict
    state: JobState
    since: datetime
    seen_at: datetime  # when it last wrote this, by its own clock
    error: str | None = None
    writer: str | None = None  # the name in a capture's checkpoints
    complete_through: datetime | None = None  # of what a capture has put into Kafka

    @property
    def is_alive(self) -> bool:
        return self.state in ("running", "waiting")

    def is_silent(self, now: datetime) -> bool:
        """Return whether the record is stale. A time far ahead of the reader's clock counts as stale too."""
        return abs(now - self.seen_at) > SILENCE

    def as_seen(self, is_locked: bool | None, host: str, now: datetime) -> "Run":
        """Return the run as a reader on `host` should report it.

        A process holds its lock until it dies. `is_locked` is None if the reader cannot reach that lock.
        """
        if not self.is_alive or is_locked:
            return self
        # Some network disks do not show one machine's locks to another.
        if is_locked is False and (host == self.host or self.is_silent(now)):
            return replace(self, state="killed", error=KILLED)
        return replace(self, state="unknown", error=SILENT) if self.is_silent(now) else self


def file_version(content: bytes) -> str:
    """Return the start of what `sha256sum` prints for the pipeline file."""
    return hashlib.sha256(content).hexdigest()[:12]
