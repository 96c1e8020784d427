"""Tries a job again while what it needs is away, with one line in the log for each outage."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Event

from lakeflow_cdc.model.error_policy import blame, cause_of, is_retryable
from lakeflow_cdc.model.spark_errors import error_summary
from lakeflow_cdc.telemetry.logs import log

PATIENCE_SECONDS = 120.0  # of a job that is to end by itself
LONGEST_PAUSE_SECONDS = 8.0


class Retries:
    def __init__(self, name: str, stop: Event, for_ever: bool) -> None:
        self._name, self._stop, self._for_ever = name, stop, for_ever
        self._since: float | None = None

    def run(self, job: Callable[[], None]) -> None:
        pause = 0.0
        while not self._stop.is_set():
            try:
                job()
            except Exception as error:
                if not is_retryable(error) or (not self._for_ever and self.failing_seconds > PATIENCE_SECONDS):
                    raise
                if self._since is None:
                    self._since, pause = time.monotonic(), 0.0
                    log.warning("%s failed, and keeps trying: %s", self._name, error_summary(str(error)))
                log.debug("%s failed:", self._name, exc_info=True)
                self._stop.wait(pause := min(max(2 * pause, 0.5), LONGEST_PAUSE_SECONDS))
            else:
                self.succeeded()
                return

    @property
    def failing_seconds(self) -> float:
        return 0 if self._since is None else time.monotonic() - self._since

    def succeeded(self) -> None:
        """The job calls it when it has got something done."""
        if self._since is not None:
            log.info("%s goes on, after %.0f s", self._name, self.failing_seconds)
        self._since = None


@contextmanager
def passed_over(name: str) -> Iterator[None]:
    """For work on one table that is repeated anyway, and that the table can do without meanwhile."""
    try:
        yield
    except Exception as error:
        if blame(error) != "table":
            raise
        log.warning("%s failed, and will be tried again: %s", name, cause_of(error))
        log.debug("Where it failed:", exc_info=True)
