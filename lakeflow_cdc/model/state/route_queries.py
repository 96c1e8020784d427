"""Questions about many routes at once, such as which targets are live."""

import hashlib
from collections.abc import Collection
from dataclasses import replace

from lakeflow_cdc.model.names import Route, TableName
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.model.state.progress import Applied
from lakeflow_cdc.model.state.route_state import RouteState, RouteStates
from lakeflow_cdc.model.state.states import (
    Dropped,
    Live,
)


def without_superseded(route_states: RouteStates) -> dict[Route, RouteState]:
    """Return the states without a renamed shard's old routes, once the copy under its new name is in the target."""
    copies = (
        route_state.copy
        for route_state in route_states.values()
        if route_state.copy and route_state.copy.recopy_history.supersedes and not route_state.is_staged
    )
    superseded = {copy_id for copy in copies for copy_id in copy.recopy_history.supersedes}
    return {
        route: route_state
        for route, route_state in route_states.items()
        if not (route_state.copy and route_state.copy.id in superseded)
    }


def followed(route_states: RouteStates) -> list[tuple[Copy, Applied]]:
    """Return the finished copies that are not halted, each with apply's record.

    A copy gets the `schema_changes` and the mask that the pipeline file has now. That mask may say more about columns
    that are yet to come.
    """
    copies = []
    for route_state in route_states.values():
        rule, copy, applied = route_state.rule, route_state.copy, route_state.applied
        if route_state.is_active and rule and copy and applied:
            if (copy.rule.mask, copy.rule.schema_changes) != (rule.mask, rule.schema_changes):
                copy = copy.with_rule(replace(copy.rule, mask=rule.mask, schema_changes=rule.schema_changes))
            copies.append((copy, replace(applied, halt=None) if applied.halt else applied))
    return copies


def is_staging_needed(copy: Copy, route_states: RouteStates, leaving: Collection[Route] = ()) -> bool:
    """Return whether another route, which is not among `leaving`, still needs the copy's staging table."""
    return any(
        state.copy and state.copy.chunk_owner == copy.chunk_owner and state.needs_its_staging
        for route, state in route_states.items()
        if route != copy.route and route not in leaving
    )


def by_target(route_states: RouteStates) -> dict[TableName, dict[Route, RouteState]]:
    grouped: dict[TableName, dict[Route, RouteState]] = {}
    for route, route_state in route_states.items():
        grouped.setdefault(route.target, {})[route] = route_state
    return grouped


def live_targets(route_states: RouteStates) -> dict[TableName, dict[Route, Applied]]:
    """Return the targets whose routes are all live. A route whose table was dropped does not count."""
    routes: dict[TableName, dict[Route, Applied]] = {}
    lagging = set()
    for route, route_state in route_states.items():
        if isinstance(state := route_state.current, Live):
            routes.setdefault(route.target, {})[route] = state.applied
        elif not isinstance(route_state.current, Dropped):
            lagging.add(route.target)
    return {target: of_target for target, of_target in routes.items() if target not in lagging}


def contents(route_states: RouteStates) -> dict[TableName, str]:
    """Return a digest for each target, which changes whenever its rows do, and not when maintenance only moves them."""
    marks: dict[TableName, list[object]] = {}
    for route, route_state in sorted(route_states.items()):
        if route_state.copy:
            changed = route_state.applied and route_state.applied.changed
            erased = route_state.erased_at and route_state.erased_at.timestamp()
            mark = None if route_state.is_removed else (route_state.copy.id, str(changed), erased, route_state.repairs)
            rewritten = route_state.applied.rewritten if route_state.applied else None
            marks.setdefault(route.target, []).append((*mark, rewritten) if mark and rewritten else mark)
    return {target: hashlib.sha256(repr(of_target).encode()).hexdigest()[:16] for target, of_target in marks.items()}
