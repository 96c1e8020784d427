"""Keeps the metadata of busy Iceberg tables small, by leaving older snapshots only for a choice of cuts.

The past is divided into spans that double in length as they age, and each span keeps one cut. The spans nest and do not
depend on the table, so tables that are thinned at different times still share those cuts.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import TYPE_CHECKING

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.lake.cut_lookup import THE_OTHERS, written_out
from lakeflow_cdc.lake.iceberg import history
from lakeflow_cdc.lake.iceberg.table import IcebergSqlTable
from lakeflow_cdc.lake.metadata_tables import COMMITS, STATUS, MetadataTables, cut_at
from lakeflow_cdc.lake.protocol import LakeTable
from lakeflow_cdc.model.spark_arrow import collected
from lakeflow_cdc.model.spark_sql import text
from lakeflow_cdc.model.tables import TableName
from lakeflow_cdc.telemetry.failpoints import failpoint
from lakeflow_cdc.telemetry.logs import log
from lakeflow_cdc.telemetry.outages import passed_over

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

Lock = AbstractContextManager[object]

_IS_SHORT = f"target = {text(THE_OTHERS)}"
_SHORTEST_SPAN_MICROS = 60 * 10**6
_SPANS_PER_AGE = 32  # a span is at most this part of its age


def with_margin(config: PipelineConfig, retain: timedelta) -> timedelta:
    """How long versions and cuts must stay, so that a thinned table still has a cut from `retain` ago or before."""
    return retain * (1 + 2 / _SPANS_PER_AGE) if config.sink.format == "iceberg" else retain


def crowded(metadata_tables: MetadataTables, targets: Iterable[TableName]) -> list[TableName]:
    found = []
    for target in targets:
        with passed_over(f"Counting the snapshots of {target}"):
            if _is_crowded(metadata_tables.lake.table(target)):
                found.append(target)
    return found


def thin(
    metadata_tables: MetadataTables,
    targets: Collection[TableName],
    pinned: Collection[int],
    lock_of: Callable[[TableName], Lock],
) -> None:
    """Their copies must be finished, since an unfinished one needs the notes of its snapshots."""
    of_cuts = versions_of_kept_cuts(metadata_tables, targets, now := datetime.now(UTC))
    for target in targets:
        with passed_over(f"Thinning the snapshots of {target}"):
            failpoint("lake.thin", table=target)
            _thin(metadata_tables.lake.table(target), {*pinned, *of_cuts[str(target)]}, now, lock_of(target))


def thin_cuts(metadata_tables: MetadataTables, lock: Lock) -> None:
    for name in (STATUS, COMMITS):
        with passed_over(f"Thinning the snapshots of {name}"):
            if _is_crowded(table := metadata_tables.table(name)):
                _thin(table, set(), datetime.now(UTC), lock)


def versions_of_kept_cuts(
    metadata_tables: MetadataTables, targets: Collection[TableName], now: datetime
) -> dict[str, set[int]]:
    """By target. A span keeps the last of its cuts with the most targets. A target that is not in it keeps its last."""
    from pyspark.sql import functions as F

    found: dict[str, set[int]] = defaultdict(set)
    if not targets or not (commits := metadata_tables.table(COMMITS)).exists():
        return found
    rows, names = commits.read().where(f"pipeline = {text(metadata_tables.config.name)}"), sorted(map(str, targets))
    shortest_spans = f"GREATEST(({cut_at(now)} - cut) / {_SPANS_PER_AGE * _SHORTEST_SPAN_MICROS}, 1)"
    length = f"SHIFTLEFT({_SHORTEST_SPAN_MICROS}L, CAST(LOG2({shortest_spans}) AS INT))"
    span = F.expr(length), F.expr(f"cut DIV {length}")
    best = _sizes(rows).groupBy(*span).agg(F.expr("MAX(STRUCT(size, cut)).cut AS cut"))
    is_chosen = F.col("cut").isin([row.cut for row in best.select("cut").collect()])
    held = written_out(rows.where(F.col("target").isin(names) | (F.expr(_IS_SHORT) & is_chosen)), names)
    kept = (
        held.withColumn("is_chosen", is_chosen)
        .groupBy("target", *span)
        .agg(F.expr("MAX(STRUCT(is_chosen, cut, version)).version AS version"))
    )
    first = held.groupBy("target").agg(F.expr("MIN(STRUCT(cut, version)).version"))  # or its past would begin later
    for row in collected(kept.select("target", "version").union(first).distinct()).to_pylist():
        found[row["target"]].add(row["version"])
    return found


def _sizes(rows: "DataFrame") -> "DataFrame":
    """How many rows each cut would have if it were full: those that have come and not gone since the last full one."""
    from pyspark.sql import functions as F

    cuts = (
        rows.groupBy("cut")
        .agg(F.expr(f"ANY({_IS_SHORT}) AS is_short"), F.expr("ANY(version IS NOT NULL) AS is_cut"))
        .selectExpr("cut", "is_cut", "MAX(IF(is_cut AND NOT is_short, cut, 0)) OVER (ORDER BY cut) AS last_full")
    )
    is_held = f"INT(version IS NOT NULL AND NOT {_IS_SHORT})"
    was_held = f"LAG({is_held}, 1, 0) OVER (PARTITION BY last_full, target, source ORDER BY cut)"
    return (
        rows.join(cuts, "cut")
        .selectExpr("cut", "is_cut", "last_full", f"{is_held} - {was_held} AS change")
        .groupBy("cut", "is_cut", "last_full")
        .agg(F.sum("change").alias("change"))
        .selectExpr("cut", "is_cut", "SUM(change) OVER (PARTITION BY last_full ORDER BY cut) AS size")
        .where("is_cut")
    )


def _is_crowded(table: LakeTable) -> bool:
    return isinstance(table, IcebergSqlTable) and table.exists() and table.snapshot_count() > history.MOST_SNAPSHOTS


def _thin(table: LakeTable, kept: set[int], read_at: datetime, lock: Lock) -> None:
    assert isinstance(table, IcebergSqlTable)
    table.remove_snapshots(partial(history.History.surplus, pinned=kept, read_at=read_at), lock)
    log.debug("Thinned the snapshots of %s", table.place)
