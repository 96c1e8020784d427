"""Finds what the pipeline has made on its sources' servers."""

from collections.abc import Mapping
from functools import partial

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.control.retained import RetainedLogs
from lakeflow_cdc.control.runs import RunLog
from lakeflow_cdc.model.errors import LakeflowError
from lakeflow_cdc.ops.teardown.results import Plan
from lakeflow_cdc.sources.protocol import ChangeSource


def add_holdings(plan: Plan, config: PipelineConfig, sources: Mapping[str, ChangeSource]) -> None:
    """A source that cannot be reached holds nothing up, since it may be gone for good."""
    for name, source in sources.items():
        try:
            holdings = source.holdings()
        except LakeflowError as error:
            plan.unreached.append(
                f"The source {name} cannot be reached, so what the pipeline has made there stays, and may fill its "
                f"disk. Run `teardown` again once it can be. {error}"
            )
            continue
        for holding in holdings:
            plan.add("on the source", holding, partial(source.release, holding))
    plan.left += filter(
        None, (record.why_abandoned(config) for record in RetainedLogs.beside(RunLog.of(config)).read_all())
    )
