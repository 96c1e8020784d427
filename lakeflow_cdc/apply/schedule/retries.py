"""Decides how a step that has failed is tried again: alone, or in smaller parts."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from lakeflow_cdc.apply.steps import Step
from lakeflow_cdc.lake.protocol import LakeTable
from lakeflow_cdc.model.state.failures import Failures, Work
from lakeflow_cdc.model.state.progress import Applied
from lakeflow_cdc.model.state.route_state import RouteState, RouteStates

LARGE_BYTES = 1 << 20  # A smaller step gains nothing by being split, so its table's version is not read.
_PARTS = 4


def first_suspect(groups: Iterable[Sequence[Step]], route_states: RouteStates) -> Step | None:
    """Return the suspect with the fewest deaths, so that a table which does kill the job holds up no other suspect."""
    suspects = [
        (failures.deaths, step)
        for steps in groups
        for step in steps
        if step.work and (failures := route_states[step.copy.route].failures) and failures.is_suspect
    ]
    return min(suspects, key=lambda suspect: suspect[0])[1] if suspects else None


def work_of(step: Step, route_state: RouteState, table: Callable[[], LakeTable]) -> Work:
    """Describe an attempt. The version is read only before the first attempt, when the step cannot have landed."""
    if step.before.merging_to:
        return route_state.failures.work if route_state.failures else Work(str(step.copy.route))
    size = step.merge.rows.bytes if step.merge else 0
    return Work(str(step.copy.route), table().version() if size >= LARGE_BYTES else None, size)


def smaller(applied: Applied, failures: Failures | None, table: Callable[[], LakeTable]) -> tuple[Applied, int] | None:
    """Return the route's progress without the step that was too large, and a byte limit for its next steps.

    Return None unless the table's version proves that the step did not land. If it had landed, a smaller step would
    take rows back in time.
    """
    if not (failures and failures.may_be_too_large and applied.merging_to) or failures.work.version is None:
        return None
    if table().version() != failures.work.version:
        return None
    return replace(applied, merging_to=None, merging_from=None), failures.work.bytes // _PARTS
