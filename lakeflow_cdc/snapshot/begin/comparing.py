"""Makes a new copy a comparing one, if it adopts its target or can heal it."""

from dataclasses import replace

from lakeflow_cdc.lake.protocol import LakeTable
from lakeflow_cdc.model.error_policy import blame, is_retryable
from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.schema.layout import Layout
from lakeflow_cdc.model.schema.text_columns import texts_among
from lakeflow_cdc.model.state.comparison import has_columns_of, staged_by
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.telemetry.logs import log


def adopting(copy: Copy, target: LakeTable) -> Copy:
    """Return the copy as a comparing one, or raise TableError. No full copy may replace another tool's table."""
    if damage := target.damage(with_spark=True):
        raise TableError(f"It cannot be adopted, since it cannot be read. {damage} Restore that, or move it away.")
    if not (comparing := _comparing(copy, target)):
        raise TableError(
            f"It cannot be adopted, since {target.display_name} no longer has just the columns that it lands. "
            "Run `adopt` again."
        )
    return comparing


def healing(copy: Copy, target: LakeTable, layout: Layout) -> Copy:
    """Return the copy as a comparing one if the target is fit for that, and otherwise as it is."""
    try:
        is_fit = target.is_arranged_as(layout) and not target.damage(with_spark=True)
        return (is_fit and _comparing(copy, target)) or copy
    except Exception as error:  # A full copy needs nothing of the target.
        if blame(error) != "table" or is_retryable(error):
            raise
        log.debug("Cannot compare with %s:", target.display_name, exc_info=True)
        return copy


def _comparing(copy: Copy, target: LakeTable) -> Copy | None:
    version, columns = target.version(), target.columns()
    copy = copy.with_texts(texts_among(column.name for column in columns))
    history = replace(copy.recopy_history, compares=staged_by(copy), compared_version=version)
    return replace(copy, recopy_history=history) if has_columns_of(copy, columns) else None
