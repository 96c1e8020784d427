"""Works out what a step merges into its table."""

from collections.abc import Iterable
from dataclasses import dataclass

from pyspark.sql import DataFrame, SparkSession

from lakeflow_cdc.apply import kafka, steps, unkeyed
from lakeflow_cdc.apply.cascades import Cascades, as_changes, referenced
from lakeflow_cdc.apply.effects import EffectStore
from lakeflow_cdc.apply.plan import Merge, Step
from lakeflow_cdc.control import Control
from lakeflow_cdc.lake.protocol import LakeTable
from lakeflow_cdc.model.bounds import within
from lakeflow_cdc.model.errors import OutdatedError
from lakeflow_cdc.model.position import Position
from lakeflow_cdc.model.schema import TableSchema
from lakeflow_cdc.model.standing import Standing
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
            return unkeyed.multiset_changes(changes, landed, schema, whole=bool(copy.number))
        if _keys_may_collide(schema, self.merge):
            unkeyed.require_distinct_keys(changes, landed, schema, live=start >= copy.high)
        return steps.latest_per_key(changes, schema)

    def _effects(self, changes: DataFrame, landed: DataFrame) -> DataFrame:
        copy, start, end = self.step.copy, self.step.before.position, self.step.after.position
        source = copy.table.source
        standings = {table.name: one for table, one in self.control.standings().items() if table.source == source}
        copies = {name: one.copy for name, one in standings.items() if one.copy}
        for name, copy_id in self.merge.through.items():
            if name not in copies or copies[name].id != copy_id:
                raise OutdatedError(f"A cascade may have reached it through {name}, which has been copied again since.")
        logged = {
            cause: kafka.values_of(self.spark, self.topic, values) for cause, values in self.merge.actions.items()
        }
        of_parents = {
            name: EffectStore(self.control.cascades, copies[name]).read(self.spark, start, end, referenced(copy, name))
            for name in self.merge.through
        }
        store = EffectStore(self.control.cascades, copy)
        if needed := self._needed_by_children(standings.values()):
            store.trim(needed)
        return store.write(Cascades(copy, start, end).effects(logged, of_parents, changes, landed), start)

    def _needed_by_children(self, standings: Iterable[Standing]) -> Position | None:
        """None while one of them is being copied."""
        own = self.step.copy.table.name
        children = [one for one in standings if one.copy and own in one.copy.schema.ancestors]
        # One that is stopped may resume.
        places = [
            one.applied.position if one.applied else None for one in children if not one.halt or one.halt.kind == "stop"
        ]
        return None if None in places else min([self.step.before.position, *filter(None, places)])
