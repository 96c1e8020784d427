"""A lock where there are no file locks. It is a Delta table, because a Delta commit is a compare-and-swap."""

import time
import uuid
from contextlib import suppress
from threading import Event

import pyarrow as pa

from lakeflow_cdc.control.locking import renewal
from lakeflow_cdc.control.tables.store import PROPERTIES
from lakeflow_cdc.storage.delta.cleanup import clean_log
from lakeflow_cdc.storage.delta.log import DeltaLog, VersionTakenError
from lakeflow_cdc.storage.delta.snapshot import Snapshot, creation
from lakeflow_cdc.storage.folder import Folder
from lakeflow_cdc.telemetry.failpoints import failpoint

_HOLDER = "lakeflow-cdc.holder"
_SCHEMA = pa.schema([("unused", pa.int32())])


class Lease(renewal.RenewedLease):
    """Its holder commits again and again."""

    def __init__(self, folder: Folder, lost: Event) -> None:
        super().__init__(folder, lost)
        self._log, self._id = DeltaLog(folder), uuid.uuid4().hex
        self._seen: tuple[object, float] | None = None  # a version, and when it was first seen

    def _take(self) -> bool:
        if not (snapshot := self._log.snapshot()):
            return self._commit(None, self._id)
        if self._seen is None or self._seen[0] != snapshot.identity:
            self._seen = snapshot.identity, time.monotonic()
        is_held = snapshot.commit_info.get(_HOLDER) and time.monotonic() < self._seen[1] + renewal.LEASE_SECONDS
        return not is_held and self._commit(snapshot, self._id)

    def _renew(self) -> bool:
        return self._pass_on(self._id)

    def _give_up(self) -> bool:
        return self._pass_on("")

    def _pass_on(self, holder: str) -> bool:
        """False if it is no longer this one's. It looks first, since a commit that gave an error may have landed."""
        snapshot = self._log.snapshot()
        is_held = snapshot is not None and snapshot.commit_info.get(_HOLDER) == self._id
        return is_held and (self._commit(snapshot, holder) or self._pass_on(holder))

    def _commit(self, base: Snapshot | None, holder: str) -> bool:
        """False if anyone has committed since that version."""
        failpoint("lease.commit", lease=self)
        try:
            snapshot = self._log.commit(base, [] if base else creation(_SCHEMA, PROPERTIES), info={_HOLDER: holder})
        except VersionTakenError:
            return False
        failpoint("lease.committed", lease=self)
        if snapshot.checkpoint and snapshot.checkpoint.version == snapshot.version:
            with suppress(OSError):  # the commit stands, and the next checkpoint cleans up
                clean_log(self._log)
        return True
