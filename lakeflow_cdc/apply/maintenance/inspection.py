"""Checks the targets for damage and for outside edits. A target with no changes would otherwise stay live forever."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace

from lakeflow_cdc.apply.maintenance.outside_edits import OutsideEdits
from lakeflow_cdc.apply.steps import Step
from lakeflow_cdc.context import Context
from lakeflow_cdc.lake.ownership import require_owner
from lakeflow_cdc.lake.protocol import Lake, LakeTable
from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.round_robin import RoundRobin
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.model.state.progress import Applied, Halt
from lakeflow_cdc.model.state.route_queries import followed
from lakeflow_cdc.model.state.route_state import RouteStates
from lakeflow_cdc.telemetry.failpoints import failpoint
from lakeflow_cdc.telemetry.outages import log_table_error_and_continue

# How many targets are checked at a time, the time between checks, and the least time between checks of one target.
TARGETS_PER_CHECK, CHECK_SECONDS, RECHECK_SECONDS = 20, 60.0, 600.0


class Inspector:
    """Checks a few targets between batches, at a pace that does not depend on the number of targets."""

    def __init__(
        self, context: Context, edits: OutsideEdits, halt: Callable[[Sequence[Step]], None], checked_at: float
    ) -> None:
        """`halt` records the steps that halt routes. `checked_at` is when the job checked every target."""
        self._lake, self._control, self._edits, self._halt = context.lake, context.control, edits, halt
        self._round_robin = RoundRobin[TableName](TARGETS_PER_CHECK, CHECK_SECONDS, RECHECK_SECONDS, checked_at)

    def check_due_targets(self, busy: Collection[TableName]) -> None:
        """Check the next targets of the round robin, if any are due."""
        if targets := self._round_robin.take(time.time(), self._targets):
            self._halt(halts_for_damage(self._lake, followed(self._route_states_of(targets)), busy))
            self._halt(self._edits.check(self._route_states_of(targets), busy))
            if self._round_robin.has_ended_a_pass:
                self._edits.save(self._targets())

    def check_for_edits(self, route_states: RouteStates, busy: Collection[TableName]) -> None:
        self._halt(self._edits.check(route_states, busy))
        self._edits.save(self._targets())

    def _targets(self) -> set[TableName]:
        return {route.target for route in self._control.copies.read()}

    def _route_states_of(self, targets: Collection[TableName]) -> RouteStates:
        records = self._control.records()
        return self._control.joined(records, {route for route in records.copies if route.target not in targets})


def halts_for_damage(
    lake: Lake, tables: Iterable[tuple[Copy, Applied]], busy: Collection[TableName] = ()
) -> list[Step]:
    """Return a step that halts each route whose target is gone, has another owner or cannot be read.

    A staged copy is skipped, because its swap checks the target.
    """
    routes: dict[tuple[TableName, str], list[tuple[Copy, Applied]]] = defaultdict(list)
    for copy, applied in tables:
        if not applied.replaces and copy.route.target not in busy:
            routes[copy.route.target, copy.owner].append((copy, applied))
    steps = []
    for (target, _), shards in routes.items():
        with log_table_error_and_continue(f"Looking at {target}"):
            failpoint("apply.look", table=target)
            if halt := _halt_of(lake.table(target), shards[0][0]):
                steps += [Step(copy, applied, replace(applied, halt=halt)) for copy, applied in shards]
    return steps


def _halt_of(table: LakeTable, copy: Copy) -> Halt | None:
    try:
        require_owner(table, copy.owner)
    except TableError as error:
        return Halt.of(error)
    if not (damage := table.damage(with_spark=True)):
        return None
    if copy.rule.keeps_history:
        return Halt(
            "stop", f"{damage} Restore it, and run `resume`; or remove the table to start over without its history."
        )
    return Halt("recopy", f"Its table in the lake has been changed or damaged: {damage}")
