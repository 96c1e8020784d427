"""The pause that a table makes after a failure."""

from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from threading import Event

from lakeflow_cdc.model.route_state import RouteState, RouteStates


def due_now(route_states: RouteStates) -> RouteStates:
    now = datetime.now(UTC)
    return {route: route_state for route, route_state in route_states.items() if route_state.is_due(now)}


def retry_times(route_states: Callable[[], Iterable[RouteState]], stop: Event) -> Iterator[datetime]:
    """Waits for each of those that is failing and not yet stopped. So a job with an end leaves none between the two."""
    passed = set[datetime]()  # a table may have nothing to try when its time comes
    while True:
        failures = (route_state.failures for route_state in route_states())
        times = {one.awaited_retry for one in failures if one and one.awaited_retry} - passed
        if not times or stop.wait(max((min(times) - datetime.now(UTC)).total_seconds(), 0)):
            return
        passed.add(min(times))
        yield min(times)
