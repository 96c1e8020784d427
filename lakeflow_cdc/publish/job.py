"""Keeps `_cdc_status` and the views up to date, beside apply."""

from collections.abc import Mapping
from datetime import UTC, datetime
from threading import Event

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.control import open_control
from lakeflow_cdc.lake import open_lake
from lakeflow_cdc.lake.metadata_tables import MetadataTables, StatusRow
from lakeflow_cdc.model.route_state import PARTIAL, RouteState
from lakeflow_cdc.model.spark_sql import SparkSource
from lakeflow_cdc.model.tables import Route, TableName
from lakeflow_cdc.publish.views import Views
from lakeflow_cdc.rules.routing import rule_of
from lakeflow_cdc.telemetry.logs import log_and_continue

_WORST_FIRST = ("stopped", "recopying", "copying", "live")
_MOST_NAMED = 10


class PublishJob:
    def __init__(self, config: PipelineConfig, spark: SparkSource) -> None:
        lake = open_lake(config, spark)
        self._control, self._metadata_tables = open_control(config, lake.session, rule_of), MetadataTables(config, lake)
        self.views = Views(config, lake, self._control)

    def write_status(self) -> None:
        with log_and_continue("Writing _cdc_status"), self._control.locks.named("ledger"):
            rows = status_rows(self._control.route_states(), datetime.now(UTC))
            self._metadata_tables.write_status([*rows, *self.views.rows.values()])

    def run_once(self, stop: Event) -> None:
        self.views.refresh_due(stop, every_one=True)
        self.write_status()

    @property
    def failures(self) -> list[str]:
        return [f"{row.target}: {row.reason}" for row in self.views.rows.values() if row.state == "stopped"]


def status_rows(route_states: Mapping[Route, RouteState], now: datetime) -> list[StatusRow]:
    """A target is as well, and as fresh, as the worst of its routes that the source still has."""
    by_target: dict[TableName, dict[Route, RouteState]] = {}
    for route, route_state in route_states.items():
        by_target.setdefault(route.target, {})[route] = route_state
    rows = []
    for target, routes in sorted(by_target.items()):
        present = {route: one for route, one in routes.items() if not one.is_dropped}
        times = [one.shown_through for one in (present or routes).values()]
        through = None if None in times else min(filter(None, times))
        if not present:
            rows.append(StatusRow(str(target), "dropped", None, through, now))
            continue
        worst = min(present, key=lambda route: _WORST_FIRST.index(route_states[route].state[0]))
        state, reason = present[worst].state
        notes = [(worst, reason)] if reason else []
        notes += [(route, PARTIAL) for route, one in present.items() if one.is_partial][:1]
        told = [f"{route.label}: {note}" if len(routes) > 1 else note for route, note in notes]
        if kept := [
            route.label for route, one in routes.items() if one.is_dropped and one.is_housed and not one.is_leaving
        ]:
            more = f" and {len(kept) - _MOST_NAMED} more" * (len(kept) > _MOST_NAMED)
            named = ", ".join(kept[:_MOST_NAMED]) + more
            told.append(f"It keeps the last rows of tables that are gone from the source: {named}.")
        rows.append(StatusRow(str(target), state, " ".join(told) or None, through, now))
    return rows
