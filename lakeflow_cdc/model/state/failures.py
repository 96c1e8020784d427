"""What has gone wrong with one table's work since it last succeeded, and when that work is tried again."""

from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from lakeflow_cdc.model.error_policy import is_out_of_memory, remedy_for
from lakeflow_cdc.model.stored import stored

MAX_ERRORS = 3
RETRYABLE_TIMEOUT_SECONDS = 120.0  # for an error that reads like an outage
RETRY_SECONDS = (0.5, 8.0)  # the shortest pause and the longest
STOPPED_RETRY_SECONDS = (15.0, 300.0)
DEATHS_BEFORE_ALONE, MAX_DEATHS = 2, 5
# A table whose job has died with it alone waits until the next one has lived this long without it. So a job that is
# killed from outside, again and again, adds nothing to the table's count.
SURVIVAL_SECONDS = 60.0


@stored("name version bytes is_resumable")
@dataclass(frozen=True)
class Work:
    """A piece of work that a job is about to attempt."""

    name: str
    version: int | None = None  # the table's version before the step was first attempted
    bytes: int = 0  # of that step
    is_resumable: bool = True  # whether `resume` applies, which it does only to a route that has a copy


@stored("work since resumes errors deaths cause is_stopped retry_at")
@dataclass(frozen=True)
class Failures:
    """The errors and the job deaths that one piece of work has met since it last succeeded."""

    work: Work
    since: datetime
    resumes: int = 0  # how often `resume` had been run by then. One more run clears the counts.
    errors: int = 0
    deaths: int = 0  # of the job, during an attempt
    cause: str | None = None  # of the last error
    is_stopped: bool = False
    retry_at: datetime | None = None  # None is never

    def after_error(self, cause: str, is_retryable: bool, now: datetime) -> "Failures":
        errors, seconds = self.errors + 1, (now - self.since).total_seconds()
        is_stopped = self.is_stopped or (
            errors >= MAX_ERRORS and (not is_retryable or seconds >= RETRYABLE_TIMEOUT_SECONDS)
        )
        # A pause as long as the failures have lasted doubles each time.
        shortest, longest = STOPPED_RETRY_SECONDS if is_stopped else RETRY_SECONDS
        retry_at = now + timedelta(seconds=min(max(seconds, shortest), longest))
        return replace(self, errors=errors, cause=cause, is_stopped=is_stopped, retry_at=retry_at)

    def after_death(self, now: datetime) -> "Failures":
        died = replace(self, deaths=self.deaths + 1)
        if not died.is_fatal:
            return died
        return replace(died, is_stopped=True, retry_at=None if self.work.is_resumable else now + timedelta(days=1))

    def at_start(self, now: datetime) -> "Failures":
        """Return the failures for a job that starts. It retries at once, since the cause may have been removed."""
        if self.is_fatal:
            return self
        return replace(self, retry_at=now + timedelta(seconds=SURVIVAL_SECONDS * (self.deaths > DEATHS_BEFORE_ALONE)))

    def is_due(self, now: datetime) -> bool:
        return self.retry_at is not None and self.retry_at <= now

    @property
    def awaited_retry(self) -> datetime | None:
        """The time of the retry that a finite run waits for. Such a run does not wait for a stopped table."""
        return None if self.is_stopped else self.retry_at

    @property
    def is_fatal(self) -> bool:
        """Whether the work is taken to kill the job. It waits for `resume`, or for a day if `resume` does not apply."""
        return self.deaths >= MAX_DEATHS

    @property
    def is_suspect(self) -> bool:
        """Whether the work must be tried alone, so that the next death shows whether it is the cause."""
        return self.deaths >= DEATHS_BEFORE_ALONE

    @property
    def may_be_too_large(self) -> bool:
        return self.is_suspect or is_out_of_memory(self.cause or "")

    @property
    def needs_same_version(self) -> bool:
        """Whether the step may have to be split, which is safe only while its table has the version from before it."""
        return self.work.version is not None and (self.deaths > 0 or self.may_be_too_large)

    @property
    def reason(self) -> str:
        if self.is_fatal:
            then = "run `resume`; or run `resnapshot`" if self.work.is_resumable else "it is tried again once a day"
            return (
                f"The job died {self.deaths} times in a row while it worked on this table, the last "
                f"{self.deaths - DEATHS_BEFORE_ALONE} times with no other. It may have run out of memory. "
                f"Give the job more, and {then}."
            )
        if not self.cause:
            return "The job died while it worked on this table. It is tried again."
        if not self.is_stopped:
            return f"Its last attempt failed, and it is tried again: {self.cause}"
        return (
            f"It keeps failing: {self.cause} {remedy_for(self.cause)} It is tried again at least every "
            f"{STOPPED_RETRY_SECONDS[1] / 60:g} minutes{', and at once after `resume`' * self.work.is_resumable}."
        )
