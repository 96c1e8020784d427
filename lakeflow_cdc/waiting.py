"""The one loop that waits for a condition."""

import math
import time
from collections.abc import Callable
from threading import Event
from typing import TypeVar

_Result = TypeVar("_Result")


def wait_until(
    condition: Callable[[], _Result], *, every: float, timeout: float = math.inf, stop: Event | None = None
) -> _Result | None:
    """Call `condition` at once and then every so many seconds, and return its first true result.

    Return None once `timeout` seconds have passed, or once `stop` is set.
    """
    deadline, pause = time.monotonic() + timeout, (stop or Event()).wait
    while not (result := condition()):
        if time.monotonic() >= deadline or pause(every):
            return None
    return result
