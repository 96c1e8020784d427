"""A signal handler may stop a pipeline, wherever it interrupts the main thread."""

import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count

from lakeflow_cdc.runtime.stop_event import StopEvent


def wait_with_a_signal(event, step):
    """Sets the event at that step of its own `wait`, as a handler would. Returns whether `wait` had so many."""
    steps = count()

    def trace(frame, _kind, _argument):
        frame.f_trace_opcodes = True
        if next(steps) == step:
            event.set()
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        event.wait(0.001)
    finally:
        sys.settrace(before)
    return next(steps) > step


def test_it_can_be_set_at_every_step_of_its_own_wait():
    for step in count():
        if not wait_with_a_signal(event := StopEvent(), step):
            break
        assert event.is_set()
        assert event.wait()
    assert step > 3
    assert not event.is_set()


def test_it_wakes_every_thread_that_waits():
    event = StopEvent()
    with ThreadPoolExecutor(4) as pool:
        waits = [pool.submit(event.wait) for _ in range(4)]
        assert not event.wait(0)
        assert not event.wait(-1)
        assert not event.wait(0.01)
        event.set()
        event.set()
    assert [wait.result() for wait in waits] == [True] * 4
