"""How a command ends: exit codes, errors and signals."""

import os
import signal
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

import typer

from lakeflow_cdc.model.errors import ConfigError, LakeflowError, SourceError
from lakeflow_cdc.telemetry.logs import log, log_to_stderr

FAILED, UNUSABLE, SOME_STOPPED = 1, 2, 3
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def reported(verbose: bool) -> Iterator[None]:
    log_to_stderr(verbose)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it, too, runs the clean-up
    try:
        yield
    except typer.Exit:
        raise
    except Exception as error:
        if verbose:
            traceback.print_exc()
        unexpected = f"{type(error).__name__}: {error}\nRun again with --verbose to see where."
        typer.echo(f"Error: {error if isinstance(error, LakeflowError) else unexpected}", err=True)
        raise typer.Exit(UNUSABLE if isinstance(error, ConfigError | SourceError) else FAILED) from error


@contextmanager
def stopped_by_signal(stop: Callable[[], None], must_finish: bool) -> Iterator[None]:
    """A job that was to run to an end, and did not, has failed."""
    received: list[int] = []

    def handle(number: int, _frame: FrameType | None) -> None:
        if received:
            os._exit(128 + number)  # as safe as any crash; Spark and the broker end when they find us gone
        received.append(number)
        stop()
        os.write(2, b"Stopping after the current commit. Signal again to stop at once.\n")

    for number in _SIGNALS:
        signal.signal(number, handle)
    try:
        yield
    except Exception as error:
        if not received:
            raise
        log.debug("While stopping: %s", error)  # a signal to the whole group ends Spark under the job
    if received and must_finish:
        raise LakeflowError("Stopped before the end. The same command resumes.")
