"""Works out the targets' rows of `_cdc_status`."""

from collections.abc import Iterable, Sequence
from datetime import datetime

from lakeflow_cdc.lake.metadata.tables import StatusRow
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.state.route_queries import by_target
from lakeflow_cdc.model.state.route_state import PARTIAL, RouteStates
from lakeflow_cdc.model.state.states import Dropped
from lakeflow_cdc.publish.unfollowed import Unfollowed

_WORST_FIRST = ("stopped", "paused", "recopying", "copying", "live")
_MAX_NAMED = 10


def status_rows(route_states: RouteStates, now: datetime, unfollowed: Iterable[Unfollowed] = ()) -> list[StatusRow]:
    """Return a row for each target. Its state and time are the worst among its routes that the source still has."""
    followed, left = by_target(route_states), dict[TableName, list[Unfollowed]]()
    for table in unfollowed:
        left.setdefault(table.target, []).append(table)
    return [
        _status_row(target, followed[target], left.get(target, ()), now)
        if target in followed
        else _unfollowed_row(left[target], now)
        for target in sorted(followed.keys() | left.keys())
    ]


def _unfollowed_row(tables: Sequence[Unfollowed], now: datetime) -> StatusRow:
    oldest = min(tables, key=lambda table: (table.complete_through is not None, table.complete_through or now))
    return StatusRow(str(oldest.target), "unfollowed", oldest.reason, oldest.complete_through, now)


def _status_row(target: TableName, routes: RouteStates, unfollowed: Sequence[Unfollowed], now: datetime) -> StatusRow:
    present = {route: state for route, state in routes.items() if not isinstance(state.current, Dropped)}
    times = [route_state.shown_through for route_state in (present or routes).values()]
    through = None if None in times else min(filter(None, times))
    left = _keeps("are no longer followed", [table.route.label for table in unfollowed if table.route])
    if not present:
        return StatusRow(str(target), "dropped", " ".join(left) or None, through, now)
    worst = min(present, key=lambda route: _WORST_FIRST.index(routes[route].current.name))
    worst_state = present[worst].current
    notes = [(worst, worst_state.reason)] if worst_state.reason else []
    notes += [(route, PARTIAL) for route, route_state in present.items() if route_state.is_partial][:1]
    reasons = [f"{route.label}: {note}" if len(routes) > 1 else note for route, note in notes]
    dropped = [
        route.label
        for route, route_state in routes.items()
        if route not in present and route_state.has_target_rows and not route_state.is_leaving
    ]
    reasons += [*_keeps("are gone from the source", dropped), *left]
    return StatusRow(str(target), worst_state.name, " ".join(reasons) or None, through, now)


def _keeps(fate: str, labels: Sequence[str]) -> list[str]:
    """Return a sentence that names the first few of the tables whose rows no longer change, if there are any."""
    more = f" and {len(labels) - _MAX_NAMED} more" * (len(labels) > _MAX_NAMED)
    return [f"It keeps the last rows of tables that {fate}: {', '.join(labels[:_MAX_NAMED])}{more}."] * bool(labels)
