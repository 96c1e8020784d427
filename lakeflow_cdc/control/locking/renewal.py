"""What every lease does alike: its holder renews it, and may not write once it has failed to for too long."""

import time
from abc import ABC, abstractmethod
from contextlib import suppress
from threading import Event, Thread

from lakeflow_cdc.model.errors import FencedError, LakeflowError, TransientError
from lakeflow_cdc.storage.folder import Folder
from lakeflow_cdc.telemetry.failpoints import failpoint

LEASE_SECONDS = 45.0
_USED_SHARE = 0.8  # the rest lets a write that has begun end before a newcomer takes over


class RenewedLease(ABC):
    """A newcomer takes over once it has seen no renewal for LEASE_SECONDS.

    Each side goes by its own clock, so the clocks need not agree.
    """

    def __init__(self, folder: Folder, lost: Event) -> None:
        self._folder, self._lost = folder, lost
        self._released, self._is_lost, self._renewed_at = Event(), False, 0.0
        self._renewals = Thread(target=self._keep, daemon=True)

    def try_to_take(self) -> bool:
        self._renewed_at = time.monotonic()
        if taken := self._take():
            self._renewals.start()
        return taken

    def require(self) -> None:
        """Before a write. The tables may be in reach while the lease is not."""
        if self._is_lost:
            raise self._taken_over()
        if time.monotonic() > self._renewed_at + LEASE_SECONDS * _USED_SHARE:
            raise TransientError(
                f"The lease at {self._folder.location} has not been renewed in time. Nothing is written until it is."
            )

    def release(self) -> None:
        self._released.set()
        self._renewals.join()
        if not self._give_up() or self._is_lost:
            raise self._taken_over()

    def _keep(self) -> None:
        while not self._released.wait(LEASE_SECONDS / 5):
            began = time.monotonic()  # no newcomer can have seen the renewal before this
            with suppress(LakeflowError, OSError):
                failpoint("lease.renew", lease=self)
                if not self._renew():
                    self._is_lost = True
                    self._lost.set()
                    return
                self._renewed_at = began

    def _taken_over(self) -> FencedError:
        return FencedError(f"Another job has taken over the lease at {self._folder.location}.")

    @abstractmethod
    def _take(self) -> bool: ...

    @abstractmethod
    def _renew(self) -> bool:
        """False if it is no longer this one's."""

    @abstractmethod
    def _give_up(self) -> bool:
        """False if it was no longer this one's."""
