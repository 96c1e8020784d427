"""Thins the Iceberg tables that apply writes, in a thread beside the batches.

Thinning removes the snapshots between the cuts that are kept, which limits the size of a table's metadata.
"""

import time
from collections.abc import Mapping
from threading import Thread

from lakeflow_cdc.context import Context
from lakeflow_cdc.lake import thinning
from lakeflow_cdc.lake.formats import format_of
from lakeflow_cdc.lake.metadata.tables import MetadataTables
from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.model.names import Route, TableName
from lakeflow_cdc.model.state.route_state import RouteStates
from lakeflow_cdc.telemetry.logs import log_and_continue
from lakeflow_cdc.telemetry.outages import log_table_error_and_continue

WRITES_BETWEEN_CHECKS = 50
# Each pass over targets reads `_cdc_commits`, so the pause after it is several times as long as the pass.
_PAUSE_FACTOR, _LONGEST_PAUSE_SECONDS = 10, 300.0


class Thinner:
    """Counts each table's snapshots at the start, in case it has too many already, and then after every 50 writes."""

    def __init__(self, context: Context) -> None:
        self._is_needed = format_of(context.config).needs_thinning
        self._lake, self._locks = context.lake, context.control.locks
        self._metadata_tables, self._pins = MetadataTables(context.config, context.lake), context.pins
        self._last_write: dict[Route, Position | None] = {}
        self._writes: dict[TableName, int] = {}  # since the table was last due
        self._due: dict[TableName, str] = {}  # with each table's owner
        self._batches = WRITES_BETWEEN_CHECKS  # each of which may have written the metadata tables
        self._thread: Thread | None = None
        self._paused_until = 0.0

    def count(self, route_states: RouteStates) -> None:
        """Count the writes of the batch that has just ended, and start a pass if one is due."""
        if not self._is_needed:
            return
        self._batches += 1
        for route, state in route_states.items():
            if not (state.copy and state.applied) or self._last_write.get(route, False) == state.applied.changed:
                continue
            if state.is_active and not state.is_staged:
                self._last_write[route] = state.applied.changed
                writes = self._writes.get(route.target, WRITES_BETWEEN_CHECKS) + 1
                if writes >= WRITES_BETWEEN_CHECKS:
                    self._due[route.target], writes = state.copy.owner, 0
                self._writes[route.target] = writes
        if not (self._thread and self._thread.is_alive()):
            self._start_if_due()

    def wait(self) -> None:
        if self._thread:
            self._thread.join()

    def _start_if_due(self) -> None:
        owners: dict[TableName, str] = {}
        if time.monotonic() >= self._paused_until:
            owners, self._due = self._due, {}
        if with_metadata_tables := self._batches >= WRITES_BETWEEN_CHECKS:
            self._batches = 0
        if owners or with_metadata_tables:
            self._thread = Thread(target=self._thin, args=(owners, with_metadata_tables), name="thinning", daemon=True)
            self._thread.start()

    def _thin(self, owners: Mapping[TableName, str], with_metadata_tables: bool) -> None:
        with log_and_continue("Thinning snapshots"):
            if with_metadata_tables:
                thinning.thin_metadata_tables(self._metadata_tables, self._locks.named("ledger"))
            targets = []
            for target in thinning.with_too_many_snapshots(self._metadata_tables, owners):
                with log_table_error_and_continue(f"Reading the owner of {target}"):
                    if self._lake.table(target).owner() == owners[target]:
                        targets.append(target)
            if targets:
                started = time.monotonic()
                thinning.thin(self._metadata_tables, targets, self._pins.versions(), self._locks.table)
                ended = time.monotonic()
                self._paused_until = ended + min((ended - started) * _PAUSE_FACTOR, _LONGEST_PAUSE_SECONDS)
