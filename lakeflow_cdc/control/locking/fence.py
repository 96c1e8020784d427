"""Keeps a replaced job from doing harm with a write that it had already begun.

The job's control table refuses such a late write. A table in the lake cannot always refuse it, and gets a new copy if a
late write lands.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from lakeflow_cdc.control.control import Control
from lakeflow_cdc.control.locking.fencing_token import FencingToken
from lakeflow_cdc.control.locking.open_writes import CommitHistory
from lakeflow_cdc.model.errors import FencedError, OutdatedError
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.telemetry.logs import log, log_and_continue
from lakeflow_cdc.telemetry.outages import log_table_error_and_continue


@dataclass(frozen=True)
class Fence:
    """One job's fencing token, with the checks that the job makes around its writes."""

    control: Control
    history: CommitHistory
    token: FencingToken

    def __post_init__(self) -> None:
        if self.is_leased and (store := self.control.stores.get(self.token.job)):
            store.fence = self.token.require

    @classmethod
    def take(cls, control: Control, history: CommitHistory, job: str) -> "Fence":
        """Fence off the job's predecessor. The caller must hold the job's lock, and must not have read anything yet."""
        fence = cls(control, history, FencingToken.begin(job, control.tokens_of(job), control.locks.require_leases))
        if fence.is_leased and fence.token.follows_another:
            if store := control.stores.get(job):
                store.seal()
            control.open_writes.adopt(job, history)
        return fence

    @classmethod
    @contextmanager
    def held(cls, control: Control, history: CommitHistory, job: str) -> Iterator["Fence"]:
        """Hold the fence during the block. If the block succeeds, the next job has nothing to take over."""
        fence = cls.take(control, history, job)
        yield fence
        fence.token.end()

    @property
    def is_leased(self) -> bool:
        """Whether another job can take over from this one. A paused job loses a lease, but keeps a file lock."""
        return not self.control.locks.cover_every_job

    @contextmanager
    def writing(self, table: TableName, sign: Callable[[str], Sequence[str]] = lambda name: [name]) -> Iterator[None]:
        """Surround a write to the table, so that a late commit is detected.

        `sign` makes the block's commits carry the fencing token, and returns every signature that they may carry.
        """
        token, writes = self.token, self.control.open_writes
        # The write is recorded first. Either a successor then finds the record, or this job finds the successor.
        open_write = writes.open(token.job, table, sign(token.name)) if self.is_leased else None
        may_have_written = False
        try:
            token.require()
            may_have_written = True
            yield
        except FencedError:
            may_have_written = False
            raise
        finally:
            if may_have_written:  # this check also covers a commit that can carry no signature
                self.require_unreplaced([table])
            if open_write:
                writes.close(token.job, open_write)

    def require_unreplaced(self, written: Collection[TableName]) -> None:
        """Call this after committing to tables. If this job has been replaced, request new copies of them and raise.

        The fast path needs no record of an open write. It reads a version, checks the token, and commits only on top of
        that version.
        """
        if written and self.token.is_over:
            self._copy_again(*written)
            self.token.require()

    def check_late_writes(self, due_only: bool = False) -> None:
        """Check whether a write that a replaced job left open has landed. A replaced job skips this check."""
        tables = []
        with log_and_continue("Looking for late writes"):
            if self.is_leased and not self.token.is_over:
                tables = self.control.open_writes.watched(due_only)
        for table in tables:
            with log_table_error_and_continue(f"Looking for a late write to {table}"):
                self._has_late_write(table)

    def require_no_late_write(self, tables: Collection[TableName]) -> None:
        """Raise if a late write has ever landed in one of the tables.

        Only for staging tables, whose names are used once.
        """
        watched = self.control.open_writes.watched(due_only=False) if self.is_leased else []
        if any(self._has_late_write(table) for table in watched if table in tables):
            raise OutdatedError("A job that had been replaced wrote to its new copy late.")

    def _has_late_write(self, table: TableName) -> bool:
        is_in_use = bool(self._copies_in(table))
        return self.control.open_writes.check(table, self.history, is_in_use, partial(self._copy_again, table))

    def _copies_in(self, *tables: TableName) -> list[Copy]:
        copies, wanted = (copied.copy for copied in self.control.copies.read().values()), set(tables)
        return [copy for copy in copies if copy and wanted & {copy.route.target, copy.staging}]

    def _copy_again(self, *tables: TableName) -> None:
        self.control.requests.record((copy, "resnapshot") for copy in self._copies_in(*tables))
        for table in tables:
            log.warning("A job that had been replaced may have written to %s, so it will be copied again", table)
