"""How a command ends: exit codes, errors and signals."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

import typer

from lakeflow_cdc.model.errors import ConfigError, LakeflowError, SourceError
from lakeflow_cdc.model.text.printable import lines, printable
from lakeflow_cdc.telemetry.logs import log, log_to_stderr, traceback_of

FAILED, UNUSABLE, SOME_STOPPED = 1, 2, 3
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def reported(verbose: bool, json_logs: bool = False) -> Iterator[None]:
    """Set up logging for a command, and turn an error in the block into a message and an exit code."""
    log_to_stderr(verbose, json_logs)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # SIGTERM then runs the clean-up, as Ctrl-C does.
    try:
        yield
    except typer.Exit:
        raise
    except Exception as error:
        unexpected = lines(f"{type(error).__name__}: {error}", "Run again with --verbose to see where.")
        message = printable(error) if isinstance(error, LakeflowError) else unexpected
        if json_logs:
            log.error("%s", message, exc_info=verbose)
        else:
            typer.echo(lines(*([traceback_of(error)] if verbose else []), printable("Error: ", message)), err=True)
        raise typer.Exit(UNUSABLE if isinstance(error, ConfigError | SourceError) else FAILED) from error


@contextmanager
def stopped_by_signal(stop: Callable[[], None], must_finish: bool, json_logs: bool) -> Iterator[None]:
    """Call `stop` at the first SIGINT or SIGTERM, and exit at once at the second.

    With `must_finish`, a job that a signal has stopped counts as failed.
    """
    received: list[int] = []

    def handle(number: int, _frame: FrameType | None) -> None:
        if received:
            os._exit(128 + number)  # This is as safe as any crash. Spark and the broker end with this process.
        received.append(number)
        stop()
        if not json_logs:  # A signal handler cannot take the logger's locks, so this writes to stderr directly.
            os.write(2, b"Stopping after the current commit. Signal again to stop at once.\n")

    for number in _SIGNALS:
        signal.signal(number, handle)
    try:
        yield
    except Exception as error:
        if not received:
            raise
        log.debug("While stopping: %s", error)  # A signal to the process group also ends Spark under the job.
    if received and must_finish:
        raise LakeflowError("Stopped before the end. The same command resumes.")
