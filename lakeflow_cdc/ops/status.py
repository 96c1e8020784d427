"""Where each table stands, from the control tables and the tables' own metadata."""

from collections import Counter
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import Literal

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.control import open_control
from lakeflow_cdc.lake import open_lake
from lakeflow_cdc.model.spark_sql import SparkSource
from lakeflow_cdc.model.state import Applied, Copied, applied_to, is_live
from lakeflow_cdc.model.tables import SourceTable
from lakeflow_cdc.telemetry.logs import log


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
    version: int | None = None
    files: int | None = None
    bytes: int | None = None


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


def read_status(config: PipelineConfig, spark: SparkSource, facts: bool) -> Status:
    lake = open_lake(config, spark)
    control = open_control(config, lake.session)
    applied, now, tables = control.applied.read(), datetime.now(UTC), []
    for table, known in sorted(control.copies.read().items()):
        if config.includes(table):
            target = lake.table(table.name)
            status = table_status(table, target.location, known, applied.get(table), now)
            try:
                found = target.facts() if facts and known.copy else None
            except Exception as error:  # when the lake is away, the rest of the status matters most
                log.warning("Cannot look at the tables in the lake: %s", error)
                found, facts = None, False
            tables.append(replace(status, **asdict(found)) if found else status)
    return Status(tuple(tables))


def table_status(
    table: SourceTable, location: str | None, known: Copied, recorded: Applied | None, now: datetime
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
