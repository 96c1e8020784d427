"""Runs apply once more if no batch comes in time. Spark starts no batch while no message arrives."""

from collections.abc import Callable
from threading import Event, Timer, current_thread

from lakeflow_cdc.control.locking.locks import Locks

_MIN_SECONDS = 0.1


class BatchTimer:
    """A timer whose work takes the batch lock, as a batch does. Start it and cancel it only under that lock.

    The timer can be pickled until it is first started.
    """

    def __init__(self) -> None:
        self._thread: Timer | None = None
        self._error: BaseException | None = None

    def start(self, seconds: float, work: Callable[[], None], locks: Locks, stop: Event) -> None:
        """Call `work` after `seconds`, unless the timer has been cancelled or `stop` is set by then."""
        self._thread = Timer(max(seconds, _MIN_SECONDS), self._fire, (work, locks, stop))
        self._thread.daemon = True
        self._thread.start()

    def cancel(self) -> None:
        if thread := self._thread:
            self._thread = None
            thread.cancel()

    def raise_error(self) -> None:
        """Raise the error that the timer's work met in its own thread, if it met one."""
        if self._error:
            raise self._error

    def fail(self, error: BaseException) -> None:
        """Have `raise_error` raise an error that another thread has met outside a batch."""
        self._error = self._error or error

    def _fire(self, work: Callable[[], None], locks: Locks, stop: Event) -> None:
        if stop.is_set():
            return
        with locks.named("batch"):
            try:
                # A batch may have cancelled the timer while this thread waited for the lock.
                if self._thread is current_thread() and not stop.is_set():
                    work()
            except BaseException as error:
                self.fail(error)
