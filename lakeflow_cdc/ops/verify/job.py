"""Verifies the routes that are named, one after another."""

from collections.abc import Mapping, Sequence

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.context import Context
from lakeflow_cdc.model.error_policy import blame, cause_of, remedy_for
from lakeflow_cdc.model.errors import LakeflowError, TableError
from lakeflow_cdc.model.log.position import Epoch
from lakeflow_cdc.model.spark_errors import table_errors
from lakeflow_cdc.model.state.states import Dropped, Live, Stopped
from lakeflow_cdc.model.text.spark_sql import SparkSource
from lakeflow_cdc.ops.resnapshot import named
from lakeflow_cdc.ops.verify.results import Verification, Verified
from lakeflow_cdc.ops.verify.route import RouteVerifier
from lakeflow_cdc.snapshot.faults import reading_from
from lakeflow_cdc.sources.protocol import ChangeSource, TableSource
from lakeflow_cdc.telemetry.failpoints import failpoint
from lakeflow_cdc.telemetry.logs import log


def verify(
    config: PipelineConfig,
    sources: Mapping[str, ChangeSource],
    epochs: Mapping[str, Epoch],
    spark: SparkSource,
    names: Sequence[str],
    repair: bool,
) -> Verification:
    context = Context.open(config, spark)
    lake, control = context.lake, context.control
    routes = [route for route, one in control.route_states().items() if not isinstance(one.current, Dropped)]
    if not routes:
        raise LakeflowError("No table has been copied yet. Run the pipeline first.")
    found = []
    for route in (
        named(names, routes) if names else [one for one in routes if one.table.source not in config.feeds] or routes
    ):
        log.info("Verifying %s", route)
        route_state, epoch = control.route_states()[route], epochs.get(route.table.source)
        try:
            if not isinstance(source := sources[route.table.source], TableSource):
                raise TableError("It comes from a feed, which has no table to compare it with.")
            if not isinstance(state := route_state.current, Live):
                raise TableError(f"It is {route_state.current.name}, and only a live table can be compared.")
            if not epoch or (epoch.number, epoch.timeline) != (
                state.applied.position.epoch,
                state.copy.timeline,
            ):
                raise TableError("It has not yet followed a failover. Let the pipeline catch up first.")
            failpoint("verify.table", table=route)
            source = source.for_epoch(epoch)
            if damage := lake.table(route.target).damage(with_spark=True):
                raise TableError(f"It cannot be read. {damage} Restore that, or run `resnapshot`.")
            with source.connect() as session, reading_from(source, session), table_errors():
                found.append(RouteVerifier(config, lake, control, source, state.copy).verify(repair))
        except Exception as error:
            if blame(error) != "table":
                raise
            log.debug("Where it failed:", exc_info=True)
            found.append(
                Verified(
                    route.table.source,
                    str(route.table),
                    str(route.target),
                    unverified=config.redacted(_reason(error)),
                    stopped=isinstance(route_state.current, Stopped),
                )
            )
    return Verification(tuple(found))


def _reason(error: Exception) -> str:
    if isinstance(error, LakeflowError):
        return str(error)
    return f"Its comparison failed: {cause_of(error)} {remedy_for(cause_of(error))}"
