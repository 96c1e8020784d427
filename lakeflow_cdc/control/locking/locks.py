"""Decides who may write. File locks serve the jobs of one machine, and leases serve a state that machines share."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event

from filelock import BaseFileLock, FileLock, Timeout

from lakeflow_cdc.control.locking.lease import Lease
from lakeflow_cdc.control.locking.range_lock import RangeLock
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.storage.folder import Folder
from lakeflow_cdc.telemetry.logs import log
from lakeflow_cdc.telemetry.meters import waiting
from lakeflow_cdc.waiting import wait_until


@dataclass(frozen=True)
class Locks:
    """The locks of one pipeline. `folder` is local and has the lock files, and the leases are in `state`."""

    folder: Path
    state: Folder
    cover_every_job: bool = True  # whether `named` and `table` also keep out jobs on other machines
    _leases: list[Lease] = field(default_factory=list, compare=False)  # the leases that `job` holds at present

    def named(self, name: str) -> BaseFileLock:
        self.folder.mkdir(parents=True, exist_ok=True)
        return FileLock(self.folder / f"{name}.lock")

    def table(self, name: TableName) -> RangeLock:
        """Return the lock to hold while writing to that table of the lake. Raise if a lease forbids writing."""
        self.require_leases()
        return self._of_table(name)

    def wait_for_table(self, name: TableName) -> None:
        with self._of_table(name):
            pass

    def require_leases(self) -> None:
        """Raise if one of this job's leases is lost, or has not been renewed in time."""
        for lease in list(self._leases):
            lease.require()

    def _of_table(self, name: TableName) -> RangeLock:
        byte = int.from_bytes(hashlib.sha256(str(name).encode()).digest()[:7])
        return RangeLock(self.folder / "tables.lock", byte)

    @contextmanager
    def job(
        self, job: str, stop: Event, wait: bool = True, is_needed: Callable[[], bool] | None = None
    ) -> Iterator[bool]:
        """Hold the job's lock during the block, and yield whether the lock was acquired.

        Wait until no other such job runs on this pipeline. Yield False if `stop` is set first, or if the lock is taken
        and `wait` is false. If the lease is lost later, set `stop`.

        With `is_needed`, the other job may do the caller's work. The wait is then silent, and ends once that is false.
        """

        def acquire(attempt: Callable[[], bool]) -> bool:
            if stop.is_set():
                return False
            if (at_once := attempt()) or not wait:
                return at_once
            if is_needed:
                while not stop.wait(0.5) and is_needed():
                    if attempt():
                        return True
                return False
            log.info("Another %s is running on this pipeline; waiting for it to end", job)
            with waiting():
                return bool(wait_until(attempt, every=0.5, stop=stop))

        with ExitStack() as stack:
            lock = self.named(job)
            stack.callback(lock.release)
            held = acquire(lambda: _try_to_lock(lock))
            if held and not self.cover_every_job:
                lease = Lease(self.state / "leases" / job, stop)
                if held := acquire(lease.try_to_take):
                    stack.callback(lease.release)
                    self._leases.append(lease)
                    stack.callback(self._leases.remove, lease)
            yield held


def _try_to_lock(lock: BaseFileLock) -> bool:
    try:
        lock.acquire(blocking=False)
    except Timeout:
        return False
    return True
