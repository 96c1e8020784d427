"""Spark's MERGE. Works out the rows to merge, from the topics and from the table's version before the steps.

`choose` also uses the public functions of this module, to prepare a merge on the fast path.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from lakeflow_cdc.apply.cascades.step import cascaded_changes
from lakeflow_cdc.apply.merge import keyless, modes, unchanged_values
from lakeflow_cdc.apply.merge.evaluation import Evaluation
from lakeflow_cdc.apply.plan.planner import keys_may_collide
from lakeflow_cdc.apply.read import decode
from lakeflow_cdc.apply.read.topic_reader import Messages
from lakeflow_cdc.apply.steps import Step, Values
from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.context import Context
from lakeflow_cdc.lake.protocol import LakeTable
from lakeflow_cdc.lake.sql.calendar import clear_of_the_gap
from lakeflow_cdc.lake.sql.key_ranges import ranges_of_rows, ranges_worth
from lakeflow_cdc.model.log.bounds import Bounds, widest, within
from lakeflow_cdc.model.schema.table import POSITION
from lakeflow_cdc.model.schema.target import SOURCE, Shape, find
from lakeflow_cdc.model.schema.text_columns import texts_among
from lakeflow_cdc.rules.masking import Masker
from lakeflow_cdc.sources.protocol import ChangeSource

SMALL_TABLE_BYTES = 1 << 20


def reads_the_lake(step: Step) -> bool:
    """Return whether the step's result depends on the table's rows, so that a repeat must read the same version."""
    mode = step.stored_copy.rule.mode
    return bool(step.merge) and (
        _reads_its_own_rows(step) or mode == "history" or (mode == "mirror" and not step.copy.schema.key)
    )


def _reads_its_own_rows(step: Step) -> bool:
    """Return whether the step needs its route's stored rows, for cascades, colliding keys or left-out values."""
    return bool(
        step.merge
        and (step.merge.cascades or keys_may_collide(step.copy.schema, step.merge.bounds) or _needs_filling(step))
    )


def _needs_filling(step: Step) -> bool:
    """Return whether values that a feed left out must come from the lake.

    A mirror with no expressions needs only the key of an old image.
    """
    lacking, rule = step.merge.lacking if step.merge else (), step.stored_copy.rule
    return "new" in lacking or ("old" in lacking and (rule.keeps_history or bool(rule.expressions)))


@dataclass(frozen=True)
class SparkMerger:
    """Merges one group of steps into one table."""

    context: Context
    sources: Mapping[str, ChangeSource]
    messages: Messages
    table: LakeTable

    def merge(self, planned: Sequence[Step]) -> None:
        copies, version = [step.stored_copy for step in planned], planned[0].before.merging_from
        planned, shape = shaped(planned, self.table)
        texts = texts_among(column.name for column in shape.values)
        bounds, stored = widest(bounds_of(step, shape) for step in planned), None
        if version is not None:
            stored = self.table.read(version)
            # Another route may have added columns to the table since, and this step may have added text columns.
            if copies[0].spec.target_id or texts or texts_among(stored.columns):
                stored = modes.aligned(stored, shape.stored)
            stored = stored.where(" AND ".join(["TRUE", *within(clear_of_the_gap(bounds, shape.rows), shape.rows)]))
        if shape.mode == "append":
            ends = [applied.position.sortable for step in planned for applied in (step.before, step.after)]
            bounds |= {POSITION: (min(ends), max(ends))}
        with Evaluation() as evaluation:
            images = [
                modes.aligned(evaluation.of(self._images(alike, shape, stored), alike[0].stored_copy), shape.rows)
                for alike in alike_steps(planned)
            ]
            changes = decode.union(images)
            # In `append` mode, the positions bound the merge better than key ranges would.
            max_ranges = 0 if shape.mode == "append" else self._max_ranges
            if max_ranges or (stored is not None and (shape.mode == "history" or not shape.key)):
                changes = changes.localCheckpoint()  # Several Spark jobs read these.
            ranges = ranges_of_rows(changes, shape.rows, max_ranges)
            stored = None if stored is None else ranges.narrowed(stored)
            rows = modes.rows_to_merge(changes, stored, shape, whole=all(copy.number for copy in copies))
            is_small = self._table_bytes is not None and self._table_bytes < SMALL_TABLE_BYTES
            # Spark compiles bounds into its code. Without them, it finds a small table's code in its cache.
            self.table.merge(rows, shape.stored, {} if is_small else bounds, shape.mode == "mirror", ranges, is_small)

    @cached_property
    def _table_bytes(self) -> int | None:
        return self.table.size()

    @property
    def _max_ranges(self) -> int:
        return ranges_worth(self._table_bytes)

    def _messages(self, alike: Sequence[Step]) -> DataFrame:
        values = Values.joined([step.merge.rows for step in alike if step.merge])
        return self.messages.of(alike[0].stored_copy.table.source, values)

    def _images(self, alike: Sequence[Step], shape: Shape, stored: DataFrame | None) -> DataFrame:
        """Return the steps' masked row images.

        A key's earlier changes are left out only for a mirror with no expressions, in a step that does not read the
        lake.
        """
        step, copy, schema = alike[0], alike[0].stored_copy, alike[0].stored_copy.masked
        every = stored is not None or copy.rule.keeps_history or bool(copy.rule.expressions)
        convert = converter_of(self.context.config, self.sources, alike, shape, every)
        changes = decode.map_values(self._messages(alike), convert, convert.shape)
        if not _reads_its_own_rows(step):
            return changes
        assert stored is not None
        assert step.merge
        changes = changes.drop(SOURCE).localCheckpoint()  # Several Spark jobs read these.
        landed = modes.aligned(modes.current(modes.rows_of(stored, copy), shape), schema)
        if _needs_filling(step):
            earlier = ranges_of_rows(changes, schema, self._max_ranges).narrowed(landed)
            changes = unchanged_values.filled(changes, earlier, schema)
        if step.merge.cascades:
            source, read = self.sources[copy.table.source], partial(self.messages.of, copy.table.source)
            changes = changes.union(
                cascaded_changes(step, self.context.control, source, read, changes, landed, self._max_ranges)
            )
        if keys_may_collide(schema, step.merge.bounds):
            landed = ranges_of_rows(changes, schema, self._max_ranges).narrowed(landed)
            catches_up = step.before.position < copy.high
            keyless.require_distinct_keys(changes, landed, schema, live=not catches_up)
            if catches_up and copy.high <= step.after.position:
                keyless.require_copied_twins(changes, landed, schema, copy.high.sortable)
        return changes.withColumn(SOURCE, F.lit(copy.label)) if shape.merged else changes


