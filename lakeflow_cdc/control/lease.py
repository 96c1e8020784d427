"""A lock where there are no file locks. It is a Delta table, because a Delta commit is a compare-and-swap."""

import time
from threading import Event, Thread

import pyarrow as pa
from deltalake import CommitProperties, DeltaTable
from deltalake.exceptions import CommitFailedError, DeltaError

from lakeflow_cdc.control.store import PROPERTIES
from lakeflow_cdc.model.errors import LakeflowError
from lakeflow_cdc.storage.delta_log import has_commits, open_delta
from lakeflow_cdc.storage.folder import Folder

LEASE_SECONDS = 45.0
_HELD = "lakeflow-cdc.held"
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
        self._failure: Exception | None = None

    def try_to_take(self) -> bool:
        if not has_commits(self._folder):
            options = self._folder.delta_options
            DeltaTable.create(
                self._folder.location, _SCHEMA, "ignore", configuration=PROPERTIES, storage_options=options
            )
        self._table = open_delta(self._folder)
        if self._seen is None or self._seen[0] != self._table.version():
            self._seen = self._table.version(), time.monotonic()
        held = next(iter(self._table.history(1))).get(_HELD) == "true"
        if held and time.monotonic() < self._seen[1] + LEASE_SECONDS:
            return False
        try:
            self._commit("true")
        except CommitFailedError:
            return False
        self._renewals.start()
        return True

    def release(self) -> None:
        self._released.set()
        self._renewals.join()
        if self._failure:
            raise LakeflowError(
                f"The lease at {self._folder.location} could not be renewed, so another job may have taken over: "
                f"{self._failure}"
            )
        self._commit("false")

    def _renew(self) -> None:
        while not self._released.wait(LEASE_SECONDS / 5):
            try:
                self._commit("true")
            except (DeltaError, OSError) as error:
                self._failure = error
                self._lost.set()
                return

    def _commit(self, held: str) -> None:
        """Fails if anyone has committed since the version that this one knows."""
        properties = CommitProperties(custom_metadata={_HELD: held}, max_commit_retries=0)
        self._table.create_write_transaction([], "append", self._table.schema(), commit_properties=properties)
        self._table.load_as_version(self._table.version() + 1)
