"""The progress of a copy: a bar on a terminal, log lines elsewhere."""

import time
from datetime import timedelta
from typing import Self

from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

from lakeflow_cdc.telemetry.logs import console, log, shows_bars


def describe(copied: int, remaining: int, seconds: float) -> str:
    rate = copied / max(seconds, 0.001)
    left = f", about {timedelta(seconds=round(remaining / rate))} left" if copied and remaining else ""
    return f"{copied:,} rows, {rate:,.0f} rows/s{left}"


class CopyProgress:
    """The display of the snapshot job's progress, for use in a `with` block."""

    def __init__(self) -> None:
        self._bar = Progress(
            SpinnerColumn(),
            TextColumn("Copying"),
            BarColumn(),
            TextColumn("{task.description}"),
            console=console,
            disable=not shows_bars(),
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("", total=None)
        self._started, self._copied = time.monotonic(), 0

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def advance(self, rows: int, remaining: int) -> None:
        """Count more copied rows. `remaining` is an estimate of the rows that are left, and may grow."""
        self._copied += rows
        text = describe(self._copied, remaining, time.monotonic() - self._started)
        self._bar.update(self._task, completed=self._copied, total=self._copied + remaining, description=text)
        if self._bar.disable:
            log.info("Copied %s", text)
