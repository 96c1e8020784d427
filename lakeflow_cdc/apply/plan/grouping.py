"""Decides which steps are taken together, so that a table gets one commit however many routes feed it."""

from collections.abc import Collection, Iterable

from lakeflow_cdc.apply.steps import Removal, Step, Swap
from lakeflow_cdc.model.log.schema_change import SchemaChange
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.state.route_state import RouteStates


def groups_of(steps: Iterable[Step], busy: Collection[TableName], unready: Collection[str]) -> list[list[Step]]:
    """Return a group of the steps that write nothing, and then at most one group for each table.

    The steps that are left out are planned again. `unready` is the result of `unready_owners`.
    """
    without_work, by_table = [], dict[TableName, list[Step]]()
    for step in steps:
        waits = type(step.work) is Swap and step.copy.owner in unready and not step.copy.recopy_history.replaces
        if not step.work:
            without_work.append(step)
        elif step.destination not in busy and not waits:
            by_table.setdefault(step.destination, []).append(step)
    groups = sorted(
        map(_first_group, by_table.values()), key=lambda group: not group[0].merge
    )  # merges first, being quick
    return [without_work, *groups] if without_work else groups


def unready_owners(route_states: RouteStates) -> set[str]:
    """Return the owners whose target must first replace an older table. Only that table's route may do the swap."""
    return {
        route_state.copy.owner
        for route_state in route_states.values()
        if route_state.copy and route_state.is_staged and route_state.copy.recopy_history.replaces
        if route_state.is_leaving or not route_state.is_gone_from_source
    }


def _first_group(steps: list[Step]) -> list[Step]:
    """Return those of one table's steps that go first, and that can share a commit."""
    # A step that a crash cut short comes first, and next a step that lets other routes' changes join one MERGE. Old
    # rows leave before new rows come, since they may be the same rows under another name.
    first = min(
        steps, key=lambda step: (not step.before.merging_to, bool(step.merge), not isinstance(step.work, Removal))
    )
    if isinstance(first.work, SchemaChange):
        return [first]
    return [step for step in steps if _kind(step) == _kind(first)]


def _kind(step: Step) -> object:
    return type(step.work), step.stored_copy.owner, bool(step.before.merging_to), step.before.merging_from
