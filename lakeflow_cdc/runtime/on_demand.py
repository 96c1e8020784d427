"""Capture for a command that reads recent changes from the topic, and so needs some capture to be running."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from threading import Event

from lakeflow_cdc.control.captures import is_capturing
from lakeflow_cdc.control.runs import RunLog
from lakeflow_cdc.model.errors import FencedError, LakeflowError
from lakeflow_cdc.runtime.hiding_checks import require_matched
from lakeflow_cdc.runtime.jobs import Jobs, Topics
from lakeflow_cdc.runtime.services import open_topics
from lakeflow_cdc.runtime.threads import part_of
from lakeflow_cdc.telemetry.logs import log


class CaptureOnDemand:
    """From the first demand on, captures a source whenever no other process does. It gives way to any that starts."""

    def __init__(self, jobs: Jobs, topics: Topics, pool: ThreadPoolExecutor, stop: Event) -> None:
        self._jobs, self.topics, self._pool, self._stop = jobs, topics, pool, stop
        self._running: dict[str, Future[None]] = {}

    def demand(self, source: str) -> None:
        """See to it that the source is being captured. Raise the error that has ended an earlier attempt."""
        if source not in self._running:
            self._running[source] = self._pool.submit(self._stand_in, source)
        if self._running[source].done():
            self._running[source].result()
            raise LakeflowError("The command was stopped while it waited for capture.")

    def _stand_in(self, source: str) -> None:
        jobs, stop = self._jobs, self._stop
        while not stop.is_set():
            if not is_capturing(source, self.topics[source], RunLog.of(jobs.config), stop) and not stop.is_set():
                require_matched(jobs.config, jobs.sources, self.topics)
                log.info("No capture is at work on %s, so this command captures meanwhile", self.topics[source].name)
                with suppress(FencedError):
                    jobs.capture_source(source, self.topics, stop, recorder=jobs.recorder)
            stop.wait(1)


@contextmanager
def capture_on_demand(jobs: Jobs) -> Iterator[CaptureOnDemand]:
    """Open the topics, and end the captures that were demanded when the block ends. Spark starts meanwhile."""
    jobs.spark.start()
    with open_topics(jobs.config) as topics, ThreadPoolExecutor(len(topics)) as pool, part_of(jobs.stop) as stop:
        yield CaptureOnDemand(jobs, topics, pool, stop)