def shaped(planned: Sequence[Step], table: LakeTable) -> tuple[list[Step], Shape]:
    """Return the steps and the table's shape. Each step gets the table's text columns, so that all decode alike."""
    shape = modes.shape_in(table, [step.stored_copy for step in planned])
    texts = texts_among(column.name for column in shape.values)
    return [replace(step, copy=step.copy.with_texts(texts)) if texts else step for step in planned], shape


def converter_of(
    config: PipelineConfig, sources: Mapping[str, ChangeSource], alike: Sequence[Step], shape: Shape, every: bool
) -> decode.Labelled:
    """Return the function that decodes these steps' messages. With `every`, it keeps all changes of a key."""
    step, copy = alike[0], alike[0].stored_copy
    masker = Masker(config.hash_key, sources[copy.table.source].decode)
    chunks = decode.ChunkFilter.of(copy, step.before.position, step.after.position)
    labels = {offset: member.copy.label for member in alike if member.merge for offset in member.merge.rows.offsets}
    decoder = decode.ChangeDecoder(copy.schema, copy.rule.mask, masker, chunks, every, _needs_filling(step))
    return decode.Labelled(decoder, labels if shape.merged else None)


def alike_steps(planned: Iterable[Step]) -> Iterable[list[Step]]:
    """Group the steps whose messages can be read and decoded in one pass."""
    groups: dict[object, list[Step]] = {}
    for step in planned:
        copy, span = step.stored_copy, (step.before.position, step.after.position)
        alike = (copy.table.source, copy.masked.columns, copy.schema.columns, copy.schema.key, copy.spec, span)
        groups.setdefault(copy.id if _reads_its_own_rows(step) else alike, []).append(step)
    return groups.values()


def bounds_of(step: Step, shape: Shape) -> Bounds:
    """Return the step's bounds that hold for the stored values. Padding and hashing come after bounds are taken."""
    assert step.merge
    bounds: Bounds = {SOURCE: (step.copy.label,) * 2} if shape.merged else {}
    for column in (column for column in step.copy.schema.columns if column.name in step.merge.bounds):
        stored = find(shape.values, column.name)
        if (
            stored
            and not (column.zero_fill or step.copy.rule.mask.hiding(column.name))
            and (column.lake_type != "date" or stored.lake_type == "date")
        ):
            bounds[stored.name] = step.merge.bounds[column.name]
    return bounds
