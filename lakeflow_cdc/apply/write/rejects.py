"""What a swap or a schema change means for the rejected rows, once it has been done in the target."""

from collections.abc import Sequence
from dataclasses import replace

from lakeflow_cdc.apply.merge.rejected_rows import drop_rejects, schema_of
from lakeflow_cdc.apply.merge.rejects import Rejects, may_have_rejects
from lakeflow_cdc.apply.schema import deletion
from lakeflow_cdc.apply.schema.policy import altered, schema_diff
from lakeflow_cdc.apply.steps import Step
from lakeflow_cdc.context import Context
from lakeflow_cdc.control.rejects import RejectRecords
from lakeflow_cdc.model.errors import OutdatedError
from lakeflow_cdc.model.log.schema_change import SchemaChange
from lakeflow_cdc.rules.expressions import FAILING


def end_swap(context: Context, steps: Sequence[Step], rejects: Rejects) -> None:
    """Drop the rows that earlier copies rejected, which may show what the rules hide now."""
    for step in steps:
        rejected = rejects.of(step)
        if rejected.is_written:
            rejected.end_step()
        else:
            rejected.clear()
    if superseded := {copy_id for step in steps for copy_id in step.copy.recopy_history.supersedes}:
        records = RejectRecords.of(context.config).read().values()
        drop_rejects(context, [record.route for record in records if record.copy_id in superseded])


def follow_schema_change(context: Context, step: Step, schema_change: SchemaChange) -> None:
    """Remove the rows that the statement removed, and change the columns. No expression uses a changed column."""
    if not may_have_rejects(step):
        return
    copy, rejected = step.copy, Rejects(context, [step]).of(step)
    underived = replace(copy, spec=replace(copy.spec, derived=()))
    change, deleted = schema_diff(underived, schema_change, {}), schema_change.deleted
    if rejected.is_written or not rejected.count or not (deleted or schema_change.empties or change.changes_columns):
        return
    rows = rejected.read(copy)
    if deleted:
        doubt = deletion.in_doubt(copy, copy, deleted, schema_of(copy).columns)
        if doubt and not rows.where(doubt).isEmpty():
            raise OutdatedError(f"{deleted.reason} For some rejected row, its values do not tell if it is gone.")
        rows = rows.where(f"NOT ({deletion.deleted(copy, deleted, schema_change.position)})")
    elif schema_change.empties:
        rejected.clear()
        return
    rejected.replace(rows.selectExpr(*change.selected, FAILING), altered(copy, schema_change))
