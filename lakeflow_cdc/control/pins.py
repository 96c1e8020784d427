"""Pins the Iceberg snapshots that a subscriber or `verify` is reading, so that thinning does not remove them."""

import time
import uuid
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

from lakeflow_cdc.control.control import Control
from lakeflow_cdc.telemetry.logs import log


@dataclass(frozen=True)
class Pins:
    """A folder with a file for each pin. The file's name begins with the time at which the pin expires.

    A file lists snapshot ids. Those ids are random, so the file need not name their tables.
    """

    control: Control
    is_needed: bool  # only where the format thins its snapshots

    def add(self, versions: Collection[int], duration: timedelta) -> None:
        if not self.is_needed:
            return
        folder, end = self.control.locks.state / "pins", int(time.time() + duration.total_seconds())
        try:
            self._unexpired()
            folder.make()
            folder.replace_file(f"{end}-{uuid.uuid4().hex}", " ".join(map(str, versions)).encode())
        except OSError as error:
            log.warning("The versions that are being read cannot be pinned, so a long read may fail: %s", error)

    def versions(self) -> set[int]:
        """Return the pinned versions, and the versions that a repeated step of apply will read."""
        pinned = {applied.merging_from for applied in self.control.applied.read().values() if applied.merging_from}
        for name in self._unexpired():
            with suppress(FileNotFoundError):
                pinned.update(map(int, (self.control.locks.state / "pins").read_file(name).split()))
        return pinned

    def _unexpired(self) -> list[str]:
        """Delete the expired pins, and return the file names of the others."""
        folder, now = self.control.locks.state / "pins", time.time()
        ends = {name: int(end) for name in folder.names() if (end := name.partition("-")[0]).isdecimal()}
        folder.delete_files([name for name, end in ends.items() if end < now])
        return [name for name, end in ends.items() if end >= now]
