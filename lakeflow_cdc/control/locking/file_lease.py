"""A lease where a folder can do no more than make, list and delete files, as in a Databricks volume."""

import random
import time
import uuid
from itertools import count
from threading import Event

from lakeflow_cdc.control.locking import renewal
from lakeflow_cdc.storage.folder import Folder
from lakeflow_cdc.telemetry.failpoints import failpoint


class FileLease(renewal.RenewedLease):
    """Each side makes its file and then lists the folder, so of two that come together at least one sees the other.

    The holder keeps replacing its file. A newcomer deletes one that has stayed for LEASE_SECONDS by its own clock.
    """

    def __init__(self, folder: Folder, lost: Event) -> None:
        super().__init__(folder, lost)
        holder = uuid.uuid4().hex
        self._names = (f"{holder}.{number}" for number in count())
        self._own: set[str] = set()
        self._first_seen: dict[str, float] = {}

    def _take(self) -> bool:
        self._folder.make()
        now = time.monotonic()
        self._first_seen = {name: self._first_seen.get(name, now) for name in self._folder.names()}
        if any(now < seen + renewal.LEASE_SECONDS for seen in self._first_seen.values()):
            return False
        self._folder.delete_files(list(self._first_seen))
        failpoint("lease.announce", lease=self)
        if not self._announce():
            self._withdraw()
            time.sleep(random.random())  # so that the two do not meet again
            return False
        return True

    def _renew(self) -> bool:
        return self._is_held() and self._announce()

    def _give_up(self) -> bool:
        was_held = self._is_held()
        self._withdraw()
        return was_held

    def _is_held(self) -> bool:
        return bool(self._own & set(self._folder.names()))

    def _announce(self) -> bool:
        """Whether the folder then holds no file of another."""
        self._own.add(name := next(self._names))
        with self._folder.create_file(name):
            pass
        self._folder.delete_files(list(self._own - {name}))
        self._own = {name}
        return self._folder.names() == [name]

    def _withdraw(self) -> None:
        self._folder.delete_files(list(self._own))
