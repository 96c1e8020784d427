"""`erase`: removes what a target's past and its old versions still hold of rows that the source has deleted."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta

from pyspark.sql import functions as F

from lakeflow_cdc.apply import modes, unkeyed
from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.control import Control, open_control
from lakeflow_cdc.lake import open_lake
from lakeflow_cdc.lake.claims import require_own, view_owner
from lakeflow_cdc.lake.protocol import Lake
from lakeflow_cdc.model.changes import DELETE
from lakeflow_cdc.model.chunks import Copy
from lakeflow_cdc.model.schema import OP
from lakeflow_cdc.model.spark_sql import SparkSource, quote
from lakeflow_cdc.model.tables import TableName
from lakeflow_cdc.ops.erased import Erased, Erasure
from lakeflow_cdc.ops.pausing import between_batches
from lakeflow_cdc.ops.requests import named
from lakeflow_cdc.publish.reading import Reader
from lakeflow_cdc.publish.views import Views
from lakeflow_cdc.rules.routing import rule_of


def erase(config: PipelineConfig, spark: SparkSource, table: str, where: str) -> Erasure:
    lake = open_lake(config, spark)
    control = open_control(config, lake.session, rule_of)
    landed = [route for route, one in control.all_standings().items() if one.copy and lake.table(route.target).exists()]
    targets = sorted({route.target for route in named([table], landed)})
    for target in targets:  # so that a condition which fits only one of them changes nothing
        _ = lake.table(target).read().where(F.expr(where)).schema
    with between_batches(config, lake, control, targets) as copies:
        control.requests.record((copy, "erase") for copy in copies)
        done = [_erase(lake, control, [copy for copy in copies if copy.route.target == one], where) for one in targets]
    seconds = [copy.retention_seconds for copy in copies]
    retention = config.kafka.retention or (None if None in seconds else timedelta(seconds=max(filter(None, seconds))))
    return Erasure(
        (*done, *_erase_views(config, lake, control, targets)), datetime.now(UTC) + retention if retention else None
    )


def _erase(lake: Lake, control: Control, copies: Sequence[Copy], where: str) -> Erased:
    name = copies[0].route.target
    table = lake.table(name)
    with control.locks.table(name):
        require_own(table, *(owner for copy in copies for owner in copy.owners))
        shape = modes.keyed_for(copies[0].shape.holding(table.columns()), copies)
        stored, names = table.read(table.version()), shape.rows.key_names or [one.name for one in shape.rows.columns]
        matching = stored.where(F.expr(where)).select(*map(quote, names)).distinct()
        present = unkeyed.having(modes.current(stored, shape), matching, names).select(*map(quote, names))
        gone = matching.subtract(present).localCheckpoint()
        kept = present.count()
        if removed := unkeyed.having(stored, gone, names).count():
            table.merge(modes.aligned(gone.withColumn(OP, F.lit(DELETE)), shape.rows), shape.rows, {})
        left = table.purge()
    for copy in copies:
        left += _forget_cascades(control, copy)
        if copy.staging and lake.table(copy.staging).exists():
            left.append(f"The stopped copy in {lake.table(copy.staging).place} is left as it is.")
    return Erased(str(name), removed, kept, tuple(left))


def _forget_cascades(control: Control, copy: Copy) -> list[str]:
    folder, standings = control.cascades / copy.id, control.all_standings()
    own = standings[copy.route].applied
    children = (
        one for one in standings.values() if one.is_going and one.copy and copy.table.name in one.copy.schema.ancestors
    )
    if folder.names() and own and any(not one.applied or one.applied.position < own.position for one in children):
        return [f"{folder.location} keeps rows that a cascade removed, for a table that is behind. Erase again later."]
    folder.remove()
    return []


def _erase_views(
    config: PipelineConfig, lake: Lake, control: Control, targets: Sequence[TableName]
) -> Iterator[Erased]:
    views, reader = Views(config, lake, control), Reader(config, lake, control)
    for view in config.views:
        table = lake.table(view.name)
        if table.owner() == view_owner(config.name) and reader.parse(view.sql).tables & set(targets):
            reason = views.refresh(view).reason
            with control.locks.table(view.name):
                left = table.purge()
            yield Erased(view.target, 0, 0, (*left, *[f"It could not be refreshed. {reason}"] * bool(reason)))
