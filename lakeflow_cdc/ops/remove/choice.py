"""Decides which routes may be removed, and what their removal deletes. These are pure functions."""

from collections.abc import Collection
from typing import Literal

from lakeflow_cdc.model.errors import ConfigError
from lakeflow_cdc.model.names import Route
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.model.state.route_state import RouteState, RouteStates
from lakeflow_cdc.model.state.states import Dropped, Stopped
from lakeflow_cdc.ops.remove.results import Extent


def why_removable(route_state: RouteState) -> Literal["unfollowed", "stopped", "dropped"] | None:
    """Return the state that allows the route's removal, or None if the jobs still work on the route."""
    if not route_state.rule:
        return "unfollowed"
    state = route_state.current
    return "dropped" if isinstance(state, Dropped) else "stopped" if isinstance(state, Stopped) else None


def refusal(name: object, state: str) -> ConfigError:
    return ConfigError(
        f"{name} is {state}, so it is not removed. Take it out of the pipeline file, run `reload` if the jobs are "
        "running, and then run `remove` again."
    )


def staying_copies(copy: Copy, route_states: RouteStates, leaving: Collection[Route]) -> list[Copy]:
    """Return the copies of the other routes into the copy's target, which are not removed."""
    states = (
        state for route, state in route_states.items() if route.target == copy.route.target and route not in leaving
    )
    return [state.copy for state in states if state.copy]


def extent_of(copy: Copy, owner: str | None, staying: Collection[Copy]) -> Extent:
    """Return what to delete of the copy's target, which has this owner."""
    if owner not in copy.owners:
        return "nothing"
    if not (users := [other for other in staying if owner in other.owners]):
        return "table"
    if not (copy.spec.merged and owner == copy.owner):
        return "nothing"  # Another route has taken the table over.
    if twin := next((other for other in users if other.label == copy.label), None):
        raise ConfigError(
            f"The rows of {copy.route} and of {twin.route} have the same `_cdc_source`, so they cannot be told apart. "
            "Remove both, or neither."
        )
    return "rows"
