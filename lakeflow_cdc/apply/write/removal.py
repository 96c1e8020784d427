"""Takes a route's rows out of a merged target. Apply does it, since two drivers must not write one table."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lakeflow_cdc.apply.plan.planner import Step, Swap
from lakeflow_cdc.lake.protocol import LakeTable
from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.model.schema.target import SOURCE
from lakeflow_cdc.model.state.progress import Applied, Halt
from lakeflow_cdc.model.state.route_state import RouteStates
from lakeflow_cdc.model.text.spark_sql import text


@dataclass(frozen=True)
class Removal(Swap):
    """No rows take the place of those that the target has of its route."""

    kind = "remove"


def removals(route_states: RouteStates) -> list[Step]:
    """A step for each route that the snapshot job has halted for this."""
    steps = []
    for one in route_states.values():
        if one.copy and one.halt and one.halt.kind == "remove":
            # A copy that never finished has no position, but the target may hold the rows of the one before it.
            before = one.applied or Applied(one.copy.id, Position(0, 0), 0)
            after = replace(before, merging_to=None, merging_from=None, halt=replace(one.halt, kind="removed"))
            steps.append(Step(one.copy, before, after, Removal()))
    return steps


def remove_rows(target: LakeTable, steps: Sequence[Step]) -> None:
    """A target that is not merged is left whole. The snapshot job drops it, now that apply has let go of it."""
    copy = steps[0].copy
    if copy.spec.merged and target.owner() == copy.owner:
        target.delete(f"{SOURCE} IN ({', '.join(text(step.copy.label) for step in steps)})")


def failure(cause: str) -> Halt:
    return Halt("unremoved", f"Its rows cannot be removed from its target: {cause} Mend that, and run `resume`.")
