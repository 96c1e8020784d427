"""Confines an error in one table's copy to that table, so that the other tables of its wave continue."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from lakeflow_cdc.control.control import Control
from lakeflow_cdc.model.error_policy import blame, cause_of, has_lost_spark, is_retryable
from lakeflow_cdc.model.errors import (
    DeniedError,
    LakeflowError,
    RetryableTableError,
    SourceError,
    TableError,
    TransientError,
)
from lakeflow_cdc.model.spark_errors import is_of_spark
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.model.state.failures import Work
from lakeflow_cdc.model.state.progress import Halt
from lakeflow_cdc.sources.protocol import ChangeSource, Session, TableSource
from lakeflow_cdc.telemetry.logs import report_halt

_Result = TypeVar("_Result")


@contextmanager
def reading_from(source: ChangeSource, session: Session) -> Iterator[None]:
    """Blame a source's error on the table that is being read, unless the source fails a new connection too.

    A table that is corrupt or locked gives errors that look like a server's.
    """
    try:
        yield
    except Exception as error:
        if not (isinstance(source, TableSource) and _is_source_error(error)):
            raise
        session.now()  # raises if a restart has ended the session
        with source.connect() as probe:
            probe.low_watermark()
            if not probe.wait_until_visible():
                raise
        raise (RetryableTableError if is_retryable(error) else LakeflowError)(cause_of(error)) from error


def _is_source_error(error: Exception) -> bool:
    if is_of_spark(error):  # the snapshot's tasks use no Kafka, so the source is all that they share
        return blame(error) != "table" and not has_lost_spark(error)
    return isinstance(error, SourceError | TransientError)


@dataclass(frozen=True)
class CopyFailure:
    """The result of work on a copy that met an error. The wave reads that copy no further."""

    copy: Copy
    error: Exception | None  # None if the copy was halted, so that there is nothing to retry


def partition_failures(results: Iterable[_Result | CopyFailure]) -> tuple[list[_Result], list[CopyFailure]]:
    """Return the successes and the failures."""
    successes, failures = list[_Result](), list[CopyFailure]()
    for result in results:
        if isinstance(result, CopyFailure):
            failures.append(result)
        else:
            successes.append(result)
    return successes, failures


@dataclass(frozen=True)
class Faults:
    """Turns a table's errors into `CopyFailure` values, and records the attempts on each copy."""

    control: Control
    sources: Mapping[str, ChangeSource]
    sessions: Mapping[str, Session]

    def begin_attempt(self, copy: Copy) -> None:
        """Record that work on the copy starts. An attempt that never ends counts as a death when the job restarts."""
        self.control.attempts["snapshot"].begin({copy.id: Work(str(copy.route))})

    def end_attempts(self, copies: Iterable[Copy], failures: Iterable[CopyFailure]) -> None:
        errors = {failure.copy.id: failure.error for failure in failures}
        self.control.attempts["snapshot"].end({copy.id: errors.get(copy.id) for copy in copies})

    def attempt(self, copy: Copy, work: Callable[[], _Result]) -> _Result | CopyFailure:
        """Return the result of `work`, or a failure if it raises an error that is the table's. Raise any other error.

        An error that no retry can repair halts the copy at once.
        """
        try:
            return work()
        except Exception as error:
            return self.failure(copy, error)

    def failure(self, copy: Copy, error: Exception) -> CopyFailure:
        """Do with an error what `attempt` does with the error of its work."""
        if blame(error) != "table":
            raise error
        if isinstance(error, TableError) and not isinstance(error, DeniedError):
            self._halt(copy, error)
            return CopyFailure(copy, None)
        return CopyFailure(copy, error)

    @contextmanager
    def reading(self, copy: Copy) -> Iterator[None]:
        """Apply `reading_from` to the copy's source."""
        with reading_from(self.sources[copy.table.source], self.sessions[copy.table.source]):
            yield

    def _halt(self, copy: Copy, error: TableError) -> None:
        halt = self.control.stamped(copy, Halt.of(error))
        self.control.copies.record(halted=[(copy.route, halt)])
        route_state = self.control.route_states().get(copy.route)
        report_halt(copy.route, halt, route_state.recopy_obstacle if route_state else None)
