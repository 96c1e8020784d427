"""A lock where there are no file locks. It is a Delta table, because a Delta commit is a compare-and-swap."""

import time
import uuid
from contextlib import suppress
from threading import Event, Thread

import pyarrow as pa
from deltalake import CommitProperties, DeltaTable
from deltalake.exceptions import CommitFailedError, DeltaError

from lakeflow_cdc.control.store import PROPERTIES
from lakeflow_cdc.model.errors import LakeflowError
from lakeflow_cdc.storage.delta_log import has_commits, open_delta
from lakeflow_cdc.storage.folder import Folder

LEASE_SECONDS = 45.0
_HOLDER = "lakeflow-cdc.holder"
_SCHEMA = pa.schema([("unused", pa.int32())])


class Lease:
    """Its holder commits again and again. A newcomer that sees no commit for LEASE_SECONDS takes over.

    Each side goes by its own clock, so the clocks need not agree.
    """

    def __init__(self, folder: Folder, lost: Event) -> None:
        self._folder, self._lost = folder, lost
        self._seen: tuple[int, float] | None = None  # a version, and when it was first seen
        self._released = Event()
        self._renewals = Thread(target=self._renew, daemon=True)
        self._id, self._is_lost = uuid.uuid4().hex, False

    def try_to_take(self) -> bool:
        if not has_commits(self._folder):
            options = self._folder.delta_options
            DeltaTable.create(
                self._folder.location, _SCHEMA, "ignore", configuration=PROPERTIES, storage_options=options
            )
        table = open_delta(self._folder)
        if self._seen is None or self._seen[0] != table.version():
            self._seen = table.version(), time.monotonic()
        if (_holder(table) and time.monotonic() < self._seen[1] + LEASE_SECONDS) or not self._commit(table, self._id):
            return False
        self._renewals.start()
        return True

    def release(self) -> None:
        self._released.set()
        self._renewals.join()
        if self._is_lost or not self._pass_on(""):
            raise LakeflowError(f"Another job has taken over the lease at {self._folder.location}.")

    def _renew(self) -> None:
        while not self._released.wait(LEASE_SECONDS / 5):
            with suppress(DeltaError, OSError):  # while the store is away, the job cannot write either
                if not self._pass_on(self._id):
                    self._is_lost = True
                    self._lost.set()
                    return

    def _pass_on(self, holder: str) -> bool:
        """False if it is no longer this one's. It looks first, since a commit that gave an error may have landed."""
        table = open_delta(self._folder)
        return _holder(table) == self._id and (self._commit(table, holder) or self._pass_on(holder))

    def _commit(self, table: DeltaTable, holder: str) -> bool:
        """False if anyone has committed since that version."""
        properties = CommitProperties(custom_metadata={_HOLDER: holder}, max_commit_retries=0)
        version = table.version()
        try:
            table.create_write_transaction([], "append", table.schema(), commit_properties=properties)
        except CommitFailedError:
            if open_delta(self._folder).version() == version:
                raise
            return False
        return True


def _holder(table: DeltaTable) -> str | None:
    return next(iter(table.history(1))).get(_HOLDER)
