"""What `verify` and `erase` do about a route's rejected rows."""

from collections.abc import Iterator

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from lakeflow_cdc.apply.merge.evaluation import Evaluation
from lakeflow_cdc.apply.merge.rejected_rows import RejectedRows, step_name
from lakeflow_cdc.apply.merge.rejects import changes_to_rejected, may_reject
from lakeflow_cdc.context import Context
from lakeflow_cdc.model.log.segment import DELETE, INSERT
from lakeflow_cdc.model.names import REJECTS
from lakeflow_cdc.model.schema.table import COMMITTED_AT, OP, POSITION
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.model.state.route_state import RouteState
from lakeflow_cdc.model.state.states import Dropped
from lakeflow_cdc.model.text.spark_sql import quote
from lakeflow_cdc.rules.expressions import FAILING, WHERE, derived_where_possible


def count_rejected(context: Context, copy: Copy) -> int:
    return RejectedRows.of(context, copy.route).count if copy.rule.expressions else 0


def with_rejected(
    context: Context, copy: Copy, evaluation: Evaluation, source: DataFrame, landed: DataFrame
) -> tuple[DataFrame, DataFrame]:
    """Return the source's rows under the rule, and the lake's rows. Each side includes the rows that `derive` fails on.

    Both have the column FAILING. A row that `where` fails on is on neither side, since a report would show its key.
    """
    nothing = F.lit(None).cast("string")
    landed = landed.withColumn(FAILING, nothing)
    rejected = RejectedRows.of(context, copy.route) if copy.rule.expressions else None
    if not (rejected and (rejected.count or may_reject(context, copy))):
        return evaluation.of(source, copy).withColumn(FAILING, nothing), landed
    if rejected.count:  # Apply may drop their table while the source is being read.
        rows = rejected.read(copy).where(F.col(FAILING) != WHERE).localCheckpoint()
        landed = landed.unionByName(rows, allowMissingColumns=True)
    passes = F.col(FAILING).isNull()  # A rejected row has none of the derived columns.
    derived = {column.name: F.when(passes, F.col(quote(column.name))) for column in copy.spec.derived}
    source = derived_where_possible(source, copy.spec)
    return source.withColumns(derived) if derived else source, landed


def repair_rejected(context: Context, copy: Copy, source: DataFrame, lake: DataFrame, position: str) -> None:
    """Correct the rejected rows, given both sides' rows of the keys that differ. The caller holds the target."""
    if not copy.rule.expressions:
        return
    rejected, never = RejectedRows.of(context, copy.route), F.lit(None).cast("timestamp")
    removals = lake.withColumns({OP: F.lit(DELETE), POSITION: F.lit(position), COMMITTED_AT: never})
    arrivals = source.withColumns({OP: F.lit(INSERT), POSITION: F.lit(f"{position}:0"), COMMITTED_AT: never})
    changes = changes_to_rejected(removals.unionByName(arrivals), rejected.read(copy), copy).localCheckpoint()
    if not changes.isEmpty():
        rejected.merge(changes, copy)


def erase_rejected(context: Context, route_state: RouteState) -> None:
    """Remove every trace of the route's settled rejects, and the rejected rows that nothing will settle.

    The caller holds the target.
    """
    copy, applied = route_state.copy, route_state.applied
    assert copy
    unfinished = step_name(applied.position, applied.merging_to) if applied and applied.merging_to else None
    rejected = RejectedRows.of(context, copy.route, unfinished)
    if _are_followed(route_state):
        rejected.purge(copy)
    else:
        rejected.clear()


def rejected_left(context: Context, route_state: RouteState) -> Iterator[str]:
    """Yield a note if the route has rejected rows that an erasure leaves."""
    copy = route_state.copy
    if copy and _are_followed(route_state) and (count := RejectedRows.of(context, copy.route).count):
        yield f"Rejected rows of {copy.route} that the source still has, and that stay in {REJECTS}: {count:,}."


def _are_followed(route_state: RouteState) -> bool:
    """Return whether the route's rejected rows follow the source. A staged copy will make them anew."""
    return not (route_state.is_staged or isinstance(route_state.current, Dropped))
