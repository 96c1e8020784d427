"""Takes a route's rows out of a merged target. Apply does this, since two drivers must not write one table."""

from collections.abc import Sequence

from lakeflow_cdc.apply.steps import Step
from lakeflow_cdc.lake.protocol import LakeTable
from lakeflow_cdc.model.schema.target import SOURCE
from lakeflow_cdc.model.state.progress import Halt
from lakeflow_cdc.model.text.spark_sql import text


def remove_rows(target: LakeTable, steps: Sequence[Step]) -> None:
    """Delete the routes' rows. A target that is not merged is left whole, for the snapshot job to drop afterwards."""
    copy = steps[0].copy
    if copy.spec.merged and target.owner() == copy.owner:
        target.delete(f"{SOURCE} IN ({', '.join(text(step.copy.label) for step in steps)})")


def failure(cause: str) -> Halt:
    """Return the halt of a route whose rows cannot be removed."""
    return Halt("unremoved", f"Its rows cannot be removed from its target: {cause} Repair that, and run `resume`.")
