"""Works out what a step merges into its table."""

from collections.abc import Mapping
from dataclasses import dataclass

from pyspark.sql import DataFrame, SparkSession

from lakeflow_cdc.apply import kafka, steps, unkeyed
from lakeflow_cdc.apply.cascades import Cascades, as_changes
from lakeflow_cdc.apply.effects import EffectStore
from lakeflow_cdc.apply.plan import Merge, Step
from lakeflow_cdc.control import Control
from lakeflow_cdc.lake.protocol import LakeTable
from lakeflow_cdc.model.bounds import within
from lakeflow_cdc.model.chunks import Copy
from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.position import Position
from lakeflow_cdc.model.schema import TableSchema
from lakeflow_cdc.model.state import applied_to
from lakeflow_cdc.model.tables import TableName
from lakeflow_cdc.sources.protocol import Source
from lakeflow_cdc.topic.client import Topic


def reads_the_lake(step: Step) -> bool:
    schema, merge = step.copy.schema, step.merge
    return merge is not None and (merge.cascades or not schema.key or _keys_may_collide(schema, merge))


def _keys_may_collide(schema: TableSchema, merge: Merge) -> bool:
    """A column that holds NULL has no bounds."""
    return not schema.key_is_enforced or any(part.nullable and part.name not in merge.bounds for part in schema.key)


@dataclass(frozen=True)
class StepChanges:
    spark: SparkSession
    topic: Topic
    source: Source
    control: Control
    step: Step
    merge: Merge

    def for_merge(self, target: LakeTable, version: int | None) -> DataFrame:
        """`version` is the table's before the step, if the step reads the lake."""
        copy, start = self.step.copy, self.step.before.position
        messages, schema = kafka.values_of(self.spark, self.topic, self.merge.rows), copy.schema
        chunks = steps.ChunkFilter.of(copy, start)
        changes = steps.decode_messages(messages, schema, chunks, self.source.decode, every=version is not None)
        if version is None:
            return steps.latest_per_key(changes, schema)
        changes = changes.localCheckpoint()  # which several steps read
        landed = target.read(version).where(" AND ".join(["TRUE", *within(self.merge.bounds, schema)]))
        if self.merge.cascades:
            changes = changes.union(as_changes(self._effects(changes, landed)))
        if not schema.key:
            return unkeyed.multiset_changes(changes, landed, schema)
        if _keys_may_collide(schema, self.merge):
            unkeyed.require_distinct_keys(changes, landed, schema, live=start >= copy.high)
        return steps.latest_per_key(changes, schema)

    def _effects(self, changes: DataFrame, landed: DataFrame) -> DataFrame:
        copy, start, end = self.step.copy, self.step.before.position, self.step.after.position
        copies = self._copies()
        for name, copy_id in self.merge.through.items():
            if name not in copies or copies[name].id != copy_id:
                raise TableError(f"A cascade may have reached it through {name}, which is no longer live in the lake.")
        logged = {
            cause: kafka.values_of(self.spark, self.topic, values) for cause, values in self.merge.actions.items()
        }
        of_parents = {
            name: EffectStore(self.control.cascades, copies[name]).read(self.spark, start, end)
            for name in self.merge.through
        }
        store = EffectStore(self.control.cascades, copy)
        if needed := self._needed_by_children(copies):
            store.trim(needed)
        return store.write(Cascades(copy, start, end).effects(logged, of_parents, changes, landed), start)

    def _copies(self) -> dict[TableName, Copy]:
        known = self.control.copies.read().items()
        source = self.step.copy.table.source
        return {table.name: one.copy for table, one in known if table.source == source and one.copy and not one.stopped}

    def _needed_by_children(self, copies: Mapping[TableName, Copy]) -> Position | None:
        """None while one of them is being copied."""
        own, recorded = self.step.copy.table, self.control.applied.read()
        children = [copy for copy in copies.values() if own.name in copy.schema.ancestors]
        if not all(copy.finished for copy in children):
            return None
        standing = [applied_to(copy, recorded.get(copy.table)) for copy in children]
        return min([self.step.before.position, *(applied.position for applied in standing if not applied.stopped)])
