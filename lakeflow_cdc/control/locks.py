"""Locks that the operating system frees when their holder dies."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Event

from filelock import BaseFileLock, FileLock, Timeout

from lakeflow_cdc.model.tables import SourceTable
from lakeflow_cdc.telemetry.logs import log


def lock(state: Path, name: str) -> BaseFileLock:
    (state / "locks").mkdir(parents=True, exist_ok=True)
    return FileLock(state / "locks" / f"{name}.lock")


def table_lock(state: Path, table: SourceTable) -> BaseFileLock:
    """Held while writing to the table's target."""
    return lock(state, hashlib.sha256(str(table).encode()).hexdigest()[:16])


@contextmanager
def only_job(state: Path, job: str, stop: Event) -> Iterator[None]:
    """Wait until no other such job runs on this pipeline. If `stop` is set first, go on without the lock."""
    held, told = lock(state, job), False
    while not held.is_locked and not stop.is_set():
        try:
            held.acquire(timeout=0.5)
        except Timeout:
            if not told:
                log.info("Another %s is running on this pipeline; waiting for it to end", job)
            told = True
    try:
        yield
    finally:
        held.release()
