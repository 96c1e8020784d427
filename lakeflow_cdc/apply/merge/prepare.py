"""What both merge paths work out first: what a step reads, how its messages are decoded, and its bounds."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from lakeflow_cdc.apply.merge import modes
from lakeflow_cdc.apply.merge.truncates import replaces_table
from lakeflow_cdc.apply.plan.planner import keys_may_collide
from lakeflow_cdc.apply.read import decode
from lakeflow_cdc.apply.steps import Step
from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.lake.protocol import LakeTable
from lakeflow_cdc.model.log.bounds import Bounds
from lakeflow_cdc.model.schema.target import SOURCE, Shape, find
from lakeflow_cdc.model.schema.text_columns import texts_among
from lakeflow_cdc.rules.masking import Masker
from lakeflow_cdc.sources.protocol import ChangeSource


def reads_the_lake(step: Step) -> bool:
    """Return whether the step's result depends on the table's rows, so that a repeat must read the same version."""
    return needs_filling(step) or is_computed_from_the_lake(step)


def is_computed_from_the_lake(step: Step) -> bool:
    """Return whether the step needs more of the table's rows than the values that the log left out."""
    if step.truncates and not replaces_table(step):
        return True
    mode = step.stored_copy.rule.mode
    return bool(step.merge) and (
        _follows_stored_keys(step) or mode == "history" or (mode == "mirror" and not step.copy.schema.key)
    )


def reads_stored_rows(step: Step) -> bool:
    """Return whether the step needs its route's stored rows, for cascades, colliding keys or left-out values."""
    return _follows_stored_keys(step) or needs_filling(step)


def _follows_stored_keys(step: Step) -> bool:
    return bool(step.merge and (step.merge.cascades or keys_may_collide(step.copy.schema, step.merge.bounds)))


def needs_filling(step: Step) -> bool:
    """Return whether values that the log left out must come from the lake. A mirror needs only an old image's key."""
    lacking = step.merge.lacking if step.merge else ()
    return "new" in lacking or ("old" in lacking and step.stored_copy.rule.keeps_history)


def shaped(planned: Sequence[Step], table: LakeTable) -> tuple[list[Step], Shape]:
    """Return the steps and the table's shape. Each step gets the table's text columns, so that all decode alike."""
    shape = modes.shape_in(table, [step.stored_copy for step in planned])
    texts = texts_among(column.name for column in shape.values)
    return [replace(step, copy=step.copy.with_texts(texts)) if texts else step for step in planned], shape


def converter_of(
    config: PipelineConfig, sources: Mapping[str, ChangeSource], alike: Sequence[Step], shape: Shape, every: bool
) -> decode.LabellingDecoder:
    """Return the function that decodes these steps' messages. With `every`, it keeps all changes of a key."""
    copy = alike[0].stored_copy
    masker = Masker(config.hash_key, sources[copy.table.source].decode)
    filters = [decode.ChunkFilter.of(member.copy, member.before.position, member.after.position) for member in alike]
    fills = any(map(needs_filling, alike))
    decoder = decode.ChangeDecoder(copy.schema, copy.rule.mask, masker, filters[0], every or fills, fills)
    indexes = {
        offset: index for index, member in enumerate(alike) if member.merge for offset in member.merge.rows.offsets
    }
    labels = {offset: alike[index].copy.label for offset, index in indexes.items()}
    chunks = {offset: filters[index] for offset, index in indexes.items()}
    return decode.LabellingDecoder(decoder, labels if shape.merged else None, chunks)


def alike_steps(planned: Iterable[Step], is_fast: bool = False) -> Iterable[list[Step]]:
    """Group the steps whose messages can be read and decoded in one pass. Only the fast path fills several at once."""
    groups: dict[object, list[Step]] = {}
    for step in planned:
        copy = step.stored_copy
        alike = (copy.table.source, copy.masked.columns, copy.schema.columns, copy.schema.key, copy.spec)
        groups.setdefault(copy.id if (reads_stored_rows(step) and not is_fast) or step.truncates else alike, []).append(
            step
        )
    return groups.values()


def bounds_of(step: Step, shape: Shape) -> Bounds:
    """Return the step's bounds that hold for the stored values. Padding and hashing come after bounds are taken."""
    assert step.merge
    bounds: Bounds = {SOURCE: (step.copy.label,) * 2} if shape.merged else {}
    if step.truncates:
        return bounds
    for column in (column for column in step.copy.schema.columns if column.name in step.merge.bounds):
        stored = find(shape.values, column.name)
        if (
            stored
            and not (column.zero_fill or step.copy.rule.mask.hiding(column.name))
            and (column.lake_type != "date" or stored.lake_type == "date")
        ):
            bounds[stored.name] = step.merge.bounds[column.name]
    return bounds
