"""`status --watch`: a view that redraws itself on a terminal, and one status after another anywhere else."""

import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.live import Live
from rich.text import Text

from lakeflow_cdc.cli import render
from lakeflow_cdc.model.error_policy import cause_of
from lakeflow_cdc.model.errors import ConfigError
from lakeflow_cdc.model.text.printable import lines, printable
from lakeflow_cdc.telemetry.logs import log

if TYPE_CHECKING:
    from lakeflow_cdc.api import Pipeline
    from lakeflow_cdc.ops.status.tables import Status

_PAUSE_PER_READ = 4  # A pause lasts at least so many times as long as the read, which spares a large or distant lake.
_COLOURS = {"red": "stopped|failed|killed", "yellow": "paused|unfollowed|failing", "green": "live|running"}


@dataclass(frozen=True)
class Reading:
    """The last status that could be read, with its time, and the error if a later attempt has failed."""

    status: "Status | None" = None
    at: datetime | None = None
    error: str | None = None


def watch_status(file: Path, open_pipeline: "Callable[[Path], Pipeline]", every: timedelta, json_wanted: bool) -> None:
    """Show the status until Ctrl-C, or until the reader of the output has gone."""
    console, readings = Console(highlight=False), read_on(_reader(file, open_pipeline), every)
    with suppress(KeyboardInterrupt):
        if console.is_terminal and not (console.is_dumb_terminal or json_wanted):
            _draw(readings, console)
        else:
            _print(readings, json_wanted)


def read_on(read: "Callable[[], Status]", every: timedelta) -> Iterator[Reading]:
    """Yield readings without end. Only a ConfigError at the first attempt is raised, since waiting cannot mend that."""
    reading = Reading()
    while True:
        started = time.monotonic()
        try:
            reading = Reading(read(), datetime.now(UTC))
        except Exception as error:
            if isinstance(error, ConfigError) and reading == Reading():
                raise
            reading = replace(reading, error=cause_of(error))
        seconds = 0 if reading.error else time.monotonic() - started
        yield reading
        time.sleep(max(every.total_seconds(), min(_PAUSE_PER_READ * seconds, 60)))


def _reader(file: Path, open_pipeline: "Callable[[Path], Pipeline]") -> "Callable[[], Status]":
    """Return a function that reads the status, and opens the pipeline again whenever its file has changed."""
    opened: tuple[int | None, Pipeline] | None = None

    def read() -> "Status":
        nonlocal opened
        modified = file.stat().st_mtime_ns if file.exists() else None
        if not opened or opened[0] != modified:
            opened = modified, open_pipeline(file)
        return opened[1].status()

    return read


def _draw(readings: Iterable[Reading], console: Console) -> None:
    with Live(console=console, auto_refresh=False) as live:
        for reading in readings:
            text = Text(_text(reading))
            for colour, states in _COLOURS.items():
                text.highlight_regex(rf"(?:(?<=  )|(?<=, ))(?:{states})(?=,|  |\n|$)", colour)
            live.update(text, refresh=True)


def _print(readings: Iterable[Reading], json_wanted: bool) -> None:
    last_error = None
    try:
        for reading in readings:
            if reading.status and not reading.error:
                print(render.status(reading.status, True) if json_wanted else f"{_text(reading)}\n", flush=True)
            elif reading.error != last_error:
                log.warning("Reading the status failed, and will be tried again: %s", reading.error)
            last_error = reading.error
    except BrokenPipeError:  # The reader has closed the pipe, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _text(reading: Reading) -> str:
    """Return the view. The tables that are not well come first, since a terminal may have no room for all."""
    failure = [printable("Reading the status failed, and will be tried again: ", reading.error)] * bool(reading.error)
    if not (status := reading.status):
        return lines(*failure)
    tables = sorted(
        status.tables, key=lambda table: (table.state != "stopped", table.state == "live", not table.held_up_by)
    )
    heading = f"{reading.at:%Y-%m-%dT%H:%M:%SZ}  {status.summary()}"
    return lines(*failure, heading, "", render.status(replace(status, tables=tuple(tables)), False))
