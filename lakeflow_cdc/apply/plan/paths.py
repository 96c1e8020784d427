"""Why a route's merges take Spark's MERGE, as far as its rule and its columns decide that.

`choose_path` acts on these reasons, and `check` and `status` report them. So nothing here imports Spark.
"""

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.lake.files.upsert import why_key_needs_spark
from lakeflow_cdc.model.schema.table import has_arrow_type
from lakeflow_cdc.model.schema.target import Shape
from lakeflow_cdc.model.schema.text_columns import texts_among
from lakeflow_cdc.model.state.copy import Copy


def why_route_needs_spark(config: PipelineConfig, copy: Copy) -> str | None:
    """Return why every merge of the copy's route takes Spark's MERGE, whatever its table is like."""
    if config.sink.spark_only:
        return "`sink.writer` is `spark`."
    if copy.rule.mode != "mirror":
        return f"Its mode is {copy.rule.mode}."
    if nested := [column.name for column in copy.spec.derived if not has_arrow_type(column.lake_type)]:
        return f"Its derived column {nested[0]} has a type that only Spark writes."
    if copy.schema.key and not copy.schema.key_is_enforced:
        return "Its key is not certain to be unique."
    return why_key_needs_spark(copy.masked)


def why_columns_need_spark(copy: Copy, shape: Shape) -> str | None:
    """Return why the copy's changes cannot go into a table of this shape as they are decoded."""
    decoded = copy.with_texts(texts_among(column.name for column in shape.values)).shape
    changed, stored = (
        {(column.name, column.lake_type) for column in schema.landed_columns}
        for schema in (decoded.stored, shape.stored)
    )
    if changed != stored:
        return "Its target has other columns or types than it has."
    return None


def why_some_steps_need_spark(copy: Copy) -> str | None:
    """Return which steps take Spark's MERGE, for a route whose other steps take the fast path."""
    cases = ["a cascade may reach it"] * bool(copy.schema.foreign_keys)
    cases += ["a changed key holds NULL"] * any(part.nullable for part in copy.schema.key)
    cases += ["a changed key holds an infinity"] * any(part.has_infinities for part in copy.schema.key)
    return f"A step takes Spark's MERGE if {' or '.join(cases)}." if cases else None
