"""`retry`: puts a mended rule into force, and waits until the rejected rows have been tried under it.

The command writes no row. The snapshot job records the edit, and apply tries the rows when it rewrites the target.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.context import Context
from lakeflow_cdc.control.rejects import RejectRecords
from lakeflow_cdc.control.reloads import Processes
from lakeflow_cdc.control.runs import RunLog
from lakeflow_cdc.model.errors import ConfigError, LakeflowError
from lakeflow_cdc.model.names import Route
from lakeflow_cdc.model.state.recopy_policy import is_rewritable
from lakeflow_cdc.model.state.route_state import RouteState
from lakeflow_cdc.model.state.runs import JobName
from lakeflow_cdc.model.state.states import Stopped
from lakeflow_cdc.model.text.spark_sql import SparkSource
from lakeflow_cdc.ops.reload import reload
from lakeflow_cdc.ops.resnapshot import named
from lakeflow_cdc.rules.expressions import BAD_ROW
from lakeflow_cdc.waiting import wait_until

_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class Retried:
    """The result of `retry` for one route."""

    source: str
    table: str
    target: str
    before: int  # how many rejected rows it had when the command began
    rejected: int  # how many it has now
    reason: str | None = None  # why it is stopped or paused, or why its rows were not tried

    @property
    def ok(self) -> bool:
        return not (self.rejected or self.reason)


def retry(
    config: PipelineConfig,
    spark: SparkSource,
    names: Sequence[str],
    snapshot: Callable[[], object],
    apply: Callable[[], object],
) -> list[Retried]:
    """`snapshot` and `apply` run those jobs to their end. Each is called once at most, if its job is not running."""
    control, records = Context.open(config, spark).control, RejectRecords.of(config)
    route_states, before = control.route_states(), records.counts()
    routes = named(names, route_states)
    for route in routes:
        _require_no_new_copy(route, route_states[route])
    if any(route_states[route].rule_change or _may_pass_its_bad_row(route_states[route]) for route in routes):
        _reload(config)
    route_states = control.route_states()
    stopped = [route_states[route] for route in routes if _may_pass_its_bad_row(route_states[route])]
    control.requests.record((state.copy, "resume") for state in stopped if state.copy)
    unstarted = {"snapshot": snapshot, "apply": apply}

    def is_done() -> bool:
        route_states = control.route_states()
        jobs = {job for route in routes if (job := _awaited_job(route_states[route]))}
        running = {job for process in Processes(RunLog.of(config)).alive().values() for job in process.jobs}
        if not (missing := jobs - running):
            return not jobs
        if (job := max(missing)) not in unstarted:  # The snapshot job comes first.
            return True
        unstarted.pop(job)()
        return False

    wait_until(is_done, every=_POLL_SECONDS)
    route_states, after = control.route_states(), records.counts()
    return [_result(route, route_states[route], before.get(route, 0), after.get(route, 0)) for route in routes]


def _require_no_new_copy(route: Route, route_state: RouteState) -> None:
    if route_state.rule_change and not _is_rewritable(route_state):
        raise ConfigError(
            f"{route}: {route_state.rule_change} Only an edit to `derive` alone, under `on_bad_row: reject`, can be "
            "carried out from the lake. This one needs a new copy, which tries every row again. For that, run `reload`."
        )


def _is_rewritable(route_state: RouteState) -> bool:
    return bool((case := route_state.recopy_case()) and is_rewritable(case))


def _reload(config: PipelineConfig) -> None:
    if refused := next((job for job in reload(config).jobs if not job.ok), None):
        raise LakeflowError(f"The running {' and '.join(refused.jobs)} has not taken up the file. {refused.cause}")


def _may_pass_its_bad_row(route_state: RouteState) -> bool:
    halt, rule = route_state.halt, route_state.rule
    return bool(rule and rule.rejects_bad_rows and halt and halt.kind == "stop" and halt.reason.startswith(BAD_ROW))


def _awaited_job(route_state: RouteState) -> JobName | None:
    """Return the job that must act before the route's rows have been tried, or None if there is nothing to wait for."""
    if route_state.rule_change:
        return "snapshot" if _is_rewritable(route_state) and not route_state.refused else None
    if route_state.is_paused or isinstance(route_state.current, Stopped) or not (applied := route_state.applied):
        return None
    is_resumed = applied.halt and not route_state.halt  # Apply's record keeps the stop until the next step has ended.
    return "apply" if route_state.is_rewriting or is_resumed else None


def _result(route: Route, now: RouteState, before: int, after: int) -> Retried:
    reason = None
    if now.rule_change or now.is_rewriting or now.is_paused or isinstance(now.current, Stopped):
        reason = now.current.reason
    return Retried(route.table.source, str(route.table), str(route.target), before, after, reason)
