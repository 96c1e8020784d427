"""Waits for work on many tables, but not for the few that are slow."""

from collections.abc import Collection
from concurrent.futures import Future, wait
from typing import Any

SLOW_SECONDS = 5.0


def wait_for_most(futures: "Collection[Future[Any]]", threads: int, expected_seconds: float = 0) -> None:
    """Wait until all futures have ended, or until the last few have all begun and none has ended for a while."""
    left = set(futures)
    while left:
        ended, left = wait(left, SLOW_SECONDS + 4 * expected_seconds)
        if not ended and len(left) <= threads and all(future.running() for future in left):
            return
