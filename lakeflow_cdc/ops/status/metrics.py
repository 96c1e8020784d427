"""Prometheus metrics. Each scrape reads the tables' metrics from the control tables, as `status` does."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from threading import Thread
from typing import get_args

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric, SummaryMetricFamily
from prometheus_client.registry import Collector

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.config.values import split_host
from lakeflow_cdc.context import Context
from lakeflow_cdc.model.errors import ConfigError, LakeflowError
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.state.route_queries import by_target
from lakeflow_cdc.model.state.route_state import RouteStates
from lakeflow_cdc.model.state.runs import JobState
from lakeflow_cdc.model.state.states import Dropped, StateName
from lakeflow_cdc.model.text.spark_sql import SparkSource
from lakeflow_cdc.ops.status.inspection import Inspection, inspect_targets
from lakeflow_cdc.ops.status.jobs import Holder, JobStatus
from lakeflow_cdc.ops.status.tables import Status, status_of
from lakeflow_cdc.publish.unfollowed import in_the_file
from lakeflow_cdc.sources.protocol import ChangeSource
from lakeflow_cdc.sources.retained import ask_retained
from lakeflow_cdc.telemetry.logs import log
from lakeflow_cdc.telemetry.meters import Meters, RouteCounts

_PREFIX = "lakeflow_cdc_"
_RETENTION_KEPT_SECONDS = 300
INSPECTION_SECONDS = 300.0  # between two checks of whether the targets can be read
_TARGETS_A_PAUSE = 100  # With more targets the pause grows, so that the rate of requests stays the same.

OpenPipeline = tuple[PipelineConfig, Mapping[str, ChangeSource], SparkSource]


@contextmanager
def serving(address: str | int, collector: Collector) -> Iterator[int]:
    """Serve the metrics, and yield the port. The system chooses the port if the address gives 0."""
    host, port = split_host(f"127.0.0.1:{address}" if str(address).isdecimal() else str(address))
    if port is None or port > 65535:
        raise ConfigError(f"{address!r} is no address for metrics. Give a port, such as 9108, or HOST:PORT.")
    (registry := CollectorRegistry()).register(collector)
    try:
        server, _ = start_http_server(port, host, registry)
    except OSError as error:
        raise ConfigError(f"Cannot serve metrics at {host}:{port}: {error.strerror}. Choose another address.") from None
    log.info("Serving metrics at %s:%d", host, server.server_port)
    try:
        yield server.server_port
    finally:
        server.shutdown()
        server.server_close()


class PipelineCollector(Collector):
    def __init__(self, pipeline: Callable[[], OpenPipeline], meters: Meters) -> None:
        """`pipeline` returns what the jobs use at the moment, since they may have restarted with a changed file."""
        self._pipeline, self._meters = pipeline, meters
        self._open(*pipeline())
        self._retention: dict[str, float] = {}
        self._asked_at: dict[str, float] = {}

    def _open(self, config: PipelineConfig, sources: Mapping[str, ChangeSource], spark: SparkSource) -> None:
        self._context, self._name, self._sources = Context.open(config, spark), config.name, sources
        self._damage: dict[TableName, tuple[Inspection, set[str]]] = {}  # with the copies that were in the table then
        self._inspection_due = 0.0

    def collect(self) -> Iterator[Metric]:
        if (opened := self._pipeline())[0] is not self._context.config:
            self._open(*opened)
        now = datetime.now(UTC)
        yield from self._of_capture(now)
        yield self._retained_log()
        if not self._meters.uses_lake:  # the control tables may need Spark, which capture must not start
            return
        batches = SummaryMetricFamily(f"{_PREFIX}batch_seconds", "Apply's batches.", labels=["pipeline"])
        batches.add_metric([self._name], *self._meters.batches)
        yield batches
        try:
            route_states = self._context.control.all_route_states()
            status = status_of(self._context, route_states, self._known_damage(route_states))
        except Exception as error:  # The other metrics are still useful while the lake is unreachable.
            log.debug("No metrics of tables: %s", error)
        else:
            followed = in_the_file(route_states)
            yield from self._of_tables(status, followed)
            yield from self._of_merges(followed)
            yield from self._of_jobs(status.jobs)

    def _known_damage(self, route_states: RouteStates) -> dict[TableName, Inspection]:
        """Return the damage that the last inspection found, and start the next inspection if it is due.

        An inspection lists all files, so it runs in the background.
        """
        if time.monotonic() >= self._inspection_due:
            self._inspection_due = math.inf
            Thread(target=self._inspect, daemon=True).start()
        damage = self._damage
        copies = _copies_by_target(route_states) if damage else {}
        return {name: inspection for name, (inspection, ids) in damage.items() if ids == copies.get(name)}

    def _inspect(self) -> None:
        inspections: dict[TableName, Inspection] = {}
        try:
            route_states, inspections = inspect_targets(self._context)
            copies = _copies_by_target(route_states)
            self._damage = {
                name: (inspection, copies.get(name, set()))
                for name, inspection in inspections.items()
                if inspection.damage
            }
        except Exception as error:
            log.debug("The tables were not inspected: %s", error)
        self._inspection_due = time.monotonic() + INSPECTION_SECONDS * max(len(inspections) / _TARGETS_A_PAUSE, 1)

    def _of_capture(self, now: datetime) -> Iterator[Metric]:
        labels = ["pipeline", "source"]
        rows = CounterMetricFamily(f"{_PREFIX}captured_rows", "Row images sent to Kafka.", labels=[*labels, "table"])
        lag = _gauge("capture_lag_seconds", "How far Kafka is behind the source.", labels)
        left = _gauge("binlog_retention_left_seconds", "Until the source may purge what capture needs next.", labels)
        for source, meter in list(self._meters.captures.items()):
            for table, count in list(meter.row_images.items()):
                rows.add_metric([self._name, source, table], count)
            if meter.complete_through:
                behind = max((now - meter.complete_through).total_seconds(), 0)
                lag.add_metric([self._name, source], behind)
                if (retention := self._retention_of(source)) is not None:
                    left.add_metric([self._name, source], retention - behind)
        yield from (rows, lag, left)

    def _retained_log(self) -> Metric:
        """Ask the sources themselves, since this matters most while no capture runs."""
        retained = _gauge("retained_log_bytes", "Log that the source keeps for the pipeline.", ["pipeline", "source"])
        for source, answer in ask_retained(self._sources).items():
            if isinstance(answer, int):
                retained.add_metric([self._name, source], answer)
        return retained

    def _retention_of(self, source: str) -> float | None:
        """Return the log's last known retention, since it matters most while the source is unreachable."""
        if time.monotonic() > self._asked_at.get(source, -_RETENTION_KEPT_SECONDS) + _RETENTION_KEPT_SECONDS:
            self._asked_at[source] = time.monotonic()
            with suppress(LakeflowError), self._sources[source].connect() as session:
                self._retention[source] = session.log_retention_seconds()
        return self._retention.get(source)

    def _of_tables(self, status: Status, route_states: RouteStates) -> Iterator[Metric]:
        labels = ["pipeline", "source", "table", "target"]
        states = _gauge("table_state", "1 for the state that the table is in.", [*labels, "state"])
        lag = _gauge("lag_seconds", "How far the table is behind its source.", labels)
        held_up = _gauge("table_held_up", "1 for the job that holds the table up.", [*labels, "by"])
        failing = _gauge("table_failing", "1 if its last attempt has failed, and it is not stopped yet.", labels)
        unreadable = _gauge("table_unreadable", "1 if the table was found to be unreadable.", labels)
        chunks = _gauge("chunks", "Chunks of the table's copy; an estimate until it has ended.", labels)
        done = _gauge("chunks_done", "Chunks that have landed.", labels)
        rows = _gauge("copied_rows", "Rows in those chunks.", labels)
        rejected = _gauge("rejected_rows", "Rows of the table that are in _cdc_rejects.", labels)
        resume_by = _gauge("resume_by_time_seconds", "Until when Kafka keeps a waiting table's changes.", labels)
        stopped = _gauge("stopped_tables", "Tables that wait for a person.", ["pipeline"])
        present = (route_state for route_state in route_states.values() if not isinstance(route_state.current, Dropped))
        for table, route_state in zip(status.tables, present, strict=True):
            values = [self._name, table.source, table.table, table.target]
            for state in get_args(StateName):
                states.add_metric([*values, state], table.state == state)
            for job in get_args(Holder):
                held_up.add_metric([*values, job], table.held_up_by == job)
            if table.lag_seconds is not None:
                lag.add_metric(values, table.lag_seconds)
            if table.resume_by:
                resume_by.add_metric(values, table.resume_by.timestamp())
            rejected.add_metric(values, table.rejected_rows)
            failing.add_metric(values, table.failing)
            unreadable.add_metric(values, table.readable is False)
            chunks.add_metric(values, table.chunks)
            done.add_metric(values, table.chunks_done)
            rows.add_metric(values, route_state.copy.rows if route_state.copy else 0)
        stopped.add_metric([self._name], len(status.stopped))
        unfollowed = _gauge("unfollowed_tables", "Tables and views that have left the pipeline file.", ["pipeline"])
        unfollowed.add_metric([self._name], len(status.unfollowed))
        yield from (
            states,
            lag,
            held_up,
            failing,
            unreadable,
            chunks,
            done,
            rows,
            rejected,
            resume_by,
            stopped,
            unfollowed,
        )

    def _of_merges(self, route_states: RouteStates) -> Iterator[Metric]:
        """Yield what this process's apply has counted. Each counter starts at 0, so that its first rise is seen."""
        counts, has_backlogs = self._meters.apply.totals()
        if not (counts or has_backlogs):
            return
        labels, of_target = ["pipeline", "source", "table", "target"], ["pipeline", "target"]
        rows = CounterMetricFamily(f"{_PREFIX}applied_rows", "Row images merged into the lake.", labels=labels)
        backlog = _gauge("backlog_rows", "Row images that apply has found in Kafka, and has yet to merge.", labels)
        merges = SummaryMetricFamily(f"{_PREFIX}merge_seconds", "The target's merges.", labels=of_target)
        written = CounterMetricFamily(f"{_PREFIX}written_bytes", "Bytes that merges have written.", labels=of_target)
        for target, routes in by_target(route_states).items():
            total = RouteCounts()
            for route, route_state in routes.items():
                values = [self._name, route.table.source, str(route.table), str(target)]
                counted = counts.get(route, RouteCounts())
                total = total.plus(counted)
                rows.add_metric(values, counted.rows)
                if has_backlogs and counted.backlog is not None and route_state.applied:
                    backlog.add_metric(values, counted.backlog)
            merges.add_metric([self._name, str(target)], total.merges, total.merge_seconds)
            if total.written_bytes is not None or not total.merges:
                written.add_metric([self._name, str(target)], total.written_bytes or 0)
        yield from (rows, backlog, merges, written)

    def _of_jobs(self, jobs: Sequence[JobStatus]) -> Iterator[Metric]:
        labels = ["pipeline", "name", "source"]  # `job` is Prometheus's own
        states = _gauge("job_state", "1 for the state that the job is in.", [*labels, "state"])
        since = _gauge("job_start_time_seconds", "Since when it runs, and where.", [*labels, "host", "pid"])
        current = _gauge("job_file_is_current", "1 if it has the pipeline file as that is now.", labels)
        failed = _gauge("job_last_error_time_seconds", "When an error or a kill last ended it.", labels)
        for run in {str(job): job for job in reversed(jobs)}.values():  # Of a job's processes, the running one wins.
            values = [self._name, run.job, run.source or ""]
            for state in get_args(JobState):
                states.add_metric([*values, state], run.state == state)
            if run.running and run.since:
                since.add_metric([*values, str(run.host), str(run.pid)], run.since.timestamp())
            if run.running and run.file_is_current is not None:
                current.add_metric(values, run.file_is_current)
            if run.error_at:
                failed.add_metric(values, run.error_at.timestamp())
        yield from (states, since, current, failed)


def _copies_by_target(route_states: RouteStates) -> dict[TableName, set[str]]:
    return {
        target: {route_state.copy.id for route_state in routes.values() if route_state.copy}
        for target, routes in by_target(route_states).items()
    }


def _gauge(name: str, meaning: str, labels: list[str]) -> GaugeMetricFamily:
    return GaugeMetricFamily(_PREFIX + name, meaning, labels=labels)
