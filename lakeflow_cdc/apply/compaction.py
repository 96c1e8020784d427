"""Compacts the tables that apply has changed, in short steps between its batches."""

import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from threading import Event, Lock

from lakeflow_cdc.apply.planner import Step
from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.control import Control
from lakeflow_cdc.control.fence import Fence
from lakeflow_cdc.lake.compaction import STEP_BYTES, Compaction, carry_out
from lakeflow_cdc.lake.files.compaction_plan import STEADY
from lakeflow_cdc.lake.files.edits import NeedsSparkError
from lakeflow_cdc.lake.protocol import Lake, LostRaceError
from lakeflow_cdc.lake.signatures import signatures_of
from lakeflow_cdc.model.blame import blame, cause_of
from lakeflow_cdc.model.chunks import Copy
from lakeflow_cdc.model.route_state import RouteStates
from lakeflow_cdc.model.tables import TableName
from lakeflow_cdc.rules.routing import layout_of
from lakeflow_cdc.telemetry.failpoints import failpoint
from lakeflow_cdc.telemetry.logs import log

PATIENCE_SECONDS = 5.0  # after which a batch leaves the step running
# A table's files are looked at after so many merges, or so many bytes of changes. On Spark's path a look costs more.
MERGES, _BYTES, _SPARKS_FACTOR = 8, 1 << 20, 4
_TABLES_IN_A_STEP = 100
_STEP_FOR_EACH_BYTE = 4  # of changes, so that steps keep up with large batches
_SORTED_FOR_EACH_BYTE = 8  # so disorder that apply has not caused is left to maintenance, for the most part
_SECONDS_AFTER_AN_ERROR = 600


@dataclass
class _Wear:
    """What apply has done to a table since the last look. Losing it only delays the next."""

    merges: int = 0
    bytes: int = 0
    may_sort_bytes: int = 0
    needs_spark: bool = False
    is_behind: bool = False  # the last step left some of its plan
    tried: set[frozenset[str]] = field(default_factory=set)  # while it has been behind
    rests_until: float = 0

    @property
    def is_due(self) -> bool:
        factor = _SPARKS_FACTOR if self.needs_spark else 1
        has_changed = self.merges >= factor * MERGES or self.bytes >= factor * _BYTES
        return (has_changed or self.is_behind) and time.monotonic() >= self.rests_until


