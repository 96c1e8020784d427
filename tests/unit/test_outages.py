import errno
import socket
from threading import Event

import pytest

from lakeflow_cdc.lake.iceberg import rest
from lakeflow_cdc.model.error_policy import is_retryable
from lakeflow_cdc.model.errors import FencedError, TransientError
from lakeflow_cdc.telemetry import outages
from lakeflow_cdc.telemetry.outages import Retries


class Instant(Event):
    def __init__(self):
        super().__init__()
        self.pauses = []

    def wait(self, timeout=None):
        self.pauses.append(timeout)


def failing(*errors):
    remaining = list(errors)

    def job():
        if remaining:
            raise remaining.pop(0)

    return job


def test_outage_is_retried_with_backoff_and_one_line(caplog):
    stop = Instant()
    Retries("Job", stop, for_ever=True).run(failing(*[TransientError("away")] * 6, OSError(errno.ENOSPC, "full")))
    assert (stop.pauses, caplog.messages) == ([0.5, 1, 2, 4, 8, 8, 8], ["Job failed, and keeps trying: away"])


def test_job_that_has_an_end_gives_up(monkeypatch):
    monkeypatch.setattr(outages, "PATIENCE_SECONDS", 0)
    with pytest.raises(TransientError, match="second"):
        Retries("Job", Instant(), for_ever=False).run(failing(TransientError("first"), TransientError("second")))


@pytest.mark.parametrize(
    "error", [FencedError("Connection reset"), PermissionError(errno.EACCES, "denied"), KeyError()]
)
def test_other_errors_are_not_retried(error):
    with pytest.raises(type(error)):
        Retries("Job", Instant(), for_ever=True).run(failing(error))


def test_rest_catalog_that_hangs_is_an_outage(monkeypatch):
    monkeypatch.setattr(rest, "TIMEOUT_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(OSError, match="timed out") as raised:
        rest.TimedRestCatalog("rest", uri=f"http://127.0.0.1:{silent.getsockname()[1]}")
    assert is_retryable(raised.value)
