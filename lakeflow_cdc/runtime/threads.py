"""Runs jobs side by side. The first failure stops them all."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from threading import Event, Thread

from lakeflow_cdc.waiting import wait_until


@contextmanager
def in_background(jobs: Sequence[Callable[[], object]], stop: Event) -> Iterator[list[Future[object]]]:
    """Run the jobs on threads, and wait for them at the end of the block.

    A job's failure sets `stop`, and is raised when the block ends.
    """
    failures: list[BaseException] = []

    def watch(job: Future[object]) -> None:
        if error := job.exception():
            failures.append(error)
            stop.set()

    with ThreadPoolExecutor(len(jobs)) as pool:
        running = [pool.submit(job) for job in jobs]
        for job in running:
            job.add_done_callback(watch)
        try:
            yield running
            wait(running)
        except BaseException:
            stop.set()
            raise
    if failures:
        raise failures[0]


def together(jobs: Sequence[Callable[[], object]], stop: Event) -> None:
    with in_background(jobs, stop):
        pass


@contextmanager
def part_of(stop: Event) -> Iterator[Event]:
    """Yield an event that stops some of the jobs and leaves the others running. `stop` sets that event too."""
    part = Event()

    def follow() -> None:
        wait_until(stop.is_set, every=0.05, stop=part)
        part.set()

    if stop.is_set():
        part.set()
    Thread(target=follow, daemon=True).start()
    try:
        yield part
    finally:
        part.set()
