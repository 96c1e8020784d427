"""How long a table that is paused, or that waits for an approval, can still catch up from Kafka."""

from datetime import datetime, timedelta

from lakeflow_cdc.model.state.progress import is_live
from lakeflow_cdc.model.state.route_state import RouteState

_UNITS = (("days", timedelta(days=2), timedelta(days=1)), ("hours", timedelta(hours=2), timedelta(hours=1)))


def deadline_of(route_state: RouteState, configured: timedelta | None) -> datetime | None:
    """Return when Kafka may drop the first change that the waiting route needs. `configured` is `kafka.retention`.

    Return None if the route does not wait, if it needs a new copy in any case, or if Kafka has no known limit.
    """
    copy, applied = route_state.copy, route_state.applied
    if not copy or not (route_state.is_paused or route_state.awaited_approval):
        return None
    if route_state.needs_copy or route_state.recopy_obstacle:
        return None
    retention = configured or (timedelta(seconds=copy.retention_seconds) if copy.retention_seconds else None)
    # A change reaches Kafka after its commit, so the true deadline is never earlier.
    needed_since = applied.complete_through if applied and is_live(copy, applied) else copy.began_at
    return needed_since + retention if needed_since and retention else None


def deadline_note(deadline: datetime, now: datetime) -> str:
    """Return the sentences with which `status` gives the deadline."""
    if deadline <= now:
        return f"Kafka's retention ran out at {deadline:%Y-%m-%dT%H:%MZ}, so it will probably need a new copy."
    return (
        f"Kafka keeps its changes for another {_rounded(deadline - now)}, until {deadline:%Y-%m-%dT%H:%MZ}. "
        "After that it needs a new copy."
    )


def _rounded(time: timedelta) -> str:
    units = (f"{time / unit:.1f} {name}" for name, least, unit in _UNITS if time >= least)
    return next(units, f"{time / timedelta(minutes=1):.1f} minutes")
