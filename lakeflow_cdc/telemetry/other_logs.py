"""Passes what libraries log or print through the product's log, so that stderr has one format."""

import io
import logging
import sys
import threading
from typing import TextIO

from lakeflow_cdc.telemetry.logs import log, log_to_stderr


class _Forwarder(logging.Handler):
    """A handler for the root logger that passes each record on to the product's log."""

    def emit(self, record: logging.LogRecord) -> None:
        # PySpark's loggers also print by themselves, and `_Stderr` passes that on.
        handlers = logging.getLogger(record.name).handlers
        if not any(type(handler) is logging.StreamHandler for handler in handlers):
            trace = record.exc_info if log.isEnabledFor(logging.DEBUG) else None
            log.log(record.levelno, "%s: %s", record.name, record.getMessage().strip(), exc_info=trace)


class _Stderr(io.TextIOBase):
    """A stand-in for stderr that logs the complete lines of each write as one warning."""

    def __init__(self, real: TextIO) -> None:
        self.real, self._partial_line = real, threading.local()

    def write(self, text: str) -> int:
        whole, _, self._partial_line.text = (getattr(self._partial_line, "text", "") + text).rpartition("\n")
        if whole.strip():
            log.warning("%s", whole)
        return len(text)

    def fileno(self) -> int:
        return self.real.fileno()


def log_all_as_json(verbose: bool) -> None:
    """Turn everything on stderr into JSON log lines. This is never undone, because py4j logs as the process ends."""
    if isinstance(sys.stderr, _Stderr):  # A platform may run several jobs in one process.
        sys.stderr = sys.stderr.real
    log_to_stderr(verbose, as_json=True)
    logging.raiseExceptions = False  # A handler's failure would go to stderr, and so come back to the handler.
    logging.getLogger().handlers = [_Forwarder(logging.WARNING)]
    logging.captureWarnings(True)
    sys.stderr = _Stderr(sys.stderr)
