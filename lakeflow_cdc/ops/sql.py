"""`sql`: runs a query over the landed tables."""

from datetime import UTC, datetime

import pyarrow as pa

from lakeflow_cdc.compute.spark_frames import collected
from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.context import Context
from lakeflow_cdc.lake.sql.calendar import proleptic
from lakeflow_cdc.lake.sql.query import SqlQuery
from lakeflow_cdc.model.errors import ConfigError, LakeflowError
from lakeflow_cdc.model.state.route_state import PARTIAL
from lakeflow_cdc.model.text.spark_sql import SparkSource
from lakeflow_cdc.publish.query_reader import QueryReader
from lakeflow_cdc.publish.unfollowed import extent_of_rows
from lakeflow_cdc.telemetry.logs import log


def run_query(
    config: PipelineConfig, spark: SparkSource, text: str, consistent: bool, as_of: datetime | str | None
) -> pa.Table:
    context, time = Context.open(config, spark), None if as_of is None else _parse_time(as_of)
    reader = QueryReader(context)
    query = reader.parse(text)
    _warn_of_missing_changes(reader, query)
    if not (consistent or time):
        resolved = reader.latest(query)
        return collected(proleptic(context.lake.session()).sql(resolved))
    if time and time < (oldest := datetime.now(UTC) - config.maintain.retain):
        raise LakeflowError(
            f"Versions are kept only since {oldest:%Y-%m-%dT%H:%M:%SZ}. For later ones, raise `maintain.retain`."
        )
    pinned = reader.pinned(query, time)
    if pinned.complete_through:
        log.info("As the source was at %s", pinned.complete_through.isoformat().replace("+00:00", "Z"))
    return collected(proleptic(context.lake.session()).sql(pinned.sql))


def _warn_of_missing_changes(reader: QueryReader, query: SqlQuery) -> None:
    """Warn of each table that is partial, paused or no longer followed, if the query reads it or a view of it."""
    views = (view for view in reader.context.config.views if view.name in query.tables)
    read = query.tables.union(*(reader.parse(view.sql).tables for view in views))
    for route, route_state in reader.context.control.all_route_states().items():
        if route.target in read and route_state.is_partial:
            log.warning("%s: %s", route, PARTIAL)
        if route.target in read and route_state.rule and route_state.is_paused:
            log.warning("%s: It is paused. %s", route, extent_of_rows(route_state.shown_through))
    for table in reader.unfollowed:
        if table.target in read:
            log.warning("%s: %s", table.route or table.target, table.reason)


def _parse_time(value: datetime | str) -> datetime:
    try:
        time = datetime.fromisoformat(value.strip()) if isinstance(value, str) else value
    except ValueError:
        raise ConfigError(f"{value!r} is not a time. Write one such as 2026-03-01T12:00:00Z.") from None
    return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
