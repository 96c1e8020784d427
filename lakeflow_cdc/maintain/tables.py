"""Maintains the landed tables: sets their properties, compacts them, and expires their old versions."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from math import inf
from threading import Event

from lakeflow_cdc.context import Context
from lakeflow_cdc.control.locking.fence import Fence
from lakeflow_cdc.control.locking.range_lock import RangeLock
from lakeflow_cdc.lake.compaction.plan import SMALL_BYTES, Policy
from lakeflow_cdc.lake.compaction.progress import CompactionProgress
from lakeflow_cdc.lake.compaction.run import Compaction, carry_out, copy_to_compact
from lakeflow_cdc.lake.formats import needs_single_writer
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.model.state.route_state import RouteState
from lakeflow_cdc.rules.routing import layout_of
from lakeflow_cdc.telemetry.failpoints import failpoint
from lakeflow_cdc.telemetry.logs import log
from lakeflow_cdc.telemetry.outages import log_table_error_and_continue

_MAX_SECONDS_BETWEEN_VISITS = 86400
_BETWEEN_STEPS_SECONDS = 0.2  # In this pause, a merge that is waiting gets the table's lock.
_EXPIRIES_IN_RETAIN = 40  # An expiry may list the table, and frees only what has expired since the last one.


@dataclass
class LastVisit:
    """What a process remembers of one table between its passes. Losing this costs only one full visit."""

    version: int | None = None  # the table's version when nothing was left to do
    ended_at: float = -inf
    expired_at: float = -inf


@dataclass
class TableMaintenance:
    """The work of one pass on the landed tables."""

    context: Context
    fence: Fence
    policy: Policy
    retain: timedelta
    stop: Event
    visits: defaultdict[TableName, LastVisit]

    def needs_a_visit(self, name: TableName, copy: Copy | None) -> bool:
        """Return whether the table may have work to do. `copy` may be out of date.

        This check takes no lock and writes nothing, so it delays no merge.
        """
        visit = self.visits[name]
        if not copy or time.monotonic() >= visit.ended_at + _MAX_SECONDS_BETWEEN_VISITS:
            return True
        with suppress(Exception):  # The visit will report what is wrong, or take Spark's path.
            if (version := self.context.lake.table(name).version()) == visit.version:
                return False
            if self._is_expiry_due(name):
                return True
            planned = self._compaction(copy).planned_on_files()
            has_properties = planned.layout.properties.items() <= planned.table.properties().items()
            # Apply folds the small files of a table that keeps changing, and does so for many tables in one job.
            if has_properties and all(piece.reason == "fold" for piece in planned.pieces):
                visit.version = version
                return False
        return True

    def visit(self, name: TableName) -> None:
        """Compact the table step by step, and then expire its old versions."""
        failpoint("maintain.visit", table=name)
        started, progress, steps = time.monotonic(), CompactionProgress(), 0
        self.visits[name].ended_at = -inf
        while self._step(name, progress):
            steps += 1
            if self.stop.wait(_BETWEEN_STEPS_SECONDS):
                return
        if steps:
            log.info("Compacted %s in %.0f s", name, time.monotonic() - started)

    def compact_small_pieces(self, names: Sequence[TableName]) -> None:
        """Compact the tables' small files in one Spark job.

        What fails is retried, and reported, in its table's visit.
        """
        with ExitStack() as locks, log_table_error_and_continue("Compacting small tables"):
            compactions = []
            for name in names:
                if (lock := self.context.control.locks.table(name)).acquire(blocking=False):
                    locks.callback(lock.release)
                    with suppress(Exception):
                        if copy := copy_to_compact(self._route_states(name)):
                            planned = self._compaction(copy).planned_on_files()
                            compactions.append(planned.keeping(lambda piece: piece.size < SMALL_BYTES))
            carry_out(compactions, self.context.lake.session, lambda compaction: self._writing(compaction.name))

    def _step(self, name: TableName, progress: CompactionProgress) -> bool:
        """Do one step under the table's lock, and return whether another must follow.

        A merge waits one step at most.
        """
        lock = self.context.control.locks.table(name)
        with lock, self._writing(name):
            route_states = self._route_states(name)  # under the lock, since apply may have altered the table just now
            if not ((copy := copy_to_compact(route_states)) and self.context.lake.table(name).exists()):
                return False
            compaction = self._compaction(copy)
            if compaction.layout.properties:
                compaction.table.set_properties(compaction.layout.properties)
            failpoint("maintain.compact", table=name)
            if (step := progress.next_step(progress.plan(compaction))).pieces:
                [outcome] = carry_out([step], self.context.lake.session, self._committing)
                if error := progress.absorb(step, outcome):
                    raise error
                return True
            compaction.table.optimize(compaction.schema, compaction.layout)
            # A step of apply that is repeated reads the version that it recorded, however old that has become.
            if not any(state.applied and state.applied.merging_from is not None for state in route_states):
                self._finish(compaction, lock)
        return False

    def _finish(self, compaction: Compaction, lock: RangeLock) -> None:
        visit = self.visits[compaction.name]
        if self._is_expiry_due(compaction.name):
            failpoint("maintain.expire", table=compaction.name)
            compaction.table.expire(compaction.layout, self.retain, lock.release)
            visit.expired_at = time.monotonic()
        visit.version, visit.ended_at = compaction.table.version(), time.monotonic()

    def _route_states(self, name: TableName) -> list[RouteState]:
        return [
            route_state for route, route_state in self.context.control.route_states().items() if route.target == name
        ]

    def _is_expiry_due(self, name: TableName) -> bool:
        return time.monotonic() >= self.visits[name].expired_at + self.retain.total_seconds() / _EXPIRIES_IN_RETAIN

    def _compaction(self, copy: Copy) -> Compaction:
        return Compaction.of(self.context.lake, copy, layout_of(self.context.config, copy.route), self.policy)

    @contextmanager
    def _committing(self, _compaction: Compaction) -> Iterator[None]:
        self.fence.token.require()
        yield

    @contextmanager
    def _writing(self, name: TableName) -> Iterator[None]:
        """Guard a write against a takeover by another process.

        Maintenance changes no row, so a late commit harms only Delta on S3, where two commits can get one version.
        """
        if self.fence.is_leased and needs_single_writer(self.context.config):
            signatures = self.context.signatures
            try:
                with self.fence.writing(name, signatures.sign):
                    yield
            finally:
                signatures.unsign(self.fence.token.name)
        else:
            self.fence.token.require()
            yield
