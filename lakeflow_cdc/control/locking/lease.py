"""`Lease`: a job's lock for a state without file locks, such as S3 or a Databricks volume."""

import random
import time
import uuid
from contextlib import suppress
from itertools import count
from threading import Event, Thread

from lakeflow_cdc.control.locking import legacy_lease
from lakeflow_cdc.model.errors import FencedError, LakeflowError, TransientError
from lakeflow_cdc.storage.folder import Folder
from lakeflow_cdc.telemetry.failpoints import failpoint

LEASE_SECONDS = 45.0
_USABLE_SHARE = 0.8  # of LEASE_SECONDS. The rest lets a write that has begun end before a newcomer takes over.


class Lease:
    """A lock that expires unless its holder renews it. The store only has to create, list and delete files.

    A contender creates its file and then lists the folder, so of two that come together at least one sees the other.
    The holder renews the lease by replacing its file with one of a new name. A newcomer deletes a file that has stayed
    for LEASE_SECONDS. Each process goes by its own clock, so the clocks need not agree.
    """

    def __init__(self, folder: Folder, lost: Event) -> None:
        """`lost` is set if a renewal finds that another job has taken over."""
        self._folder, self._lost = folder, lost
        holder = uuid.uuid4().hex
        self._new_names = (f"{holder}.{number}" for number in count())
        self._created_files: set[str] = set()  # more than one after a renewal that failed halfway
        self._first_seen: dict[str, float] = {}  # when this process first listed each file of another job
        self._renewed_at, self._is_lost = 0.0, False
        self._released = Event()
        self._renewals = Thread(target=self._keep_renewing, daemon=True)

    def try_to_take(self) -> bool:
        """Take the lease if it is free or has expired, and keep renewing it until `release`."""
        self._renewed_at = time.monotonic()
        if not self._clear_if_expired():
            return False
        failpoint("lease.announce", lease=self)
        if not self._announce():
            self._withdraw()
            time.sleep(random.random())  # so that the two contenders do not meet again
            return False
        self._renewals.start()
        return True

    def require(self) -> None:
        """Raise unless the holder may begin a write. The tables can be reachable while the lease's store is not."""
        if self._is_lost:
            raise self._taken_over()
        if time.monotonic() > self._renewed_at + LEASE_SECONDS * _USABLE_SHARE:
            raise TransientError(
                f"The lease at {self._folder.location} has not been renewed in time. Nothing is written until it is."
            )

    def release(self) -> None:
        """Give up the lease. Raise FencedError if another job had taken it over."""
        self._released.set()
        self._renewals.join()
        was_held = self._is_held()
        self._withdraw()
        if self._is_lost or not was_held:
            raise self._taken_over()

    def _clear_if_expired(self) -> bool:
        """Empty the folder and return True, unless it has a file that is newer than LEASE_SECONDS."""
        self._folder.make()
        files, now = self._files(), time.monotonic()
        self._first_seen = {name: self._first_seen.get(name, now) for name in files}
        if any(now < first_seen + LEASE_SECONDS for first_seen in self._first_seen.values()):
            return False
        self._folder.delete_files(files)
        legacy_lease.remove(self._folder)
        return True

    def _keep_renewing(self) -> None:
        while not self._released.wait(LEASE_SECONDS / 5):
            began = time.monotonic()  # no newcomer can have seen the renewal before this time
            with suppress(LakeflowError, OSError):
                failpoint("lease.renew", lease=self)
                if not (self._is_held() and self._announce()):
                    self._is_lost = True
                    self._lost.set()
                    return
                self._renewed_at = began

    def _announce(self) -> bool:
        """Replace this job's file with a new one. Return whether the folder then has no file of another job."""
        self._created_files.add(name := next(self._new_names))
        with self._folder.create_file(name):
            pass
        failpoint("lease.announced", lease=self)
        self._folder.delete_files(list(self._created_files - {name}))
        self._created_files = {name}
        return self._files() == [name]

    def _withdraw(self) -> None:
        self._folder.delete_files(list(self._created_files))

    def _is_held(self) -> bool:
        return not self._created_files.isdisjoint(self._folder.names())

    def _files(self) -> list[str]:
        """List the files by which jobs claim the lease. A job of an earlier release claims it with a Delta commit."""
        names = self._folder.names()
        if legacy_lease.LOG in names:
            names.remove(legacy_lease.LOG)
            names += legacy_lease.held_commit(self._folder)
        return names

    def _taken_over(self) -> FencedError:
        return FencedError(f"Another job has taken over the lease at {self._folder.location}.")
