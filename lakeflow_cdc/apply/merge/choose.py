"""Decides whether a merge takes the fast path or Spark's MERGE, and remembers how each table's last merge went."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from threading import Lock

from lakeflow_cdc.apply.merge.arrow import FastMerge
from lakeflow_cdc.apply.merge.comparing import stores_deletes
from lakeflow_cdc.apply.merge.fast_filling import Filler
from lakeflow_cdc.apply.merge.prepare import (
    alike_steps,
    bounds_of,
    converter_of,
    is_computed_from_the_lake,
    needs_filling,
    shaped,
)
from lakeflow_cdc.apply.merge.truncates import replaces_table
from lakeflow_cdc.apply.plan.paths import why_columns_need_spark, why_route_needs_spark
from lakeflow_cdc.apply.plan.spark_reasons import SparkReasons
from lakeflow_cdc.apply.steps import MessageRefs, Step
from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.lake.files.edits import NeedsSparkError
from lakeflow_cdc.lake.protocol import LakeTable
from lakeflow_cdc.lake.replacing import replacing_merge
from lakeflow_cdc.model.log.bounds import widest
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.state.progress import is_catching_up, is_rewrite_due
from lakeflow_cdc.sources.protocol import ChangeSource
from lakeflow_cdc.telemetry.logs import log, log_and_continue


@dataclass(frozen=True)
class NeedsSpark:
    """The choice of Spark's MERGE."""

    reason: str


def choose_path(
    config: PipelineConfig,
    sources: Mapping[str, ChangeSource],
    steps: Sequence[Step],
    table: LakeTable,
    last_seconds: float = 0,
) -> FastMerge | NeedsSpark:
    """Return the steps' fast merge into the table's current version, or the reason why they need Spark's MERGE.

    This checks all that the driver can know. The rest only a task can find, in the changed keys or in the files:

    - A changed key holds NULL.
    - A data file or a deletion vector is missing, or cannot be read without Spark.
    - A deletion vector lies in another store.
    - A data file holds dates in Spark's old calendar, or has no id for one of its columns.
    - The lake has no sure value for one that the log left out.

    The task then raises NeedsSparkError with the reason. Nothing has been committed, so Spark's MERGE takes over.
    """
    if reason := why_steps_need_spark(config, steps):
        return NeedsSpark(reason)
    steps, shape = shaped(steps, table)
    if len(steps) > 1 and len(list(alike_steps(steps, is_fast=True))) > 1:
        return NeedsSpark("Its routes differ in their sources, columns or rules.")
    if reason := why_columns_need_spark(steps[0].stored_copy, shape):
        return NeedsSpark(reason)
    copy = steps[0].stored_copy
    convert = converter_of(config, sources, steps, shape, every=bool(copy.rule.expressions))
    try:  # The format checks the table's catalog, features, partitions, columns, key types and file locations.
        if replaces_table(steps[0]):
            direct = replacing_merge(table, shape.stored)
        else:
            direct = table.direct_merge(shape.stored, widest(bounds_of(step, shape) for step in steps))
    except NeedsSparkError as error:
        return NeedsSpark(str(error))
    filler = None
    if any(map(needs_filling, steps)):
        if table.version() != steps[0].before.merging_from:  # `direct` may be of a version that the step has made.
            return NeedsSpark("It takes values from an earlier version, as a step that is repeated does.")
        highs = (step.copy.chunks_high for step in steps if is_catching_up(step.copy, step.before))
        filler = Filler(shape.stored, direct.edit.stored, max(highs, default=None))
    values = MessageRefs.joined([step.merge.rows for step in steps if step.merge])
    source, key_names = steps[0].copy.table.source, tuple(shape.stored.key_names)
    return FastMerge(steps[0].destination, source, values, convert, key_names, direct, last_seconds, filler)


def why_steps_need_spark(config: PipelineConfig, steps: Sequence[Step]) -> str | None:
    """Return why the pipeline file or the changes rule out the fast path, or None if they do not.

    This first part of `choose_path` reads no table. So it can also keep steps out of the shared job, with no lock.
    """
    fills = any(map(needs_filling, steps))
    for step in steps:
        assert step.merge
        if reason := why_route_needs_spark(config, step.stored_copy):
            return reason
        if stores_deletes(step):
            return "Its staging table keeps each delete for the target."
        if is_rewrite_due(step.stored_copy, step.before):  # Only Spark's path then looks after its rejected rows.
            return "It finishes a step from before an edit to its rule."
        if step.merge.cascades:
            return "A cascade may reach it."
        if fills and step.stored_copy.rule.expressions:
            return "Its expressions may need values that the log left out."
        if is_computed_from_the_lake(step) or (step.before.merging_from is not None and not fills):
            return "Its changes are worked out from the rows that it has."
    return None


class MergeHistory:
    """How each table's last merge went. That decides in which job the next merge runs, and never its path."""

    def __init__(self, config: PipelineConfig) -> None:
        self._config = config
        self._seconds: dict[TableName, float] = {}
        self._reasons: dict[TableName, str] = {}
        self._apart: set[TableName] = set()
        self._record, self._lock = SparkReasons.of(config), Lock()
        self._recorded = self._record.read()

    def may_share(self, steps: Sequence[Step]) -> bool:
        """Return whether to try the steps in the job that many tables share."""
        return (
            bool(steps[0].merge)
            and steps[0].destination not in self._apart
            and not why_steps_need_spark(self._config, steps)
            and not any(step.stored_copy.rule.expressions for step in steps)  # That job evaluates no SQL.
        )

    def last_seconds(self, table: TableName) -> float:
        """Return how long the table's last fast merge took, or 0 if it has had none."""
        return self._seconds.get(table, 0)

    def took(self, table: TableName, seconds: float) -> None:
        """Record how long the table's fast merge took."""
        self._seconds[table] = seconds

    def went_fast(self, table: TableName) -> None:
        """Let the table back into the shared job, and clear any reason that `status` shows for Spark's MERGE."""
        self._apart.discard(table)
        self._tell_status(table, None)

    def keep_apart(self, table: TableName) -> None:
        """Keep the table out of the shared job until it has taken the fast path by itself, and quickly."""
        self._apart.add(table)

    def went_to_spark(self, steps: Sequence[Step], reason: str) -> None:
        """Log the reason. It is a debug message if it lies in the pipeline file or the changes, or is as last time."""
        table, is_new = steps[0].destination, False
        if not why_steps_need_spark(self._config, steps):
            is_new, self._reasons[table] = self._reasons.get(table) != reason, reason
            self.keep_apart(table)
            if table == steps[0].copy.route.target:
                self._tell_status(table, {steps[0].copy.owner: reason})
        (log.info if is_new else log.debug)("%s takes Spark's MERGE. %s", table, reason)

    def _tell_status(self, table: TableName, entry: dict[str, str] | None) -> None:
        with self._lock, log_and_continue("Recording a table's path"):
            if self._recorded.get(table.quoted) != entry:
                self._record.put(table.quoted, entry)
                self._recorded = {name: kept for name, kept in (self._recorded | {table.quoted: entry}).items() if kept}

    def forget(self, table: TableName) -> None:
        self._seconds.pop(table, None)
        self._reasons.pop(table, None)
        self._apart.discard(table)