class Compactor:
    def __init__(self, config: PipelineConfig, lake: Lake, control: Control, fence: Fence, stop: Event) -> None:
        self._config, self._lake, self._control, self._fence, self._stop = config, lake, control, fence, stop
        self._wear: dict[TableName, _Wear] = {}  # the table that has waited longest comes first
        self._lock = Lock()
        self._running: Future[None] | None = None
        self._held: dict[TableName, Callable[[], None]] = {}  # how to release each table's lock

    @property
    def busy_tables(self) -> set[TableName]:
        with self._lock:
            return set(self._held)

    def count(self, steps: Iterable[Step]) -> None:
        """With those that have been done."""
        with self._lock:
            for step in steps if self._config.maintain.every else ():
                if step.merge and step.place == step.copy.route.target:
                    wear = self._wear.setdefault(step.place, _Wear())
                    wear.merges += 1
                    wear.bytes += step.merge.rows.bytes
                    wear.may_sort_bytes += _SORTED_FOR_EACH_BYTE * step.merge.rows.bytes

    def step(self, route_states: RouteStates, busy_tables: Collection[TableName]) -> None:
        """One for all tables that are due. It raises only an error that is not a table's."""
        if self._is_running(0) or self._stop.is_set() or not (copies := self._due(route_states, busy_tables)):
            return
        # Taken here and not in the thread, so that a job which ends after this batch waits for them.
        locks = {name: self._control.locks.table(name) for name in copies}
        with self._lock:
            self._held = {name: lock.release for name, lock in locks.items() if lock.acquire(blocking=False)}
        pool = ThreadPoolExecutor(1)
        self._running = pool.submit(self._compact, {name: copies[name] for name in self._held})
        pool.shutdown(wait=False)
        self._is_running(PATIENCE_SECONDS)

    def _is_running(self, patience: float) -> bool:
        if running := self._running:
            if wait([running], patience).not_done:
                return True
            self._running = None
            running.result()
        return False

    def _due(self, route_states: RouteStates, busy_tables: Collection[TableName]) -> dict[TableName, Copy]:
        """A table on Spark's path has a step to itself, since that is slow and the others' locks would be held."""
        with self._lock:
            due = {name: wear for name, wear in self._wear.items() if wear.is_due and name not in busy_tables}
        if not due:
            return {}
        copies = {route.target: one.copy for route, one in route_states.items() if one.copy and one.is_settled}
        names = [name for name in due if name in copies]
        if names and due[names[0]].needs_spark:
            return {names[0]: copies[names[0]]}
        return {
            name: copies[name] for name in [name for name in names if not due[name].needs_spark][:_TABLES_IN_A_STEP]
        }

    def _compact(self, copies: Mapping[TableName, Copy]) -> None:
        try:
            compactions, used = dict[TableName, Compaction](), 0
            for name, copy in copies.items():
                with self._working_on([name]):
                    if used < STEP_BYTES and (step := self._planned(name, copy, is_alone=len(copies) == 1)).pieces:
                        compactions[name], used = step, used + step.size
                if name not in compactions:
                    self._release([name])
            with self._working_on(compactions):
                errors = carry_out(list(compactions.values()), self._lake.session, self._committing)
                for (name, compaction), error in zip(compactions.items(), errors, strict=True):
                    if error:
                        self._fail(name, error)
                    else:
                        log.debug("%s: compacted %d bytes", name, compaction.size)
        finally:
            self._release(self.busy_tables)

    def _release(self, names: Iterable[TableName]) -> None:
        with self._lock:
            for name in names:
                self._held.pop(name)()

    def _planned(self, name: TableName, copy: Copy, is_alone: bool) -> Compaction:
        failpoint("apply.compact", table=name)
        wear = self._wear[name]
        compaction = Compaction.of(self._lake, copy, layout_of(self._config, copy.route), STEADY)
        try:
            compaction, wear.needs_spark = compaction.planned_on_files(), False
        except NeedsSparkError:
            wear.needs_spark = True
            if not is_alone:
                return compaction
            compaction = compaction.planned_for_spark()
        with self._lock:
            may_sort = wear.may_sort_bytes > 0 and not wear.needs_spark  # Spark may have to sort the whole table
            wanted = compaction.keeping(lambda one: one.names not in wear.tried and (may_sort or one.reason != "sort"))
            step = wanted.step(max(STEP_BYTES, _STEP_FOR_EACH_BYTE * wear.bytes))
            wear.merges = wear.bytes = 0
            wear.may_sort_bytes -= sum(piece.size for piece in step.pieces if piece.reason == "sort")
            wear.is_behind = len(step.pieces) < len(wanted.pieces)
            wear.tried = wear.tried | {piece.names for piece in step.pieces} if wear.is_behind else set()
            self._wear[name] = self._wear.pop(name)
        return step

    @contextmanager
    def _committing(self, compaction: Compaction) -> Iterator[None]:
        """It changes no row, so a late commit harms only where it can take the place of another."""
        self._fence.token.require()
        may_overwrite = self._config.is_delta_on_s3 and not compaction.version
        sign = signatures_of(self._config, self._lake).sign
        with self._fence.writing(compaction.name, sign) if may_overwrite else nullcontext():
            yield

    @contextmanager
    def _working_on(self, names: Collection[TableName]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if blame(error) != "table":
                raise
            for name in names:
                self._fail(name, error)

    def _fail(self, name: TableName, error: Exception) -> None:
        with self._lock:
            wear = self._wear[name]
            wear.is_behind, wear.tried = True, set()
            if not isinstance(error, LostRaceError):
                wear.rests_until = time.monotonic() + _SECONDS_AFTER_AN_ERROR
                log.warning("The compaction of %s failed, and will be tried again: %s", name, cause_of(error))
                log.debug("Where it failed:", exc_info=error)
