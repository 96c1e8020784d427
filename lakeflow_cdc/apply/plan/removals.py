"""Plans the steps that take a route's rows out of a merged target."""

from dataclasses import replace

from lakeflow_cdc.apply.steps import Removal, Step
from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.model.state.progress import Applied
from lakeflow_cdc.model.state.route_state import RouteStates


def removals(route_states: RouteStates) -> list[Step]:
    """Return a step for each route that the snapshot job has halted for removal."""
    steps = []
    for route_state in route_states.values():
        if route_state.copy and route_state.halt and route_state.halt.kind == "remove":
            # A copy that never finished has no position, but the target may hold the rows of an earlier copy.
            before = route_state.applied or Applied(route_state.copy.id, Position(0, 0), 0)
            after = replace(before, merging_to=None, merging_from=None, halt=replace(route_state.halt, kind="removed"))
            steps.append(Step(route_state.copy, before, after, Removal()))
    return steps
