"""The status of each table, from the state and from the targets' own metadata."""

from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime, timedelta

from lakeflow_cdc.apply.plan.pacing import longest_wait
from lakeflow_cdc.config.limits import read_limited
from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.context import Context
from lakeflow_cdc.control.rejects import RejectRecords
from lakeflow_cdc.control.runs import RunLog
from lakeflow_cdc.model.names import Route, TableName
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.model.state.deadline import deadline_note, deadline_of
from lakeflow_cdc.model.state.route_state import PARTIAL, RouteState, RouteStates
from lakeflow_cdc.model.state.runs import file_version
from lakeflow_cdc.model.state.states import Dropped, StateName
from lakeflow_cdc.model.text.spark_sql import SparkSource
from lakeflow_cdc.ops.paths import Paths, paths_of
from lakeflow_cdc.ops.status.inspection import Inspection, inspect_targets
from lakeflow_cdc.ops.status.jobs import Holder, JobStatus, holder_of, job_statuses
from lakeflow_cdc.ops.status.sources import SourceStatus, source_statuses
from lakeflow_cdc.publish.unfollowed import Unfollowed, find_unfollowed, in_the_file
from lakeflow_cdc.rules.routing import freshness_of
from lakeflow_cdc.sources.protocol import ChangeSource
from lakeflow_cdc.telemetry.logs import log

_SAFE_SHARE = 0.75  # A copy may take this share of Kafka's retention, since it must also catch up.
_WAITING_FOR_A_PERSON = ("stopped", "paused")
_USUAL_LAG = timedelta(seconds=30)  # beyond `apply.interval` and what `freshness` allows


@dataclass(frozen=True, kw_only=True)
class TableStatus(Paths):
    """The status of one route. docs/commands.md explains the fields."""

    source: str
    table: str
    target: str
    location: str | None
    state: StateName
    reason: str | None
    chunks: int  # an estimate until the copy has ended
    chunks_done: int
    copies: int
    complete_through: datetime | None
    lag_seconds: float | None
    partial: bool = False  # it began with no copy, and has only the rows that have changed since
    warning: str | None = None
    version: int | None = None
    files: int | None = None
    bytes: int | None = None
    held_up_by: Holder | None = None
    failing: bool = False  # its last attempt has failed, and it is not stopped yet
    readable: bool | None = None
    resume_by: datetime | None = None  # until when Kafka keeps the changes, if it is paused or waits for an approval
    comparing: bool = False  # its copy is under way, and writes only the rows that differ from the target's
    rejected_rows: int = 0  # in `_cdc_rejects`

    def __str__(self) -> str:
        return self.table if self.table == self.target else f"{self.table} -> {self.target}"


@dataclass(frozen=True)
class DroppedTable:
    """A table that is gone from the source, and is kept in the lake."""

    source: str
    table: str
    target: str
    location: str | None
    complete_through: datetime | None


@dataclass(frozen=True)
class UnfollowedTable:
    """A table or a view that has left the pipeline file, and is kept in the lake. A view has no source or table."""

    source: str | None
    table: str | None
    target: str
    location: str | None
    complete_through: datetime | None
    reason: str

    @classmethod
    def of(cls, unfollowed: Unfollowed, location: str | None) -> "UnfollowedTable":
        route = unfollowed.route
        source, table = (route.table.source, str(route.table)) if route else (None, None)
        return cls(source, table, str(unfollowed.target), location, unfollowed.complete_through, unfollowed.reason)

    def __str__(self) -> str:
        return self.target if self.table in (None, self.target) else f"{self.table} -> {self.target}"


