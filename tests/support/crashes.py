"""Makes a job die just before or just after a call."""

from concurrent.futures import wait
from contextlib import contextmanager
from itertools import count

import pytest

from lakeflow_cdc import LakeflowError
from lakeflow_cdc.apply.stepping import Stepper


@contextmanager
def crash(owner, method, after, call=1, when=lambda *_, **__: True):
    real, calls = getattr(owner, method), count(1)

    def dying(*arguments, **named):
        if not when(*arguments, **named) or next(calls) != call:
            return real(*arguments, **named)
        if after:
            real(*arguments, **named)
        raise LakeflowError("crash")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, method, dying)
        with pytest.raises(LakeflowError, match="crash"):
            yield


def crash_after_work():
    """Once every table of a round has committed, and before any of that is recorded."""

    def has_worked(_stepper, attempts, _leave):
        wait([attempt.results for attempt in attempts])
        return any(step.work for attempt in attempts for step in attempt.steps)

    return crash(Stepper, "finish", after=False, when=has_worked)
