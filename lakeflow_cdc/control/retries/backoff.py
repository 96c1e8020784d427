"""Makes a route wait after a failure until its retry is due."""

from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from threading import Event

from lakeflow_cdc.model.state.route_state import RouteState, RouteStates


def due_now(route_states: RouteStates) -> RouteStates:
    """Return the routes that are not waiting for a retry."""
    now = datetime.now(UTC)
    return {route: route_state for route, route_state in route_states.items() if route_state.is_due(now)}


def retry_times(route_states: Callable[[], Iterable[RouteState]], stop: Event) -> Iterator[datetime]:
    """Wait for each retry of a route that is failing but not yet stopped, and yield the retry's time.

    This keeps a job from ending between two attempts.
    """
    passed = set[datetime]()  # a table may have nothing to try when its time comes
    while True:
        all_failures = (route_state.failures for route_state in route_states())
        times = {failures.awaited_retry for failures in all_failures if failures and failures.awaited_retry} - passed
        if not times or stop.wait(max((min(times) - datetime.now(UTC)).total_seconds(), 0)):
            return
        passed.add(min(times))
        yield min(times)
