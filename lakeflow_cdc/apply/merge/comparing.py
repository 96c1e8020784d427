"""How a merge into the staging table of a comparing copy differs from any other. See lake/comparison.py."""

from pyspark.sql import DataFrame

from lakeflow_cdc.apply.steps import Step
from lakeflow_cdc.lake.comparison import Overlay
from lakeflow_cdc.lake.protocol import Lake


def stores_deletes(step: Step) -> bool:
    """Return whether the step's table keeps a delete as a row, which the swap then carries out in the target."""
    return bool(step.before.replaces) and step.copy.recopy_history.compares == "differences"


def whole_rows(stored: DataFrame, step: Step, lake: Lake) -> DataFrame:
    """Return all the rows that the route has, given those that the step's table stores."""
    if not (step.before.replaces and (staged := step.copy.recopy_history.compares)):
        return stored
    return Overlay(stored, lake.table(step.copy.route.target).read(), step.copy.masked, staged).rows
