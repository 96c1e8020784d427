"""The versions that a subscriber or `verify` is reading, which thinning must leave."""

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
    """A file lists snapshot ids, which are random and so need no table. Its name begins with the time of its end."""

    control: Control
    is_needed: bool  # only where the format thins its snapshots

    def add(self, versions: Collection[int], duration: timedelta) -> None:
        if not self.is_needed:
            return
        folder, end = self.control.locks.state / "pins", int(time.time() + duration.total_seconds())
        try:
            self._names()
            folder.make()
            folder.replace_file(f"{end}-{uuid.uuid4().hex}", " ".join(map(str, versions)).encode())
        except OSError as error:
            log.warning("The versions that are being read cannot be pinned, so a long read may fail: %s", error)

    def versions(self) -> set[int]:
        """With those that a step which is made again will read."""
        found = {applied.merging_from for applied in self.control.applied.read().values() if applied.merging_from}
        for name in self._names():
            with suppress(FileNotFoundError):
                found.update(map(int, (self.control.locks.state / "pins").read_file(name).split()))
        return found

    def _names(self) -> list[str]:
        """It removes the pins that have ended."""
        folder, now = self.control.locks.state / "pins", time.time()
        ends = {name: int(end) for name in folder.names() if (end := name.partition("-")[0]).isdecimal()}
        folder.delete_files([name for name, end in ends.items() if end < now])
        return [name for name, end in ends.items() if end >= now]