@dataclass(frozen=True)
class Status:
    """The status of a pipeline's tables and jobs."""

    tables: tuple[TableStatus, ...]
    dropped: tuple[DroppedTable, ...] = ()
    jobs: tuple[JobStatus, ...] = ()
    file_version: str | None = None  # of the pipeline file as it is now
    unfollowed: tuple[UnfollowedTable, ...] = ()
    sources: tuple[SourceStatus, ...] = ()  # only those that retain log

    @property
    def stopped(self) -> tuple[TableStatus, ...]:
        """The tables that need a person. Each has the cause and the remedy in its `reason`."""
        return tuple(table for table in self.tables if table.state == "stopped")

    @property
    def lag_seconds(self) -> float | None:
        """The lag of the live table that is furthest behind."""
        return max((table.lag_seconds or 0 for table in self.tables if table.state == "live"), default=None)

    def is_within(self, max_lag: timedelta) -> bool:
        """Return whether there are tables, and each that is not stopped or paused lags by at most `max_lag`.

        A table that has never been live has no lag, and is not within any limit.
        """
        lags = [table.lag_seconds for table in self.tables if table.state not in _WAITING_FOR_A_PERSON]
        return bool(self.tables) and all(lag is not None and lag <= max_lag.total_seconds() for lag in lags)

    def summary(self) -> str:
        counts = Counter[str](table.state for table in self.tables)
        counts.update("unfollowed" for _ in self.unfollowed)
        lag = "" if self.lag_seconds is None else f"; lag {self.lag_seconds:.1f} s"
        return f"Tables: {', '.join(f'{count} {state}' for state, count in sorted(counts.items())) or 'none'}{lag}"


def read_status(config: PipelineConfig, spark: SparkSource, sources: Mapping[str, ChangeSource]) -> Status:
    context = Context.open(config, spark)
    route_states, inspections = inspect_targets(context)
    copies = (state.copy for state in route_states.values() if state.rule and state.copy)
    readable = {name for name, inspection in inspections.items() if inspection.stats}
    status = status_of(context, route_states, inspections, paths_of(context, copies, readable))
    of_unfollowed = (table.source for table in status.unfollowed if table.source)
    return replace(status, sources=source_statuses(config, sources, of_unfollowed))


class Reporter:
    """Logs the status of a running pipeline. It keeps the control tables open, so a report reads only what is new."""

    def __init__(self, config: PipelineConfig, spark: SparkSource) -> None:
        self._context = Context.open(config, spark)

    def report(self) -> None:
        status = status_of(self._context, self._context.control.all_route_states(), {})
        log.info("%s", status.summary())
        for table in (table for table in status.tables if table.warning and not table.failing):
            log.warning("%s: %s", table, table.warning)


def status_of(
    context: Context,
    all_route_states: RouteStates,
    inspections: Mapping[TableName, Inspection],
    paths: Mapping[Route, Paths] | None = None,
) -> Status:
    config, route_states = context.config, in_the_file(all_route_states)
    runs, version = RunLog.of(config).read().values(), _current_file_version(config)
    now, tables, dropped = datetime.now(UTC), [], []
    landed = {
        source: max(
            _times(route_state for route, route_state in route_states.items() if route.table.source == source),
            default=None,
        )
        for source in config.sources
    }
    jobs = job_statuses(runs, landed, version, now)
    rejected = RejectRecords.of(config).counts()
    main_jobs = {(job.job, job.source): job for job in reversed(jobs)}
    for route, route_state in route_states.items():
        location = context.lake.table(route.target).location
        if isinstance(route_state.current, Dropped):
            names = (route.table.source, str(route.table), str(route.target))
            dropped.append(DroppedTable(*names, location, route_state.shown_through))
            continue
        status = replace(table_status(route, location, route_state, now), rejected_rows=rejected.get(route, 0))
        is_ending = route_state.halt or route_state.asked
        if route_state.copy and status.state in ("copying", "recopying") and not is_ending:
            status = _warned(status, retention_warning(route_state.copy, config.kafka.retention, now))
        status = _with_inspection(status, inspections.get(route.target, Inspection()))
        if deadline := deadline_of(route_state, config.kafka.retention):
            status = replace(status, resume_by=deadline, reason=f"{status.reason} {deadline_note(deadline, now)}")
        if status.state not in _WAITING_FOR_A_PERSON:
            capture, apply = main_jobs["capture", route.table.source], main_jobs["apply", None]
            usual_lag = (
                _USUAL_LAG + config.apply.interval + longest_wait(freshness_of(config, route), len(route_states))
            )
            status = replace(status, held_up_by=_holder(route_state, capture, apply, usual_lag, now))
        tables.append(replace(status, **vars(paths[route])) if paths and route in paths else status)
    unfollowed = (
        UnfollowedTable.of(table, context.lake.table(table.target).location)
        for table in find_unfollowed(config, all_route_states)
    )
    return Status(tuple(tables), tuple(dropped), jobs, version, tuple(unfollowed))


