"""Under `run`, a job that fails is restarted, while capture goes on saving the log."""

import time
from collections.abc import Callable
from threading import Event

from lakeflow_cdc.runtime.threads import part_of
from lakeflow_cdc.telemetry.logs import log

PAUSE_SECONDS = (1.0, 60.0)  # the shortest and the longest


def keep_running(
    name: str,
    job: Callable[[Event], None],
    stop: Event,
    is_final: Callable[[Exception], bool],
    cause_of: Callable[[Exception], str],
) -> None:
    """Start the job again whenever it ends, until `stop` is set or an error is final.

    Each start gets a stop event of its own, because a job that loses its lease sets its event.
    """
    (shortest, longest), pause = PAUSE_SECONDS, 0.0
    while not stop.wait(pause):
        began = time.monotonic()
        try:
            with part_of(stop) as ending:
                job(ending)
            pause = shortest
        except Exception as error:
            if stop.is_set() or is_final(error):
                raise
            pause = shortest if time.monotonic() - began > longest else min(max(2 * pause, shortest), longest)
            log.warning("%s failed, and starts again in %.0f s. Capture goes on. %s", name, pause, cause_of(error))
            log.debug("Where it failed:", exc_info=True)
