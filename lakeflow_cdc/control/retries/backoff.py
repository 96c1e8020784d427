"""The pause that a table makes after a failure."""

from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from threading import Event

from lakeflow_cdc.model.state.route_state import RouteState, RouteStates


def due_now(route_states: RouteStates) -> RouteStates:
    now = datetime.now(UTC)
    return {route: route_state for route, route_state in route_states.items() if route_state.is_due(now)}


def retry_times(route_states: Callable[[], Iterable[RouteState]], stop: Event) -> Iterator[datetime]:
    """Waits for each retry of a route that is failing and not yet stopped, so that a job does not end in between."""
    passed = set[datetime]()  # a table may have nothing to try when its time comes
    while True:
        of_routes = (route_state.failures for route_state in route_states())
        times = {failures.awaited_retry for failures in of_routes if failures and failures.awaited_retry} - passed
        if not times or stop.wait(max((min(times) - datetime.now(UTC)).total_seconds(), 0)):
            return
        passed.add(min(times))
        yield min(times)
