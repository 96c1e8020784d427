"""The event that ends a job."""

from contextlib import suppress
from threading import Event, Lock


class StopEvent(Event):
    """An event that a signal handler may set. It cannot be cleared.

    A handler runs in the main thread, between any two of its steps. `Event.set` needs a lock that `Event.wait` holds
    for some of those steps, so it would wait forever. This `set` waits for nothing.
    """

    def __init__(self) -> None:
        self._is_set, self._gate = False, Lock()
        self._gate.acquire()

    def is_set(self) -> bool:
        return self._is_set

    def set(self) -> None:
        self._is_set = True
        with suppress(RuntimeError):  # the gate is open already
            self._gate.release()

    def wait(self, timeout: float | None = None) -> bool:
        if not self._is_set and self._gate.acquire(timeout=-1 if timeout is None else max(timeout, 0)):
            self.set()  # which lets the next waiting thread through
        return self._is_set

    def __repr__(self) -> str:
        return f"<StopEvent: {'set' if self._is_set else 'unset'}>"
