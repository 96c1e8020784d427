"""Lets a request borrow the snapshot job's lock, which that job may otherwise hold for days."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from threading import Event

from lakeflow_cdc.storage.folder import Folder
from lakeflow_cdc.waiting import wait_until

_NAME = "snapshot_lock_wanted"
_PATIENCE_SECONDS = 15.0  # A request that is alive takes a free lock sooner.


@dataclass(frozen=True)
class SnapshotTurns:
    """A file in the state that exists while a request waits for the lock. Only the lock itself keeps writers apart."""

    state: Folder

    @contextmanager
    def asking(self) -> Iterator[None]:
        """Ask the snapshot job to give up its lock after the current wave. The block waits for the lock."""
        self.state.replace_file(_NAME, b"wanted")
        try:
            yield
        finally:
            self.state.delete_files([_NAME])

    def is_wanted(self) -> bool:
        with suppress(FileNotFoundError):
            return bool(self.state.read_file(_NAME))
        return False

    def give_way(self, stop: Event) -> None:
        """Wait, without the lock, until the request has taken it. The file of a request that has crashed is deleted."""
        if not wait_until(lambda: not self.is_wanted(), every=0.5, timeout=_PATIENCE_SECONDS, stop=stop):
            self.state.delete_files([_NAME])
