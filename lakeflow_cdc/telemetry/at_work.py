"""Tells which table's changes the job on this thread is working on, to whoever has to know if it dies."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar

from lakeflow_cdc.model.names import TableName

Watcher = Callable[[TableName], AbstractContextManager[None]]
watcher = ContextVar[Watcher | None]("watcher", default=None)


def at_work_on(table: TableName) -> AbstractContextManager[None]:
    """Raises TableError if that work is known to kill the job."""
    watch = watcher.get()
    return watch(table) if watch else nullcontext()
