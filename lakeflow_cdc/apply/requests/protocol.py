"""What a command implements to have apply do its work, and what apply gives that work."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from threading import Event
from typing import Any, ClassVar, Generic, Protocol, TypeVar

from filelock import BaseFileLock

from lakeflow_cdc.apply.write.executor import JobEndingError
from lakeflow_cdc.config.watch import require_current
from lakeflow_cdc.context import Context
from lakeflow_cdc.control.locking.fence import Fence
from lakeflow_cdc.model.errors import LakeflowError
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.sources.protocol import ChangeSource
from lakeflow_cdc.storage.folder import Folder
from lakeflow_cdc.telemetry.failpoints import failpoint
from lakeflow_cdc.topic.client import Topic

Result = TypeVar("Result")


class Request(ABC, Generic[Result]):
    """Work that apply does for a command. A subclass is a frozen dataclass, whose fields are stored as JSON."""

    kind: ClassVar[str]  # the name under which it is stored
    result_type: ClassVar[Any]

    @abstractmethod
    def carry_out(self, apply: "Access") -> Result:
        """Do the work. After a crash this is called again, and the targets may have changed in between."""


RequestKinds = Callable[[], Mapping[str, type[Request[Any]]]]  # It is pickled with the batch handler.


class Holds(Protocol):
    def holding(self, targets: Collection[TableName], finish_steps: bool) -> AbstractContextManager[None]: ...


@dataclass(frozen=True)
class Access:
    """Apply's means to write, as one request gets them."""

    context: Context
    sources: Mapping[str, ChangeSource]
    topics: Mapping[str, Topic]
    fence: Fence
    stop: Event
    files: Folder  # what the command has stored with the request
    _is_waiting: Callable[[], bool]  # false once the command has withdrawn the request
    _holds: Holds
    _lock: BaseFileLock = field(repr=False)  # A job that is ending waits for this lock.

    @contextmanager
    def holding(self, targets: Collection[TableName], finish_steps: bool = True) -> Iterator[None]:
        """Keep apply from moving or writing the targets during the block, and record a consistent cut afterwards.

        With `finish_steps`, the block begins only once no step is left half done, since it may need an earlier version.
        """
        with self._before_the_job_ends(), self._holds.holding(targets, finish_steps):
            failpoint("request.held", targets=targets)
            self._require_permission()
            if not self._is_waiting():
                raise LakeflowError("The request was withdrawn, so nothing was changed.")
            yield

    @contextmanager
    def writing(self, table: TableName) -> Iterator[None]:
        """Surround a write to a table of the lake. A target must be held.

        Before a target's rows change, record a `repair` or an `erase` in `control.requests`. Otherwise the change is
        taken for an outside edit.
        """
        with self._before_the_job_ends(), self.context.control.locks.table(table):
            require_current(self.context.config)
            with self.fence.writing(table, self.context.signatures.sign):
                yield

    @contextmanager
    def dropping(self, table: TableName) -> Iterator[None]:
        """Surround the drop of a table. Unlike a write, it leaves no commit that a successor could look for."""
        with self._before_the_job_ends(), self.context.control.locks.table(table):
            self._require_permission()
            yield

    @contextmanager
    def between_batches(self) -> Iterator[None]:
        """Surround a write to apply's own records. All tables wait for the block, so it must be short."""
        with self._before_the_job_ends(), self.context.control.locks.named("batch"):
            self._require_permission()
            yield

    @contextmanager
    def _before_the_job_ends(self) -> Iterator[None]:
        with self._lock:
            if self.stop.is_set():
                raise JobEndingError
            yield

    def _require_permission(self) -> None:
        self.fence.token.require()
        self.context.control.locks.require_leases()
