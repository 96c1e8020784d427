"""Gives an error in one table's copy to that table, so that the others of its wave go on."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from lakeflow_cdc.control.control import Control
from lakeflow_cdc.model.error_policy import blame, cause_of, has_lost_spark, is_retryable
from lakeflow_cdc.model.errors import DeniedError, LakeflowError, PassingError, SourceError, TableError, TransientError
from lakeflow_cdc.model.spark_errors import is_of_spark
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.model.state.failures import Work
from lakeflow_cdc.model.state.progress import Halt
from lakeflow_cdc.sources.protocol import ChangeSource, Session, TableSource
from lakeflow_cdc.telemetry.logs import report_halt


@contextmanager
def reading_from(source: ChangeSource, session: Session) -> Iterator[None]:
    """Around the reading of one table. An error of the source is everyone's only if the source does not serve others.

    A table that is corrupt or locked gives errors that read like those of a server.
    """
    try:
        yield
    except Exception as error:
        if not (isinstance(source, TableSource) and _is_of_the_source(error)):
            raise
        session.now()  # which a restart has ended
        with source.connect() as other:
            other.position()
            if not other.wait_until_visible():
                raise
        raise (PassingError if is_retryable(error) else LakeflowError)(cause_of(error)) from error


def _is_of_the_source(error: Exception) -> bool:
    if is_of_spark(error):  # whose tasks talk to no Kafka here
        return blame(error) != "table" and not has_lost_spark(error)
    return isinstance(error, SourceError | TransientError)


class Faults:
    """The attempts of one wave. Those that are not ended count as a death, if the job starts again."""

    def __init__(self, control: Control, sources: Mapping[str, ChangeSource], sessions: Mapping[str, Session]) -> None:
        self._control, self._sources, self._sessions = control, sources, sessions
        self._outcomes: dict[str, Exception | None] = {}
        self.failed: set[str] = set()  # the ids of the copies that must not be read further

    def begin(self, copy: Copy) -> None:
        self._control.attempts["snapshot"].begin({copy.id: Work(str(copy.route))})
        self._outcomes[copy.id] = None

    def end(self) -> None:
        self._control.attempts["snapshot"].end(self._outcomes)

    @contextmanager
    def of(self, copy: Copy) -> Iterator[None]:
        """An error that is the table's ends only the block."""
        try:
            yield
        except Exception as error:
            if blame(error) != "table":
                raise
            self.failed.add(copy.id)
            if isinstance(error, TableError) and not isinstance(error, DeniedError):
                self._halt(copy, error)
            else:
                self._outcomes[copy.id] = error

    @contextmanager
    def reading(self, copy: Copy) -> Iterator[None]:
        with reading_from(self._sources[copy.table.source], self._sessions[copy.table.source]):
            yield

    def _halt(self, copy: Copy, error: TableError) -> None:
        halt = self._control.stamped(copy, Halt.of(error))
        self._control.copies.record(halted=[(copy.route, halt)])
        route_state = self._control.route_states().get(copy.route)
        report_halt(copy.route, halt, route_state.recopy_obstacle if route_state else None)
