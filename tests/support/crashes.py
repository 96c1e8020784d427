"""Makes a job die just before or just after a call."""

from contextlib import contextmanager
from itertools import count

import pytest

from lakeflow_cdc import LakeflowError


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
