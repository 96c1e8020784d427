"""Keeps `_cdc_status` and the views up to date, beside apply."""

from collections.abc import Mapping
from datetime import UTC, datetime
from threading import Event

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.context import Context
from lakeflow_cdc.lake.metadata.tables import MetadataTables, StatusRow
from lakeflow_cdc.model.names import Route, TableName
from lakeflow_cdc.model.state.route_queries import by_target
from lakeflow_cdc.model.state.route_state import PARTIAL, RouteState
from lakeflow_cdc.model.state.states import Dropped
from lakeflow_cdc.model.text.spark_sql import SparkSource
from lakeflow_cdc.publish.views import Views
from lakeflow_cdc.telemetry.logs import log_and_continue

_WORST_FIRST = ("stopped", "recopying", "copying", "live")
_MAX_NAMED = 10
ROWS_PER_CALL = 1000  # the most rows that a call of `write_status` writes on average, while no state changes


class PublishJob:
    def __init__(self, config: PipelineConfig, spark: SparkSource) -> None:
        context = Context.open(config, spark)
        self._control, self._metadata_tables = context.control, MetadataTables(config, context.lake)
        self.views = Views(context)
        self._written: list[tuple[str, str, str | None]] = []  # each target's state and reason
        self._calls = 0  # since that write

    def write_status(self, at_once: bool = False) -> None:
        """Write `_cdc_status`.

        If there are many targets and only their times have changed, most calls write nothing.
        """
        with log_and_continue("Writing _cdc_status"), self._control.locks.named("ledger"):
            rows = [*status_rows(self._control.route_states(), datetime.now(UTC)), *self.views.rows.values()]
            states = [(row.target, row.state, row.reason) for row in rows]
            self._calls += 1
            if at_once or states != self._written or len(rows) <= self._calls * ROWS_PER_CALL:
                self._metadata_tables.write_status(rows)
                self._written, self._calls = states, 0

    def run_once(self, stop: Event) -> None:
        self.views.refresh_due(stop, all_views=True)
        self.write_status(at_once=True)

    @property
    def failures(self) -> list[str]:
        return [f"{row.target}: {row.reason}" for row in self.views.rows.values() if row.state == "stopped"]


def status_rows(route_states: Mapping[Route, RouteState], now: datetime) -> list[StatusRow]:
    """Return a row for each target. Its state and time are the worst among its routes that the source still has."""
    return [_status_row(target, routes, now) for target, routes in sorted(by_target(route_states).items())]


def _status_row(target: TableName, routes: Mapping[Route, RouteState], now: datetime) -> StatusRow:
    present = {route: state for route, state in routes.items() if not isinstance(state.current, Dropped)}
    times = [route_state.shown_through for route_state in (present or routes).values()]
    through = None if None in times else min(filter(None, times))
    if not present:
        return StatusRow(str(target), "dropped", None, through, now)
    worst = min(present, key=lambda route: _WORST_FIRST.index(routes[route].current.name))
    worst_state = present[worst].current
    notes = [(worst, worst_state.reason)] if worst_state.reason else []
    notes += [(route, PARTIAL) for route, route_state in present.items() if route_state.is_partial][:1]
    reasons = [f"{route.label}: {note}" if len(routes) > 1 else note for route, note in notes]
    if kept := [
        route.label
        for route, route_state in routes.items()
        if route not in present and route_state.has_target_rows and not route_state.is_leaving
    ]:
        more = f" and {len(kept) - _MAX_NAMED} more" * (len(kept) > _MAX_NAMED)
        named = ", ".join(kept[:_MAX_NAMED]) + more
        reasons.append(f"It keeps the last rows of tables that are gone from the source: {named}.")
    return StatusRow(str(target), worst_state.name, " ".join(reasons) or None, through, now)
