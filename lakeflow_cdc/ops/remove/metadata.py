"""Takes removed tables out of `_cdc_status` and `_cdc_commits`."""

from collections.abc import Collection
from datetime import UTC, datetime

from lakeflow_cdc.context import Context
from lakeflow_cdc.lake.metadata.tables import COMMITS, STATUS, MetadataTables
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.state.route_state import RouteStates
from lakeflow_cdc.model.text.spark_sql import text
from lakeflow_cdc.publish.status_rows import status_rows
from lakeflow_cdc.publish.unfollowed import in_the_file, unfollowed_routes


def update_status(context: Context, targets: Collection[TableName], staying: RouteStates) -> None:
    """Give the targets the states that the `staying` routes give them, and delete the rows of those with no route."""
    of_targets = {route: state for route, state in staying.items() if route.target in targets}
    rows = status_rows(in_the_file(of_targets), datetime.now(UTC), unfollowed_routes(of_targets))
    _delete(context, STATUS, set(map(str, targets)) - {row.target for row in rows})
    table = MetadataTables(context.config, context.lake).table(STATUS)
    with context.control.locks.named("ledger"):
        for row in rows if table.exists() else ():
            values = {"state": text(row.state), "reason": text(row.reason) if row.reason else "NULL"}
            table.update(values, _rows_of(context, [row.target]))


def forget_cuts(context: Context, targets: Collection[TableName]) -> None:
    """Delete the rows that name versions of tables which are gone."""
    _delete(context, COMMITS, list(map(str, targets)))


def _delete(context: Context, name: str, targets: Collection[str]) -> None:
    table = MetadataTables(context.config, context.lake).table(name)
    with context.control.locks.named("ledger"):
        if targets and table.exists():
            table.delete(_rows_of(context, targets))


def _rows_of(context: Context, targets: Collection[str]) -> str:
    is_ours = MetadataTables(context.config, context.lake).is_this_pipeline
    return f"{is_ours} AND target IN ({', '.join(map(text, sorted(targets)))})"
