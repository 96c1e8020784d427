"""Verifies the routes that are named, one after another."""

from collections.abc import Mapping, Sequence

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.control.control import open_control
from lakeflow_cdc.lake.formats import open_lake
from lakeflow_cdc.model.error_policy import blame, cause_of, remedy_for
from lakeflow_cdc.model.errors import LakeflowError, TableError
from lakeflow_cdc.model.log.position import Epoch
from lakeflow_cdc.model.spark_errors import table_errors
from lakeflow_cdc.model.text.spark_sql import SparkSource
from lakeflow_cdc.ops.resnapshot import named
from lakeflow_cdc.ops.verify.results import Verification, Verified
from lakeflow_cdc.ops.verify.route import RouteVerifier
from lakeflow_cdc.rules.routing import rule_of
from lakeflow_cdc.snapshot.faults import reading_from
from lakeflow_cdc.sources.protocol import Source
from lakeflow_cdc.telemetry.failpoints import failpoint
from lakeflow_cdc.telemetry.logs import log


def verify(
    config: PipelineConfig,
    sources: Mapping[str, Source],
    epochs: Mapping[str, Epoch],
    spark: SparkSource,
    names: Sequence[str],
    repair: bool,
) -> Verification:
    lake = open_lake(config, spark)
    control = open_control(config, lake.session, rule_of)
    routes = [route for route, one in control.route_states().items() if not one.is_dropped]
    if not routes:
        raise LakeflowError("No table has been copied yet. Run the pipeline first.")
    found = []
    for route in (
        named(names, routes) if names else [one for one in routes if one.table.source not in config.feeds] or routes
    ):
        log.info("Verifying %s", route)
        route_state, epoch = control.route_states()[route], epochs.get(route.table.source)
        try:
            if route.table.source in config.feeds:
                raise TableError("It comes from a feed, which has no table to compare it with.")
            if not (route_state.copy and route_state.applied and route_state.state[0] == "live"):
                raise TableError(f"It is {route_state.state[0]}, and only a live table can be compared.")
            if not epoch or (epoch.number, epoch.timeline) != (
                route_state.applied.position.epoch,
                route_state.copy.timeline,
            ):
                raise TableError("It has not yet followed a failover. Let the pipeline catch up first.")
            failpoint("verify.table", table=route)
            source = sources[route.table.source].for_epoch(epoch)
            if damage := lake.table(route.target).damage(with_spark=True):
                raise TableError(f"It cannot be read. {damage} Restore that, or run `resnapshot`.")
            with source.connect() as session, reading_from(source, session), table_errors():
                found.append(RouteVerifier(config, lake, control, source, route_state.copy).verify(repair))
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
                    stopped=route_state.state[0] == "stopped",
                )
            )
    return Verification(tuple(found))


def _reason(error: Exception) -> str:
    if isinstance(error, LakeflowError):
        return str(error)
    return f"Its comparison failed: {cause_of(error)} {remedy_for(cause_of(error))}"
