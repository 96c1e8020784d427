"""The maintenance job. It changes no row, and may run beside the others."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from itertools import takewhile
from math import inf
from threading import Event

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.control import open_control
from lakeflow_cdc.control.fence import Fence
from lakeflow_cdc.control.pins import Pins
from lakeflow_cdc.control.rounds import Pieces, one_round, until_settled
from lakeflow_cdc.lake import open_lake, thinning
from lakeflow_cdc.lake.compaction import STEP_BYTES, Compaction, carry_out
from lakeflow_cdc.lake.files.compaction_plan import SMALL_BYTES, STEADY, THOROUGH, Piece, Policy
from lakeflow_cdc.lake.metadata_tables import MetadataTables
from lakeflow_cdc.lake.ownership import view_owner
from lakeflow_cdc.lake.protocol import LakeTable, LostRaceError
from lakeflow_cdc.lake.signatures import signatures_of
from lakeflow_cdc.model.errors import LakeflowError
from lakeflow_cdc.model.failures import Failures
from lakeflow_cdc.model.layout import Layout
from lakeflow_cdc.model.route_state import RouteState
from lakeflow_cdc.model.spark_errors import error_summary
from lakeflow_cdc.model.spark_sql import SparkSource
from lakeflow_cdc.model.tables import TableName
from lakeflow_cdc.rules.routing import layout_of, rule_of
from lakeflow_cdc.telemetry.failpoints import failpoint
from lakeflow_cdc.telemetry.logs import log
from lakeflow_cdc.telemetry.outages import passed_over

# Without a lock on the table, a younger file may belong to a MERGE that another machine has not committed yet.
_SHORTEST_UNLOCKED_RETAIN = timedelta(days=1)
_LONGEST_REST_SECONDS = 86400
_REST_FOR_EACH_SECOND = 4  # of work inside apply's process, as long as the pass ends within half of `every`
_BETWEEN_STEPS_SECONDS = 0.2  # in which a merge that waits gets the lock
_ROUTE_STATES_SECONDS = 5
_EXPIRIES_IN_RETAIN = 40
_TABLES_IN_A_JOB = 100
_MOST_ROUNDS = 8  # over the files of a table's first plan. Each round of sorting leaves a quarter of the overlap.


class MaintainJob:
    _fence: Fence  # of the pass at work

    def __init__(self, config: PipelineConfig, spark: SparkSource) -> None:
        self._config, self._lake = config, open_lake(config, spark)
        self._control = open_control(config, self._lake.session, rule_of)
        self._signatures = signatures_of(config, self._lake)
        self._left: dict[TableName, tuple[int, float]] = {}  # its version after its last pass, and when that was
        self._expired_at: dict[TableName, float] = {}
        self._by_target: dict[TableName, list[RouteState]] = {}
        self._read_at = -inf

    def run(self, stop: Event, beside_apply: bool) -> list[str]:
        """Return what failed. `beside_apply` says that this process runs the pipeline's apply."""
        locks = self._control.locks
        with ExitStack() as stack:
            if not stack.enter_context(locks.job("maintain", stop)):
                return []
            needs_a_turn = self._config.is_delta_on_s3 and not locks.cover_every_job and not beside_apply
            if needs_a_turn and not stack.enter_context(locks.job("apply", stop, wait=False)):
                raise LakeflowError(
                    "An apply is running or has just crashed, and two drivers must not write one Delta table on S3. "
                    "Leave maintenance to its `maintain.every`, or run it to a clean end first."
                )
            if needs_a_turn and self._control.apply_tokens.names():  # the last apply may only be paused
                Fence.take(self._control, self._signatures, "apply")
            self._fence = stack.enter_context(Fence.held(self._control, self._signatures, "maintain"))
            started, failures = time.monotonic(), self._tables(stop, beside_apply)
            try:
                self._trim(stop, needs_a_turn)
            except Exception as error:
                failures.append(f"The state: {error_summary(str(error))}")
            log.info("Maintained the lake in %.0f s", time.monotonic() - started)
            return failures

    def _tables(self, stop: Event, beside_apply: bool) -> list[str]:
        self._read_at = -inf
        names, policy = list(self._routes()), STEADY if beside_apply else THOROUGH
        pieces: Pieces = {
            str(name): (f"The maintenance of {name}", partial(self._table, name, policy, stop)) for name in names
        }
        others: dict[str, tuple[str, Callable[[], object]]] = {
            view.target: (f"The maintenance of {view.target}", partial(self._view, view.name))
            for view in self._config.views
        }
        others["The metadata tables"] = "The maintenance of the metadata tables", self._metadata_tables
        every, attempts = self._config.maintain.every, self._control.attempts["maintain"]
        longest_rest = every.total_seconds() / 2 / len(names) if beside_apply and every and names else 0
        failed: dict[str, Failures] = {}
        with attempts.running((known := {**pieces, **others}).keys):
            with passed_over("Thinning snapshots"):
                self._thin()
            if not beside_apply:  # whose steps have done so
                failing = attempts.failures()
                self._compact_small([name for name in names if str(name) not in failing], stop)
            for name in takewhile(lambda _: not stop.is_set(), names):
                started = time.monotonic()
                if not self._is_as_left(name):
                    failed |= one_round(attempts, {str(name): pieces[str(name)]}, stop)
                stop.wait(min(_REST_FOR_EACH_SECOND * (time.monotonic() - started), longest_rest))
            retried = {key: known[key] for key, failures in failed.items() if failures.awaited_retry}
            failed = {key: failures for key, failures in failed.items() if key not in retried}
            failed |= until_settled(attempts, retried | others, stop)
        return [f"{name}: {one.reason if one.is_suspect else one.cause or one.reason}" for name, one in failed.items()]

    def _routes(self) -> dict[TableName, list[RouteState]]:
        """By target. It is read again every few seconds, since DDL may have been followed since the pass began."""
        if time.monotonic() > self._read_at + _ROUTE_STATES_SECONDS:
            self._by_target = {}
            for route, route_state in self._control.route_states().items():
                self._by_target.setdefault(route.target, []).append(route_state)
            self._read_at = time.monotonic()
        return self._by_target

    def _thin(self) -> None:
        metadata_tables, views = MetadataTables(self._config, self._lake), [view.name for view in self._config.views]
        settled = [name for name, route_states in self._routes().items() if any(one.is_settled for one in route_states)]
        if names := thinning.crowded(metadata_tables, [*settled, *views]):
            thinning.thin(
                metadata_tables, names, Pins(self._config, self._control).versions(), self._control.locks.table
            )

    def _is_as_left(self, name: TableName) -> bool:
        """If so, only the passing of time can have given it work, and that is looked for once a day."""
        version, when = self._left.get(name, (None, -inf))
        with suppress(Exception):  # its attempt tells
            return time.monotonic() < when + _LONGEST_REST_SECONDS and self._lake.table(name).version() == version
        return False

    def _compaction(self, name: TableName, policy: Policy) -> Compaction | None:
        """Under the table's lock. None if it is not to be maintained now."""
        copy = next((route_state.copy for route_state in self._routes().get(name, ()) if route_state.is_settled), None)
        if not (copy and self._lake.table(name).exists()):
            return None
        return Compaction.of(self._lake, copy, layout_of(self._config, copy.route), policy)

    def _compact_small(self, names: Sequence[TableName], stop: Event) -> None:
        """Many tables share a Spark job here. What fails is tried again, and told, in its table's own attempt."""
        for start in range(0, len(names), _TABLES_IN_A_JOB):
            with ExitStack() as locks, passed_over("Compacting small tables"):
                small = []
                for name in () if stop.is_set() else names[start : start + _TABLES_IN_A_JOB]:
                    if (lock := self._control.locks.table(name)).acquire(blocking=False):
                        locks.callback(lock.release)
                        with suppress(Exception):
                            if found := self._compaction(name, THOROUGH):
                                small.append(found.planned_on_files().keeping(lambda piece: piece.size < SMALL_BYTES))
                carry_out([one for one in small if one.pieces], self._lake.session, self._committing)

    def _table(self, name: TableName, policy: Policy, stop: Event) -> None:
        started, progress = time.monotonic(), _Progress()
        try:
            while not self._step(name, policy, progress):
                if stop.wait(_BETWEEN_STEPS_SECONDS):
                    return
        except Exception:
            self._read_at = -inf  # the table may have been copied again just now
            raise
        if progress.tried:
            log.info("Compacted %s in %.0f s", name, time.monotonic() - started)

    def _step(self, name: TableName, policy: Policy, progress: "_Progress") -> bool:
        """Returns whether it was the last. A merge waits for one step at most."""
        with self._control.locks.table(name), self._writing(name):
            if not (compaction := self._compaction(name, policy)):
                return True
            table, layout = compaction.table, compaction.layout
            if layout.properties:
                table.set_properties(layout.properties)
            failpoint("maintain.compact", table=name)
            if (compaction := progress.next_step(compaction.planned())).pieces:
                [error] = carry_out([compaction], self._lake.session, self._committing)
                if isinstance(error, LostRaceError):
                    progress.lose(compaction)
                elif error:
                    raise error
                return False
            table.optimize(compaction.schema, layout)
            # A step that is repeated reads the version that it recorded, however old that has become.
            if not any(one.applied and one.applied.merging_from is not None for one in self._routes().get(name, ())):
                self._expire(name, table, layout)
                self._left[name] = table.version(), time.monotonic()
        return True

    def _expire(self, name: TableName, table: LakeTable, layout: Layout) -> None:
        """It may list the table, and can free only what has expired since the last time."""
        if time.monotonic() >= self._expired_at.get(name, -inf) + self._retain.total_seconds() / _EXPIRIES_IN_RETAIN:
            failpoint("maintain.expire", table=name)
            table.expire(layout, self._retain)
            self._expired_at[name] = time.monotonic()

    @contextmanager
    def _committing(self, _compaction: Compaction) -> Iterator[None]:
        self._fence.token.require()
        yield

    @contextmanager
    def _writing(self, name: TableName) -> Iterator[None]:
        """It changes no row, so a late commit harms only where it can take the place of another."""
        fence = self._fence
        if fence.is_leased and self._config.is_delta_on_s3:
            try:
                with fence.writing(name, self._signatures.sign):
                    yield
            finally:
                self._signatures.unsign(fence.token.name)
        else:
            fence.token.require()
            yield

    def _view(self, name: TableName) -> None:
        """Each refresh writes it anew, so there is nothing to compact."""
        with self._control.locks.table(name):
            if (table := self._lake.table(name)).owner() == view_owner(self._config.name):
                table.expire(Layout(), self._retain)

    def _metadata_tables(self) -> None:
        metadata_tables = MetadataTables(self._config, self._lake)
        thinning.thin_cuts(metadata_tables, self._control.locks.named("ledger"))
        with self._control.locks.named("ledger"):
            metadata_tables.maintain(self._retain)

    @property
    def _retain(self) -> timedelta:
        retain = thinning.with_margin(self._config, self._config.maintain.retain)
        return retain if self._control.locks.cover_every_job else max(retain, _SHORTEST_UNLOCKED_RETAIN)

    def _trim(self, stop: Event, has_applys_turn: bool) -> None:
        control = self._control
        self._fence.token.require()
        with control.locks.job("snapshot", stop, wait=False) as idle:
            if idle:
                with Fence.held(control, self._signatures, "snapshot"):
                    control.copies.trim()
        control.applied.trim()
        kept = control.cascades.names()  # listed first, so that a copy which begins now is not taken for an old one
        for copy_id in set(kept) - {known.copy.id for known in control.copies.read().values() if known.copy}:
            (control.cascades / copy_id).remove()
        # A running query trims its own checkpoint, and removes older ones when it starts.
        with control.locks.job("apply", stop, wait=False) as idle:
            if idle or has_applys_turn:
                control.checkpoints.remove()


@dataclass
class _Progress:
    """Brings the steps for one table to an end, though it may go on changing, and Spark may leave a piece as it is."""

    tried: set[frozenset[str]] = field(default_factory=set)
    bytes_left: int | None = None
    races_left: int = 3
    may_sort: bool = True

    def next_step(self, planned: Compaction) -> Compaction:
        if self.bytes_left is None:
            self.bytes_left = _MOST_ROUNDS * max(planned.size, STEP_BYTES)
        step = planned.keeping(self._is_wanted).step()
        self.tried.update(piece.names for piece in step.pieces)
        self.bytes_left -= step.size
        if not step.version and any(piece.reason == "sort" for piece in step.pieces):
            self.may_sort = False  # Spark has sorted all that it can
        return step

    def lose(self, step: Compaction) -> None:
        """To a merge on another machine. If that goes on, the table is busy, and apply compacts it."""
        self.races_left -= 1
        self.tried.difference_update(piece.names for piece in step.pieces)

    def _is_wanted(self, piece: Piece) -> bool:
        has_room = self.races_left > 0 and (self.bytes_left or 0) > 0
        return has_room and piece.names not in self.tried and (self.may_sort or piece.reason != "sort")
