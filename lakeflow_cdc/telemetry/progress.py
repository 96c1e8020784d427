"""The progress of a copy: a bar on a terminal, log lines elsewhere."""

import math
import time
from dataclasses import dataclass, field, replace
from typing import Self

from rich.console import RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table

from lakeflow_cdc.telemetry.logs import console, log, shows_bars
from lakeflow_cdc.telemetry.time_left import Sizes, Speed, share_done


def rough_time(seconds: float) -> str:
    """Return a length of time, with no more digits than an estimate is good for."""
    if seconds <= 55:
        return f"{max(math.ceil(seconds / 5), 1) * 5} s"
    if seconds < 295:
        minutes, rest = divmod(round(seconds / 10) * 10, 60)
        return f"{minutes} min {rest} s" if rest else f"{minutes} min"
    hours, minutes = divmod(round(seconds / 60) if seconds < 3600 else round(seconds / 600) * 10, 60)
    return " ".join([f"{hours} h"] * bool(hours) + [f"{minutes} min"] * bool(minutes))


@dataclass(frozen=True)
class Report:
    """The progress at the end of the last wave."""

    rows: int = 0
    share: float = 0
    rows_per_second: float | None = None
    seconds_left: float | None = None
    has_outgrown: bool = False  # whether some table has more rows than anything shows
    wave_seconds: float = 0
    at: float = field(default_factory=lambda: time.monotonic())

    def later(self, now: float) -> "Report":
        """Return the likely progress within the next wave. It stands still once that wave is overdue."""
        if not self.seconds_left:
            return self
        passed = min(now - self.at, 1.5 * self.wave_seconds, self.seconds_left)
        share = min(self.share + (1 - self.share) * passed / self.seconds_left, 0.99)
        return replace(self, share=share, seconds_left=self.seconds_left - passed)

    def __str__(self) -> str:
        parts = [f"{self.rows:,} rows" + ("" if self.has_outgrown else f" ({math.floor(self.share * 100)}%)")]
        if self.rows_per_second is not None:
            parts.append(f"{self.rows_per_second:,.0f} rows/s")
        if self.has_outgrown:
            parts.append("more than the source's estimate, so the time left is unknown")
        elif self.share < 1:
            left = self.seconds_left
            parts.append("measuring the time left" if left is None else f"about {rough_time(left)} left")
        return ", ".join(parts)


class CopyProgress:
    """The display of the snapshot job's progress, for use in a `with` block."""

    def __init__(self) -> None:
        self._sizes: Sizes = {}
        self._speed, self._report, self._spinner = Speed(), Report(), Spinner("dots", "Copying")
        self._bar = Live(console=console, get_renderable=self._drawn, redirect_stdout=False) if shows_bars() else None

    def __enter__(self) -> Self:
        if self._bar:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def before_wave(self, sizes: Sizes) -> None:
        """Take in the sizes, which may include new copies."""
        self._show(sizes, self._report if self._sizes else Report())

    def after_wave(self, sizes: Sizes) -> None:
        """Take in the sizes, and learn from how long the wave has taken."""
        seconds = time.monotonic() - self._report.at
        self._speed = self._speed.after(seconds, self._sizes, sizes)
        self._show(sizes, Report(rows_per_second=self._speed.rows.per_second, wave_seconds=seconds))
        if not self._bar:
            log.info("Copied %s", self._report)

    def _show(self, sizes: Sizes, report: Report) -> None:
        self._sizes = sizes
        self._report = replace(
            report,
            rows=sum(size.rows for size in sizes.values()),
            share=share_done(sizes.values()),
            seconds_left=self._speed.seconds_left(sizes.values()),
            has_outgrown=any(size.rows_left is None for size in sizes.values()),
        )

    def _drawn(self) -> RenderableType:
        report, line = self._report.later(time.monotonic()), Table.grid(padding=(0, 1))
        line.add_row(self._spinner, ProgressBar(None if report.has_outgrown else 1, report.share, 20), str(report))
        return line