def _times(route_states: Iterable[RouteState]) -> Iterable[datetime]:
    return (route_state.shown_through for route_state in route_states if route_state.shown_through)


def _current_file_version(config: PipelineConfig) -> str | None:
    with suppress(OSError, ValueError):
        return file_version(read_limited(config.saved.file)) if config.saved else None
    return None


def _holder(
    route_state: RouteState, capture: JobStatus, apply: JobStatus, usual_lag: timedelta, now: datetime
) -> Holder | None:
    if route_state.awaits_snapshot or not route_state.applied:
        return "snapshot"
    if route_state.failures:
        return "apply"
    return holder_of(route_state.shown_through, capture, apply, usual_lag, now)


def _with_inspection(status: TableStatus, inspection: Inspection) -> TableStatus:
    if inspection.outage:
        return _warned(status, f"It is not known whether it can be read: {inspection.outage}")
    if inspection.damage and status.state == "live":
        reason = f"It cannot be read: {inspection.damage} Restore it, or run `resnapshot`."
        return replace(status, state="stopped", reason=reason, readable=False, failing=False)
    if inspection.damage:
        return _warned(replace(status, readable=False), f"It cannot be read: {inspection.damage}")
    if inspection.stats:
        return _warned(
            replace(status, **asdict(inspection.stats), readable=status.state == "live" or None), inspection.warning
        )
    return status


def _warned(status: TableStatus, warning: str | None) -> TableStatus:
    return replace(status, warning=" ".join(filter(None, (status.warning, warning))) or None)


def table_status(route: Route, location: str | None, route_state: RouteState, now: datetime) -> TableStatus:
    copy, through, current = route_state.copy, route_state.shown_through, route_state.current
    assert not isinstance(current, Dropped)
    state, reason = current.name, current.reason
    done = len(copy.chunks) if copy else 0
    failures = route_state.failures if route_state.is_active and state != "stopped" else None
    return TableStatus(
        source=route.table.source,
        table=str(route.table),
        target=str(route.target),
        location=location,
        state=state,
        reason=reason or (PARTIAL if route_state.is_partial else None),
        partial=route_state.is_partial,
        chunks=max(copy.estimated_chunks, done + 1) if copy and not copy.finished else done,
        chunks_done=done,
        copies=copy.number - (not copy.finished) if copy else 0,
        complete_through=through,
        lag_seconds=round(max((now - through).total_seconds(), 0), 3) if through else None,
        warning=failures.reason if failures else None,
        failing=bool(failures),
        comparing=bool(copy and copy.recopy_history.compares and route_state.is_staged and route_state.is_active),
    )


def retention_warning(copy: Copy, configured: timedelta | None, now: datetime) -> str | None:
    """Return a warning if the copy may outlast Kafka's retention. It needs every change since it began."""
    retention = configured or (copy.retention_seconds and timedelta(seconds=copy.retention_seconds))
    if not retention or not copy.began_at:
        return None
    done, elapsed = len(copy.chunks), now - copy.began_at
    expected = elapsed * max(copy.estimated_chunks / done, 1) if done and not copy.finished else elapsed
    if expected < retention * _SAFE_SHARE:
        return None
    return (
        f"At its pace the copy takes {_hours(expected)}, and Kafka keeps changes for {_hours(retention)}. Raise "
        f"`kafka.retention` and restart before {copy.began_at + retention:%Y-%m-%dT%H:%MZ}, or it must start over."
    )


def _hours(time: timedelta) -> str:
    hours = time / timedelta(hours=1)
    return f"{hours:.1f} hours" if hours >= 1 else f"{hours * 60:.1f} minutes"
