"""`pause`, `resume` and `resnapshot`. They record a request, and the jobs act on it."""

from collections.abc import Collection, Sequence

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.context import Context
from lakeflow_cdc.control.tables.requests import Kind
from lakeflow_cdc.lake.protocol import Lake
from lakeflow_cdc.model.errors import ConfigError
from lakeflow_cdc.model.names import Route, TableName
from lakeflow_cdc.model.state.approval import what_waits
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.model.state.route_state import RouteState, RouteStates
from lakeflow_cdc.model.state.states import Dropped
from lakeflow_cdc.model.text.globs import glob_matches
from lakeflow_cdc.model.text.spark_sql import SparkSource
from lakeflow_cdc.rules.matching import names_table
from lakeflow_cdc.telemetry.logs import log

_MAX_NAMED = 20


def pause(config: PipelineConfig, spark: SparkSource, names: Sequence[str]) -> None:
    control = Context.open(config, spark).control
    route_states, routes = _present(control.route_states()), []
    for route in named(names, route_states):
        route_state = route_states[route]
        if route_state.pause and route_state.pause.route == route:
            log.info("%s is already paused", route)
        elif route_state.copy and not (route_state.is_leaving or route_state.is_gone_from_source):
            routes.append(route)
        else:
            log.warning("%s has nothing to pause. %s", route, route_state.current.reason)
    control.requests.pause(routes)


def request(config: PipelineConfig, spark: SparkSource, kind: Kind, names: Sequence[str]) -> None:
    """Record a `resnapshot` or a `resume`. For a paused table, `resume` ends the pause and does nothing else."""
    context = Context.open(config, spark)
    route_states = _present(context.control.route_states())
    requests: list[tuple[Copy, Kind]] = []
    approved: list[tuple[Copy, str]] = []
    lost: set[TableName] = set()
    # A paused table that has left the pipeline file may still keep a child waiting, so `resume` can name it.
    paused = context.control.requests.read().pause_of if kind == "resume" else ()
    routes = named(names, dict.fromkeys([*route_states, *paused]))
    for route in (route for route in routes if route in route_states):
        route_state = route_states[route]
        if kind == "resnapshot" and route.table.source in config.feeds:
            raise ConfigError(
                f"{route} comes from a feed, which has no table to read. Have its connector send a snapshot."
            )
        if route.target in lost:
            continue
        if kind == "resume" and route_state.pause and route_state.is_paused:
            if route_state.pause.route not in routes:
                log.warning("%s stays paused. %s", route, route_state.current.reason)
        elif kind == "resume" and route_state.copy and _has_lost_history(route_state, context.lake):
            log.warning("%s starts over, with no history", route.target)
            lost.add(route.target)
        elif route_state.applied and route_state.applied.held_back:
            log.warning("%s stays stopped until capture starts again. %s", route, route_state.applied.held_back)
        elif (obstacle := route_state.recopy_obstacle) and obstacle.kind == "rules_conflict":
            log.warning("%s stays stopped. %s", route, obstacle.reason)
        elif route_state.copy and (kind == "resnapshot" or obstacle):
            requests.append((route_state.copy, "resnapshot"))
        elif route_state.copy and route_state.awaited_approval:
            log.info("%s is approved. %s", route, what_waits(route_state.awaited_approval))
            approved.append((route_state.copy, route_state.awaited_approval))
        elif route_state.copy and (route_state.failures or (route_state.halt and route_state.halt.kind == "stop")):
            requests.append((route_state.copy, "resume"))
        else:
            log.info(
                "%s %s",
                route,
                "is tried again by every snapshot" if route_state.refused else "is not stopped or paused",
            )
    requests += [
        (state.copy, "accept_loss") for route, state in route_states.items() if state.copy and route.target in lost
    ]
    context.control.requests.record(requests)
    context.control.requests.approve(approved)
    if kind == "resume":
        context.control.requests.unpause(set(routes))


def _present(route_states: RouteStates) -> RouteStates:
    return {route: state for route, state in route_states.items() if not isinstance(state.current, Dropped)}


def _has_lost_history(route_state: RouteState, lake: Lake) -> bool:
    """Return whether the target's history is gone. The lake, which may need Spark, is asked only if it kept any."""
    copy = route_state.copy
    return bool(
        copy and copy.rule.keeps_history and route_state.has_lost_history(lake.table(copy.route.target).owner())
    )


def named(names: Sequence[str], routes: Collection[Route]) -> list[Route]:
    """Return the routes with these source tables or targets. A name that is neither is tried as a glob."""
    if not names:
        raise ConfigError("No table was named. Give at least one, as `database.table`.")
    selected = []
    for name in names:
        spellings = {route: _spellings(route, ":" in name) for route in routes}
        exact = [route for route in routes if name in spellings[route]]
        if not (matching := exact or [route for route in routes if _is_matched(route, name)]):
            listed = ", ".join(map(str, list(routes)[:_MAX_NAMED])) or "none yet"
            raise ConfigError(f"The pipeline has no table {name}. Name one as `database.table`. It has: {listed}.")
        selected += matching
    return sorted(set(selected))


def _is_matched(route: Route, glob: str) -> bool:
    return names_table(glob, route.table) or glob_matches(glob, route.target.database, route.target.table)


def _spellings(route: Route, with_source: bool) -> list[str]:
    return [str(route.table), str(route.target), *[f"{route.table.source}:{route.table}"] * with_source]
