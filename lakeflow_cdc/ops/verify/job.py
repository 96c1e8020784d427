"""Verifies the routes that are named, one after another."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from lakeflow_cdc.apply.plan.log_search import FAILED_OVER
from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.context import Context
from lakeflow_cdc.model.error_policy import blame, cause_of, remedy_for
from lakeflow_cdc.model.errors import LakeflowError, TableError
from lakeflow_cdc.model.log.position import Epoch
from lakeflow_cdc.model.spark_errors import table_errors
from lakeflow_cdc.model.state.states import Dropped, Live, State, Stopped
from lakeflow_cdc.model.text.spark_sql import SparkSource
from lakeflow_cdc.ops.requests import ask_apply
from lakeflow_cdc.ops.resnapshot import named
from lakeflow_cdc.ops.verify.repair import RepairRequest
from lakeflow_cdc.ops.verify.results import Verification, Verified
from lakeflow_cdc.ops.verify.route import RouteVerifier
from lakeflow_cdc.snapshot.faults import reading_from
from lakeflow_cdc.sources.protocol import ChangeSource, TableSource
from lakeflow_cdc.telemetry.failpoints import failpoint
from lakeflow_cdc.telemetry.logs import log
from lakeflow_cdc.topic.client import Topic


def verify(
    config: PipelineConfig,
    sources: Mapping[str, ChangeSource],
    topics: Mapping[str, Topic],
    demand_capture: Callable[[str], None],
    spark: SparkSource,
    names: Sequence[str],
    repair: bool,
) -> Verification:
    """`demand_capture` takes a source's name, and sees to it that the source is captured until this returns."""
    saved = {source: topic.positions() for source, topic in topics.items()}
    epochs = {source: positions.epoch for source, positions in saved.items() if positions.has_begun}
    context = Context.open(config, spark)
    job = _Job(context, sources, topics, demand_capture, repair)
    route_states = context.control.route_states()
    routes = [route for route, route_state in route_states.items() if not isinstance(route_state.current, Dropped)]
    if not routes:
        raise LakeflowError("No table has been copied yet. Run the pipeline first.")
    readable_routes = [route for route in routes if route.table.source not in config.feeds]
    results = []
    for route in named(names, routes) if names else readable_routes or routes:
        if not names and route_states[route].is_paused:
            log.warning("%s is paused, and is not compared", route)
            continue
        log.info("Verifying %s", route)
        state, source = context.control.route_states()[route].current, route.table.source
        try:
            results.append(job.verify_route(source, epochs.get(source), state))
        except Exception as error:
            if blame(error) != "table":
                raise
            log.debug("Where it failed:", exc_info=True)
            reason, stopped = config.redacted(_reason(error)), isinstance(state, Stopped)
            results.append(Verified(source, str(route.table), str(route.target), unverified=reason, stopped=stopped))
    if not results:
        raise LakeflowError("Every table is paused, so nothing was compared. Run `resume` first.")
    return Verification(tuple(results))


@dataclass(frozen=True)
class _Job:
    """One call of `verify`."""

    context: Context
    sources: Mapping[str, ChangeSource]
    topics: Mapping[str, Topic]
    demand_capture: Callable[[str], None]
    repair: bool

    def verify_route(self, name: str, epoch: Epoch | None, state: State) -> Verified:
        """Compare one route, or raise TableError with the reason why it cannot be compared."""
        context, source = self.context, self.sources[name]
        if not isinstance(source, TableSource):
            raise TableError("It comes from a feed, which has no table to compare it with.")
        if not isinstance(state, Live):
            raise TableError(f"It is {state.name}, and only a live table can be compared.")
        if not epoch or (epoch.number, epoch.timeline) != (state.applied.position.epoch, state.copy.timeline):
            raise TableError(FAILED_OVER)
        failpoint("verify.table", table=state.copy.route)
        source = source.for_epoch(epoch)
        if damage := context.lake.table(state.copy.route.target).damage(with_spark=True):
            raise TableError(f"It cannot be read. {damage} Restore that, or run `resnapshot`.")
        with source.connect() as session, reading_from(source, session), table_errors():
            verifier = RouteVerifier(
                context, source, copy := state.copy, self.topics[name], partial(self.demand_capture, name)
            )
            suspects = verifier.find_suspects()
            if not (self.repair and suspects.reading.suspects):
                return verifier.confirm(suspects)
        request = RepairRequest(copy.route, copy.id, copy.schema, epoch, suspects.reading)
        return ask_apply(
            context, self.sources, request, lambda files: suspects.tallies.write.parquet(files.location), self.topics
        )


def _reason(error: Exception) -> str:
    if isinstance(error, LakeflowError):
        return str(error)
    return f"Its comparison failed: {cause_of(error)} {remedy_for(cause_of(error))}"
