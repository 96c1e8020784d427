"""Thins the snapshots of the Iceberg tables that apply writes, beside the batches."""

import time
from collections.abc import Mapping
from threading import Thread

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.control import Control
from lakeflow_cdc.control.pins import Pins
from lakeflow_cdc.lake import thinning
from lakeflow_cdc.lake.metadata_tables import MetadataTables
from lakeflow_cdc.lake.protocol import Lake
from lakeflow_cdc.model.position import Position
from lakeflow_cdc.model.route_state import RouteStates
from lakeflow_cdc.model.tables import Route, TableName
from lakeflow_cdc.telemetry.logs import log_and_continue

WRITES_BETWEEN_LOOKS = 50
_PAUSES_PER_PASS, _LONGEST_PAUSE_SECONDS = 10, 1200.0  # each pass reads `_cdc_commits`


class Thinner:
    """It looks at each table once, which finds one that is old already, and again whenever it has had some writes."""

    def __init__(self, config: PipelineConfig, lake: Lake, control: Control) -> None:
        self._is_needed = config.sink.format == "iceberg"
        self._metadata_tables, self._pins, self._locks = (
            MetadataTables(config, lake),
            Pins(config, control),
            control.locks,
        )
        self._changed: dict[Route, Position | None] = {}
        self._writes: dict[TableName, int] = {}  # since the last look
        self._batches = WRITES_BETWEEN_LOOKS  # any of which may write the metadata tables's tables
        self._thread: Thread | None = None
        self._next_at = 0.0

    def count(self, route_states: RouteStates) -> None:
        """At the end of each batch."""
        if not self._is_needed:
            return
        self._batches += 1
        due = {}
        for route, route_state in route_states.items():
            if route_state.copy and route_state.applied and route_state.is_going and not route_state.is_staged:
                is_written = self._changed.get(route) != route_state.applied.changed
                self._changed[route] = route_state.applied.changed
                self._writes[route.target] = self._writes.get(route.target, WRITES_BETWEEN_LOOKS) + is_written
                if self._writes[route.target] >= WRITES_BETWEEN_LOOKS:
                    due[route.target] = route_state.copy.owner
        if (self._thread and self._thread.is_alive()) or time.monotonic() < self._next_at:
            return
        if (with_metadata_tables := self._batches >= WRITES_BETWEEN_LOOKS) or due:
            self._writes |= dict.fromkeys(due, 0)
            self._batches = 0 if with_metadata_tables else self._batches
            self._thread = Thread(target=self._look, args=(due, with_metadata_tables), name="thinning", daemon=True)
            self._thread.start()

    def wait(self) -> None:
        if self._thread:
            self._thread.join()

    def _look(self, owners: Mapping[TableName, str], with_metadata_tables: bool) -> None:
        with log_and_continue("Thinning snapshots"):
            if with_metadata_tables:
                thinning.thin_cuts(self._metadata_tables, self._locks.named("ledger"))
            crowded = thinning.crowded(self._metadata_tables, owners)
            if targets := [
                target for target in crowded if self._metadata_tables.lake.table(target).owner() == owners[target]
            ]:
                started = time.monotonic()
                thinning.thin(self._metadata_tables, targets, self._pins.versions(), self._locks.table)
                ended = time.monotonic()
                self._next_at = ended + min((ended - started) * _PAUSES_PER_PASS, _LONGEST_PAUSE_SECONDS)
