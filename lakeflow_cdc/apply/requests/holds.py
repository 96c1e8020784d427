"""Holds the targets of a request. A held target gets no step, no compaction and no check, and is in no cut."""

import time
from collections.abc import Callable, Collection, Iterator, Set
from contextlib import contextmanager
from dataclasses import dataclass
from threading import Event

from lakeflow_cdc.apply.cuts.cutter import record_cut
from lakeflow_cdc.apply.write.executor import JobEndingError
from lakeflow_cdc.context import Context
from lakeflow_cdc.model.errors import LakeflowError
from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.model.names import Route, TableName
from lakeflow_cdc.model.state.route_state import RouteStates

TIMEOUT_SECONDS = 600.0
_PAUSE_SECONDS = 0.5
_UNFINISHED = "A commit to the table has not ended. Run `apply --once`, and try again."


@dataclass(frozen=True)
class WithoutBatches:
    """The holds of an apply that runs no batch meanwhile."""

    context: Context

    @contextmanager
    def holding(self, targets: Collection[TableName], finish_steps: bool) -> Iterator[None]:
        if finish_steps and _has_unfinished_step(self.context.control.route_states(), targets):
            raise LakeflowError(_UNFINISHED)
        yield
        record_cut(self.context)


class BesideBatches:
    """The holds of a streaming query. The batches read them, and a request changes them, under the batch lock."""

    def __init__(
        self, context: Context, stop: Event, land: Callable[[], None], busy_tables: Callable[[], Set[TableName]]
    ) -> None:
        """`land` lands the changes that are waiting. `busy_tables` returns the tables that are being written."""
        self._context, self._stop, self._land, self._busy_tables = context, stop, land, busy_tables
        self.wanted: Set[TableName] = frozenset()  # Their routes only finish the steps that they have begun.
        self.held: Set[TableName] = frozenset()

    def limits(self, route_states: RouteStates) -> dict[Route, Position]:
        """Return where the routes of the wanted targets must stop, which is where they are."""
        routes = route_states.items() if self.wanted else ()
        return {
            route: state.applied.position for route, state in routes if route.target in self.wanted and state.applied
        }

    @contextmanager
    def holding(self, targets: Collection[TableName], finish_steps: bool) -> Iterator[None]:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        try:
            while not self._try_to_hold(frozenset(targets), finish_steps):
                if time.monotonic() > deadline:
                    raise LakeflowError(_UNFINISHED)
                self._stop.wait(_PAUSE_SECONDS)
            yield
        finally:
            self._release()

    def _try_to_hold(self, targets: Set[TableName], finish_steps: bool) -> bool:
        control = self._context.control
        with control.locks.named("batch"):
            self.wanted = targets
            self._land_unless_ending()
            if targets & self._busy_tables() or (
                finish_steps and _has_unfinished_step(control.route_states(), targets)
            ):
                return False
            self.held = targets
            return True

    def _release(self) -> None:
        """Let the targets catch up with the other tables, and record a cut that has their new versions."""
        control = self._context.control
        with control.locks.named("batch"):
            self.wanted = self.held = frozenset()
            control.hurry.ask()  # A target whose changes wait for its `freshness` would not be in the cut.
            self._land_unless_ending()
            record_cut(self._context)

    def _land_unless_ending(self) -> None:
        if self._stop.is_set():
            raise JobEndingError
        self._land()


def _has_unfinished_step(route_states: RouteStates, targets: Collection[TableName]) -> bool:
    return any(
        route.target in targets and state.is_active and state.applied and state.applied.merging_to
        for route, state in route_states.items()
    )
