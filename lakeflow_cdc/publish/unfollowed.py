"""Finds the tables and views that have left the pipeline file. Their rows stay in the lake, and no longer change."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.model.names import Route, TableName
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.model.state.route_queries import by_target
from lakeflow_cdc.model.state.route_state import RouteState, RouteStates
from lakeflow_cdc.publish.view_records import ViewRecords

_LONG_AGO = datetime.min.replace(tzinfo=UTC)


@dataclass(frozen=True)
class Unfollowed:
    """A route or a view that is no longer followed."""

    target: TableName
    route: Route | None  # None for a view
    complete_through: datetime | None  # None if it was never live
    shares_target: bool = False  # whether the pipeline file still has another route into the target

    @property
    def reason(self) -> str:
        return f"It has left the pipeline file, and is no longer followed. {extent_of_rows(self.complete_through)}"


def extent_of_rows(time: datetime | None) -> str:
    """Return a sentence on how complete a table is that stands still."""
    return f"Its rows are complete through {time:%Y-%m-%dT%H:%M:%SZ}." if time else "Its rows may be incomplete."


def find_unfollowed(config: PipelineConfig, all_route_states: RouteStates) -> list[Unfollowed]:
    """Return the routes and then the views that are no longer followed. This reads no table of the lake.

    `all_route_states` is what `Control.all_route_states` returns.
    """
    views = ViewRecords.of(config).read(without=[view.name for view in config.views])
    targets = {route.target for route, state in all_route_states.items() if state.copy} if views else set()
    return [
        *unfollowed_routes(all_route_states),
        *(Unfollowed(view.target, None, view.complete_through) for view in views if view.target not in targets),
    ]


def unfollowed_routes(all_route_states: RouteStates) -> list[Unfollowed]:
    """Return the routes that have left the file, except those whose table has since made way for another."""
    targets = {route.target for route, state in all_route_states.items() if not state.rule}
    route_states = {route: state for route, state in all_route_states.items() if route.target in targets}
    unfollowed = []
    for target, routes in sorted(by_target(route_states).items()):
        newest = _newest_copy(routes.values())
        is_shared = any(state.rule and state.copy for state in routes.values())
        unfollowed += [
            Unfollowed(target, route, state.shown_through, is_shared)
            for route, state in routes.items()
            if not state.rule and not state.is_removed
            if state.copy and newest and set(state.copy.owners) & set(newest.owners)
        ]
    return unfollowed


def in_the_file(all_route_states: RouteStates) -> dict[Route, RouteState]:
    return {route: state for route, state in all_route_states.items() if state.rule}


def _newest_copy(route_states: Iterable[RouteState]) -> Copy | None:
    copies = (state.copy for state in route_states if state.copy)
    return max(copies, key=lambda copy: copy.began_at or _LONG_AGO, default=None)
