"""Keeps a job that has been replaced from doing harm with a write that it had begun.

Its control table refuses the write. A table in the lake cannot always do so, and is copied again if one lands.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from lakeflow_cdc.control.control import Control
from lakeflow_cdc.control.locking.fencing_token import FencingToken
from lakeflow_cdc.control.locking.open_writes import History
from lakeflow_cdc.model.errors import FencedError, OutdatedError
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.telemetry.logs import log, log_and_continue
from lakeflow_cdc.telemetry.outages import passed_over


@dataclass(frozen=True)
class Fence:
    control: Control
    history: History
    token: FencingToken

    def __post_init__(self) -> None:
        if self.is_leased and (store := self.control.stores.get(self.token.job)):
            store.fence = self.token.require

    @classmethod
    def take(cls, control: Control, history: History, job: str) -> "Fence":
        """The caller must hold the job's lock, and must not have read anything yet."""
        fence = cls(control, history, FencingToken.begin(job, control.tokens_of(job), control.locks.require_leases))
        if fence.is_leased and fence.token.follows_another:
            if store := control.stores.get(job):
                store.seal()
            control.open_writes.adopt(job, history)
        return fence

    @classmethod
    @contextmanager
    def held(cls, control: Control, history: History, job: str) -> Iterator["Fence"]:
        """Serves a job that comes and goes. If the block ends well, the next job has nothing to take over."""
        fence = cls.take(control, history, job)
        yield fence
        fence.token.end()

    @property
    def is_leased(self) -> bool:
        """A file lock stays with a paused job, so only a lease can pass from one."""
        return not self.control.locks.cover_every_job

    @contextmanager
    def writing(self, table: TableName, sign: Callable[[str], Sequence[str]] = lambda name: [name]) -> Iterator[None]:
        """`sign` has the block's commits bear the fencing token, and gives all that they can be known by."""
        token, writes = self.token, self.control.open_writes
        # Noted first: a successor then finds the note, or this job finds that it has one.
        note = writes.open(token.job, table, sign(token.name)) if self.is_leased else None
        may_have_written = False
        try:
            token.require()
            may_have_written = True
            yield
        except FencedError:
            may_have_written = False
            raise
        finally:
            if may_have_written:  # which also covers a commit that takes no signature
                self.require_unreplaced([table])
            if note:
                writes.close(token.job, note)

    def require_unreplaced(self, written: Collection[TableName]) -> None:
        """After commits to those tables. If this job has been replaced meanwhile, they are copied again.

        The fast path needs no note. It reads a version, requires the token, and commits only on top of that version.
        """
        if written and self.token.is_over:
            self._copy_again(*written)
            self.token.require()

    def look(self, due_only: bool = False) -> None:
        """Looks for the writes that replaced jobs left open. A replaced job leaves that to its successor."""
        tables = []
        with log_and_continue("Looking for late writes"):
            if self.is_leased and not self.token.is_over:
                tables = self.control.open_writes.watched(due_only)
        for table in tables:
            with passed_over(f"Looking for a late write to {table}"):
                self._look_at(table)

    def require_no_late_write(self, tables: Collection[TableName]) -> None:
        """Serves only for staging tables, whose names are used once."""
        watched = self.control.open_writes.watched(due_only=False) if self.is_leased else []
        if any(self._look_at(table) for table in watched if table in tables):
            raise OutdatedError("A job that had been replaced wrote to its new copy late.")

    def _look_at(self, table: TableName) -> bool:
        is_in_use = bool(self._copies_in(table))
        return self.control.open_writes.look(table, self.history, is_in_use, partial(self._copy_again, table))

    def _copies_in(self, *tables: TableName) -> list[Copy]:
        copies, wanted = (known.copy for known in self.control.copies.read().values()), set(tables)
        return [copy for copy in copies if copy and wanted & {copy.route.target, copy.staging}]

    def _copy_again(self, *tables: TableName) -> None:
        self.control.requests.record((copy, "resnapshot") for copy in self._copies_in(*tables))
        for table in tables:
            log.warning("A job that had been replaced may have written to %s, so it will be copied again", table)
