"""Inspects the targets' own metadata, for their size and for damage."""

from dataclasses import dataclass

from lakeflow_cdc.context import Context
from lakeflow_cdc.lake.protocol import Lake, TableStats
from lakeflow_cdc.model.error_policy import blame, cause_of, is_retryable
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.schema.layout import Layout
from lakeflow_cdc.model.state.route_state import RouteStates
from lakeflow_cdc.model.state.states import Dropped, Live
from lakeflow_cdc.rules.routing import layout_of
from lakeflow_cdc.telemetry.failpoints import failpoint

_MAX_OUTAGES = 3  # After outages at this many tables in a row, the lake counts as unreachable.


@dataclass(frozen=True)
class Inspection:
    """What a target's own metadata has shown."""

    stats: TableStats | None = None
    damage: str | None = None  # why the target cannot be read
    outage: str | None = None  # why it is unknown whether the target can be read
    warning: str | None = None


def inspect_targets(context: Context) -> tuple[RouteStates, dict[TableName, Inspection]]:
    """Return the states of all recorded routes, and an inspection of each target that the pipeline file has.

    Only control tables in a catalog need Spark.
    """
    inspections = _inspect_all(context, route_states := context.control.all_route_states())
    if damaged := {name for name, inspection in inspections.items() if inspection.damage}:
        # A job may have been replacing or dropping the target just then, so it is inspected again.
        route_states = context.control.all_route_states()
        inspections |= _inspect_all(
            context, {route: route_state for route, route_state in route_states.items() if route.target in damaged}
        )
    return route_states, inspections


def _inspect_all(context: Context, route_states: RouteStates) -> dict[TableName, Inspection]:
    present = {
        route: route_state
        for route, route_state in route_states.items()
        if route_state.rule and route_state.copy and not isinstance(route_state.current, Dropped)
    }
    live = {route.target for route, route_state in present.items() if isinstance(route_state.current, Live)}
    mutable = {
        route.target: route
        for route, route_state in present.items()
        if route_state.copy and route_state.copy.rule.mode != "append"
    }
    inspections: dict[TableName, Inspection] = {}
    outages: list[Inspection] = []
    for name in dict.fromkeys(route.target for route in present):
        if len(outages) >= _MAX_OUTAGES:  # each further table would only wait for its own timeout
            inspections[name] = outages[-1]
        else:
            layout = layout_of(context.config, mutable[name]) if name in mutable else None
            inspections[name] = inspection = _inspect(context.lake, name, name in live, layout)
            outages = [*outages, inspection] if inspection.outage else []
    return inspections


def _inspect(lake: Lake, name: TableName, must_exist: bool, layout: Layout | None) -> Inspection:
    """Inspect one target. `layout` is None for a table whose rows never change."""
    try:
        failpoint("status.look", table=name)
        table = lake.table(name)
        damage = table.damage() if must_exist else None
        if damage:
            return Inspection(damage=damage)
        stats = table.stats()  # This is None if only Spark could read the table.
        problem = table.layout_warning(layout) if stats and layout else None
        return Inspection(stats, warning=f"{problem.cause} {problem.fix}" if problem else None)
    except Exception as error:
        is_outage = is_retryable(error) or blame(error) != "table"
        return Inspection(outage=cause_of(error)) if is_outage else Inspection(damage=cause_of(error))
