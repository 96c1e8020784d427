"""Where each table stands, from the control tables alone."""

from collections import Counter
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Literal

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.control.applied import AppliedLog
from lakeflow_cdc.control.copies import CopyLog
from lakeflow_cdc.lake import open_lake
from lakeflow_cdc.model.state import Applied, Copied, applied_to, is_live
from lakeflow_cdc.model.tables import SourceTable


@dataclass(frozen=True, kw_only=True)
class TableStatus:
    source: str
    table: str
    target: str
    location: str | None
    state: Literal["copying", "live", "recopying", "stopped"]
    reason: str | None
    chunks: int  # an estimate until the copy has ended
    chunks_done: int
    copies: int
    complete_through: datetime | None
    lag_seconds: float | None


@dataclass(frozen=True)
class Status:
    tables: tuple[TableStatus, ...]

    @property
    def stopped(self) -> tuple[TableStatus, ...]:
        return tuple(table for table in self.tables if table.state == "stopped")

    @property
    def lag_seconds(self) -> float | None:
        """Of the live table that is furthest behind."""
        return max((table.lag_seconds or 0 for table in self.tables if table.state == "live"), default=None)

    def is_within(self, max_lag: timedelta) -> bool:
        """A table that has never been live has no lag to tell, and is not within any."""
        lags = [table.lag_seconds for table in self.tables]
        return bool(lags) and all(lag is not None and lag <= max_lag.total_seconds() for lag in lags)

    def summary(self) -> str:
        counts = Counter(table.state for table in self.tables)
        lag = "" if self.lag_seconds is None else f"; lag {self.lag_seconds:.1f} s"
        return f"Tables: {', '.join(f'{count} {state}' for state, count in sorted(counts.items())) or 'none'}{lag}"


def read_status(config: PipelineConfig) -> Status:
    lake, applied = open_lake(config), AppliedLog(config.state_path).read()
    now = datetime.now(UTC)
    return Status(
        tuple(
            table_status(table, lake.table(table.name).location, known, applied.get(table), now)
            for table, known in sorted(CopyLog(config.state_path).read().items())
            if config.includes(table)
        )
    )


def table_status(
    table: SourceTable, location: str, known: Copied, recorded: Applied | None, now: datetime
) -> TableStatus:
    copy, reason, through = known.copy, known.stopped, None
    if copy and copy.finished:
        applied = applied_to(copy, recorded)
        reason = reason or applied.stopped
        through = applied.complete_through if is_live(copy, applied) else None
    done = len(copy.chunks) if copy else 0
    return TableStatus(
        source=table.source,
        table=str(table),
        target=str(table),
        location=location,
        state="stopped" if reason else "live" if through else "copying",
        reason=reason,
        chunks=max(copy.estimated_chunks, done + 1) if copy and not copy.finished else done,
        chunks_done=done,
        copies=copy.number - (not copy.finished) if copy else 0,
        complete_through=through,
        lag_seconds=round(max((now - through).total_seconds(), 0), 3) if through else None,
    )
