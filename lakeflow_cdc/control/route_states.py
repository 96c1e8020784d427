"""Joins the control tables into a route state for each route, once for as long as they do not change."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from lakeflow_cdc.model.failures import Failures
from lakeflow_cdc.model.route_state import Requests, RouteState, without_superseded
from lakeflow_cdc.model.rules import TableRule
from lakeflow_cdc.model.state import Applied, Copied
from lakeflow_cdc.model.tables import Route

RuleOf = Callable[[Route], TableRule | None]


@dataclass(frozen=True)
class Records:
    """What the control tables hold at one time."""

    copies: Mapping[Route, Copied]
    applied: Mapping[Route, Applied]
    requests: Requests
    snapshot_failures: Mapping[str, Failures]
    apply_failures: Mapping[str, Failures]

    def differ_only_in_applied(self, earlier: "Records") -> bool:
        """By identity, since equal copies can differ, as in their columns of texts."""
        return (
            self.copies is earlier.copies
            and self.requests is earlier.requests
            and (self.snapshot_failures, self.apply_failures) == (earlier.snapshot_failures, earlier.apply_failures)
        )


@dataclass(frozen=True)
class Joined:
    records: Records
    rows: list[tuple[Route, Applied | None, RouteState]]  # in the order of the routes, superseded ones too
    route_states: dict[Route, RouteState]
    current: dict[Route, RouteState]  # those that have a rule


class Joiner:
    """Every step of apply asks for the route states, so a batch of many tables would join them as many times."""

    def __init__(self) -> None:
        self._last: Joined | None = None

    def join(self, records: Records, rule_of: RuleOf) -> Joined:
        last = self._last if self._last and records.differ_only_in_applied(self._last.records) else None
        if last and records.applied is last.records.applied:
            return last
        rows = []
        for route, earlier, route_state in (
            last.rows if last else [(route, None, None) for route in sorted(records.copies)]
        ):
            applied = records.applied.get(route)
            is_same = applied is earlier
            rows.append(
                (
                    route,
                    applied,
                    route_state if route_state and is_same else _route_state(route, records, rule_of(route)),
                )
            )
        route_states = without_superseded({route: route_state for route, _, route_state in rows})
        current = {route: route_state for route, route_state in route_states.items() if route_state.rule}
        self._last = joined = Joined(records, rows, route_states, current)
        return joined


def _route_state(route: Route, records: Records, rule: TableRule | None) -> RouteState:
    known = records.copies[route]
    route_state = RouteState.of(rule, known, records.applied.get(route), records.requests)
    failures = records.apply_failures if route_state.applied or route_state.is_leaving else records.snapshot_failures
    return (
        replace(route_state, failures=failures[known.copy.id])
        if known.copy and known.copy.id in failures
        else route_state
    )
