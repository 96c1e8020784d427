"""Joins the control tables into a route state for each route."""

from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, replace

from lakeflow_cdc.model.names import Route
from lakeflow_cdc.model.rules.table_rule import TableRule
from lakeflow_cdc.model.state.applied_routes import AppliedRoutes
from lakeflow_cdc.model.state.failures import Failures
from lakeflow_cdc.model.state.progress import Applied, Copied
from lakeflow_cdc.model.state.route_queries import without_superseded
from lakeflow_cdc.model.state.route_state import Requests, RouteState

RuleOf = Callable[[Route], TableRule | None]


@dataclass(frozen=True)
class Records:
    """What the control tables hold at one time."""

    copies: Mapping[Route, Copied]
    applied: AppliedRoutes
    requests: Requests
    snapshot_failures: Mapping[str, Failures]
    apply_failures: Mapping[str, Failures]

    def routes_changed_since(self, earlier: "Records") -> Set[Route]:
        """Return the routes whose copy or requests may have changed.

        Records are compared by identity, because equal copies can still differ, for example in their text columns.
        """
        if self.copies is earlier.copies and self.requests is earlier.requests:
            return frozenset()
        routes = {*self.copies, *earlier.copies}
        if self.requests is not earlier.requests:
            return routes
        return {route for route in routes if self.copies.get(route) is not earlier.copies.get(route)}


@dataclass(frozen=True)
class _Cache:
    """The results that stay valid for as long as the copies and the requests are those of `records`."""

    records: Records
    ranks: dict[Route, int]  # each route's index in sorted order
    routes: frozenset[Route]
    superseding: frozenset[Route]  # the routes whose copy supersedes another route
    route_states: dict[Route, tuple[Applied | None, RouteState]]  # each with the record that it was built from

    @classmethod
    def of(cls, records: Records, earlier: "_Cache | None") -> "_Cache":
        copies, routes = records.copies, frozenset(records.copies)
        superseding = (
            route for route, copied in copies.items() if copied.copy and copied.copy.recopy_history.supersedes
        )
        if earlier and earlier.routes == routes:
            ranks = earlier.ranks
        else:
            ranks = {route: rank for rank, route in enumerate(sorted(copies))}
        route_states = dict(earlier.route_states) if earlier else {}
        for route in records.routes_changed_since(earlier.records) if earlier else ():
            route_states.pop(route, None)
        return cls(records, ranks, routes, frozenset(superseding), route_states)


class RouteStateJoiner:
    """Builds route states, and reuses the unchanged ones, since apply asks for them several times in each round."""

    def __init__(self) -> None:
        self._cache: _Cache | None = None

    def join(self, records: Records, rule_of: RuleOf, without: Set[Route] = frozenset()) -> dict[Route, RouteState]:
        """Return the routes' states in the order of the routes, leaving out the routes in `without`."""
        cache = self._cache
        if not (cache and records.copies is cache.records.copies and records.requests is cache.records.requests):
            cache = self._cache = _Cache.of(records, cache)
        route_states = {}
        for route in sorted((cache.routes - without) | cache.superseding, key=cache.ranks.__getitem__):
            applied, cached = records.applied.get(route), cache.route_states.get(route)
            if not cached or cached[0] is not applied:
                route_state = RouteState.of(rule_of(route), records.copies[route], applied, records.requests)
                cached = cache.route_states[route] = applied, route_state
            route_states[route] = _with_failures(cached[1], records)
        if not cache.superseding:
            return route_states
        return {route: state for route, state in without_superseded(route_states).items() if route not in without}


def _with_failures(route_state: RouteState, records: Records) -> RouteState:
    """Add the failures of the job that is responsible for the route at present."""
    is_with_apply = route_state.applied or route_state.is_leaving
    by_copy = records.apply_failures if is_with_apply else records.snapshot_failures
    failures = by_copy.get(route_state.copy.id) if route_state.copy else None
    return replace(route_state, failures=failures) if failures else route_state
