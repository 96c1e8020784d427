"""Keeps `_cdc_status` and the views up to date, beside apply."""

from datetime import UTC, datetime
from threading import Event

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.context import Context
from lakeflow_cdc.lake.metadata.tables import MetadataTables, StatusRow
from lakeflow_cdc.model.text.spark_sql import SparkSource
from lakeflow_cdc.publish.former_names import forget_former_names
from lakeflow_cdc.publish.status_rows import status_rows
from lakeflow_cdc.publish.unfollowed import find_unfollowed, in_the_file
from lakeflow_cdc.publish.views import Views
from lakeflow_cdc.telemetry.logs import log_and_continue

ROWS_PER_CALL = 1000  # the most rows that a call of `write_status` writes on average, while no state changes


class PublishJob:
    def __init__(self, config: PipelineConfig, spark: SparkSource) -> None:
        context = Context.open(config, spark)
        self._config, self._control = config, context.control
        self._metadata_tables = MetadataTables(config, context.lake)
        self.views = Views(context)
        self._written: list[tuple[str, str, str | None]] = []  # each target's state and reason
        self._calls = 0  # since that write

    def write_status(self, at_once: bool = False) -> None:
        """Write `_cdc_status`.

        If there are many targets and only their times have changed, most calls write nothing.
        """
        with log_and_continue("Writing _cdc_status"), self._control.locks.named("ledger"):
            rows = self._rows()
            states = [(row.target, row.state, row.reason) for row in rows]
            self._calls += 1
            if self._written and not rows:
                self._metadata_tables.clear_status()
            if at_once or states != self._written or len(rows) <= self._calls * ROWS_PER_CALL:
                self._metadata_tables.write_status(rows)
                forget_former_names(self._metadata_tables)
                self._written, self._calls = states, 0

    def _rows(self) -> list[StatusRow]:
        route_states, views = self._control.all_route_states(), self.views.rows
        # A view may ask for the name of a table that has left. The view's row then says that the table is in its way.
        unfollowed = (table for table in find_unfollowed(self._config, route_states) if table.target not in views)
        return [*status_rows(in_the_file(route_states), datetime.now(UTC), unfollowed), *views.values()]

    def run_once(self, stop: Event) -> None:
        self.views.refresh_due(stop, all_views=True)
        self.write_status(at_once=True)

    @property
    def failures(self) -> list[str]:
        return [f"{row.target}: {row.reason}" for row in self.views.rows.values() if row.state == "stopped"]
