"""Reports which table the job on this thread is working on, so that a crash can be traced to that table."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar

from lakeflow_cdc.model.names import TableName

Watcher = Callable[[TableName], AbstractContextManager[None]]
# If a watcher is set, it wraps each piece of work on a table.
watcher = ContextVar[Watcher | None]("watcher", default=None)


def at_work_on(table: TableName) -> AbstractContextManager[None]:
    """Mark a block as work on the table. Raise TableError if work on that table is known to kill the job."""
    watch = watcher.get()
    return watch(table) if watch else nullcontext()
