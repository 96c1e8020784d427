"""Decides whether a merge takes the fast path or Spark's MERGE. NeedsSparkError says why it takes the latter."""

from collections.abc import Mapping, Sequence

from lakeflow_cdc.apply.merge.arrow import FastMerge
from lakeflow_cdc.apply.merge.spark import alike_steps, bounds_of, converter_of, reads_the_lake, shaped
from lakeflow_cdc.apply.steps import Step, Values
from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.lake.files.edits import NeedsSparkError
from lakeflow_cdc.lake.protocol import LakeTable
from lakeflow_cdc.model.log.bounds import widest
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.schema.table import arrow_schema
from lakeflow_cdc.sources.protocol import ChangeSource
from lakeflow_cdc.telemetry.logs import log


def obstacle(config: PipelineConfig, steps: Sequence[Step]) -> str | None:
    """Return why these merges into one table need Spark, as far as that can be told without the table."""
    if config.sink.spark_only:
        return "The sink has `writer: spark`."
    for step in steps:
        assert step.merge
        copy = step.stored_copy
        if copy.rule.mode != "mirror":
            return f"Its mode is {copy.rule.mode}."
        if copy.rule.expressions:
            return "Its rules have `where` or `derive`."
        if not copy.schema.key:
            return "It has no key."
        if step.merge.cascades:
            return "A cascade may reach it."
        if reads_the_lake(step) or step.before.merging_from is not None:
            return "Its changes are worked out from the rows that it has."
    return None


class Chooser:
    """Remembers how each table's last merge went, which only tells where the next one is best run."""

    def __init__(self, config: PipelineConfig, sources: Mapping[str, ChangeSource]) -> None:
        self._config, self._sources = config, sources
        self._seconds: dict[TableName, float] = {}
        self._reasons: dict[TableName, str] = {}
        self._apart: set[TableName] = set()

    def may_share(self, steps: Sequence[Step]) -> bool:
        """Return whether to try the steps in the job that many tables share."""
        return bool(steps[0].merge) and steps[0].place not in self._apart and not obstacle(self._config, steps)

    def fast_merge(self, steps: Sequence[Step], table: LakeTable) -> FastMerge:
        """Prepare the steps' merge into the table's current version, or raise NeedsSparkError."""
        if reason := obstacle(self._config, steps):
            raise NeedsSparkError(reason)
        steps, shape = shaped(steps, table)
        if len(steps) > 1 and len(list(alike_steps(steps))) > 1:
            raise NeedsSparkError("Its routes differ in their sources, columns or positions.")
        convert = converter_of(self._config, self._sources, steps, shape, every=False)
        if set(convert.shape) != set(arrow_schema(shape.stored.landed_columns)):
            raise NeedsSparkError("Its columns are not just those of its changes.")
        direct = table.direct_merge(shape.stored, widest(bounds_of(step, shape) for step in steps))
        values = Values.joined([step.merge.rows for step in steps if step.merge])
        place, key_names = steps[0].place, tuple(shape.stored.key_names)
        seconds = self._seconds.get(place, 0)
        return FastMerge(place, steps[0].copy.table.source, values, convert, key_names, direct, seconds)

    def took(self, table: TableName, seconds: float) -> None:
        self._seconds[table] = seconds

    def went_fast(self, table: TableName) -> None:
        self._apart.discard(table)

    def keep_apart(self, table: TableName) -> None:
        """Keep the table out of the shared job until it has taken the fast path by itself, and quickly."""
        self._apart.add(table)

    def went_to_spark(self, steps: Sequence[Step], reason: str) -> None:
        """Log the reason. It is no news if it follows from the pipeline file or the changes, or was the last one."""
        table, is_news = steps[0].place, False
        if not obstacle(self._config, steps):
            is_news, self._reasons[table] = self._reasons.get(table) != reason, reason
            self.keep_apart(table)
        (log.info if is_news else log.debug)("%s takes Spark's MERGE. %s", table, reason)

    def forget(self, table: TableName) -> None:
        self._seconds.pop(table, None)
        self._reasons.pop(table, None)
        self._apart.discard(table)
