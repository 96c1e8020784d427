"""Thinning: keeps the metadata of busy Iceberg tables small, by keeping older snapshots only for chosen cuts.

The past is divided into spans that double in length as they age, and each span keeps one cut. The spans nest and do not
depend on the table, so tables that are thinned at different times still share those cuts.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING

from lakeflow_cdc.compute.spark_frames import collected
from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.lake.formats import format_of
from lakeflow_cdc.lake.metadata.cut_lookup import UNLISTED_TARGETS, written_out
from lakeflow_cdc.lake.metadata.tables import COMMITS, STATUS, MetadataTables, epoch_micros
from lakeflow_cdc.lake.protocol import LakeTable
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.text.spark_sql import text
from lakeflow_cdc.telemetry.failpoints import failpoint
from lakeflow_cdc.telemetry.logs import log
from lakeflow_cdc.telemetry.outages import log_table_error_and_continue

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

Lock = AbstractContextManager[object]

_IS_SHORT = f"target = {text(UNLISTED_TARGETS)}"
_SHORTEST_SPAN_MICROS = 60 * 10**6
_SPANS_PER_AGE = 32  # A span is no longer than its age divided by this.


def with_margin(config: PipelineConfig, retain: timedelta) -> timedelta:
    """Return how long versions and cuts must stay, so that a thinned table has a cut from `retain` ago or before."""
    return retain * (1 + 2 / _SPANS_PER_AGE) if format_of(config).needs_thinning else retain


def with_too_many_snapshots(metadata_tables: MetadataTables, targets: Iterable[TableName]) -> list[TableName]:
    """Return the targets that are due for thinning."""
    due = []
    for target in targets:
        with log_table_error_and_continue(f"Counting the snapshots of {target}"):
            if metadata_tables.lake.table(target).has_too_many_snapshots():
                due.append(target)
    return due


def thin(
    metadata_tables: MetadataTables,
    targets: Collection[TableName],
    pinned: Collection[int],
    lock_of: Callable[[TableName], Lock],
) -> None:
    """Thin the targets, and keep the `pinned` versions, which the caller has just read.

    The targets' copies must be finished, since an unfinished copy resumes from the summaries of its snapshots.
    """
    in_cuts = versions_of_kept_cuts(metadata_tables, targets, now := datetime.now(UTC))
    for target in targets:
        with log_table_error_and_continue(f"Thinning the snapshots of {target}"):
            failpoint("lake.thin", table=target)
            _thin(metadata_tables.lake.table(target), {*pinned, *in_cuts[str(target)]}, now, lock_of(target))


def thin_metadata_tables(metadata_tables: MetadataTables, lock: Lock) -> None:
    for name in (STATUS, COMMITS):
        with log_table_error_and_continue(f"Thinning the snapshots of {name}"):
            if (table := metadata_tables.table(name)).has_too_many_snapshots():
                _thin(table, set(), datetime.now(UTC), lock)


def versions_of_kept_cuts(
    metadata_tables: MetadataTables, targets: Collection[TableName], now: datetime
) -> dict[str, set[int]]:
    """Return the versions of each target that the kept cuts need.

    Each span keeps the last of its cuts that have the most targets. A target that is not in that cut keeps its own last
    version of the span. Each target also keeps the version of its first cut, so that its past does not begin later.
    """
    from pyspark.sql import functions as F

    by_target: dict[str, set[int]] = defaultdict(set)
    if not targets or not (commits := metadata_tables.table(COMMITS)).exists():
        return by_target
    rows, names = (
        commits.read().where(F.col("pipeline").isin(*metadata_tables.config.all_names)),
        sorted(map(str, targets)),
    )
    shortest_spans = f"GREATEST(({epoch_micros(now)} - cut) / {_SPANS_PER_AGE * _SHORTEST_SPAN_MICROS}, 1)"
    length = f"SHIFTLEFT({_SHORTEST_SPAN_MICROS}L, CAST(LOG2({shortest_spans}) AS INT))"
    span = F.expr(length), F.expr(f"cut DIV {length}")
    best = _cut_sizes(rows).groupBy(*span).agg(F.expr("MAX(STRUCT(size, cut)).cut AS cut"))
    is_chosen = F.col("cut").isin([row.cut for row in best.select("cut").collect()])
    versions = written_out(rows.where(F.col("target").isin(names) | (F.expr(_IS_SHORT) & is_chosen)), names)
    kept = (
        versions.withColumn("is_chosen", is_chosen)
        .groupBy("target", *span)
        .agg(F.expr("MAX(STRUCT(is_chosen, cut, version)).version AS version"))
    )
    first = versions.groupBy("target").agg(F.expr("MIN(STRUCT(cut, version)).version"))
    for row in collected(kept.select("target", "version").union(first).distinct()).to_pylist():
        by_target[row["target"]].add(row["version"])
    return by_target


def _cut_sizes(rows: "DataFrame") -> "DataFrame":
    """Count the rows that each cut would have if it were full: the rows listed since the last full cut, less `Gone`."""
    from pyspark.sql import functions as F

    cuts = (
        rows.groupBy("cut")
        .agg(F.expr(f"ANY({_IS_SHORT}) AS is_short"), F.expr("ANY(version IS NOT NULL) AS is_cut"))
        .selectExpr("cut", "is_cut", "MAX(IF(is_cut AND NOT is_short, cut, 0)) OVER (ORDER BY cut) AS last_full")
    )
    is_listed = f"INT(version IS NOT NULL AND NOT {_IS_SHORT})"
    was_listed = f"LAG({is_listed}, 1, 0) OVER (PARTITION BY last_full, target, source ORDER BY cut)"
    return (
        rows.join(cuts, "cut")
        .selectExpr("cut", "is_cut", "last_full", f"{is_listed} - {was_listed} AS change")
        .groupBy("cut", "is_cut", "last_full")
        .agg(F.sum("change").alias("change"))
        .selectExpr("cut", "is_cut", "SUM(change) OVER (PARTITION BY last_full ORDER BY cut) AS size")
        .where("is_cut")
    )


def _thin(table: LakeTable, kept: set[int], read_at: datetime, lock: Lock) -> None:
    table.thin(kept, read_at, lock)
    log.debug("Thinned the snapshots of %s", table.display_name)
