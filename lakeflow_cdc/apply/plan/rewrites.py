"""Plans the steps that bring the rows in a target under an edited rule. They need no message from Kafka."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from lakeflow_cdc.apply.steps import Rewriting, Step, Swap
from lakeflow_cdc.model.names import Route
from lakeflow_cdc.model.state.rewrite_policy import CANNOT_REWRITE, with_kept_hidden
from lakeflow_cdc.model.state.route_state import RouteState, RouteStates


def with_rewrites(
    planned: Iterable[Step], route_states: RouteStates, due: RouteStates, busy: Collection[Route]
) -> list[Step]:
    """Return a step for each route that is `due` and can be rewritten, and the planned steps that need not wait.

    A step that was cut short is finished first, since it may read a version that the rewrite removes. Another shard's
    swap waits, since it would take a column that is yet to be hashed for one that the source has converted.
    """
    rewriting = {route: state for route, state in route_states.items() if state.is_rewriting}
    targets = {route.target for route in rewriting}

    def may_go(step: Step) -> bool:
        if state := rewriting.get(step.copy.route):
            return has_step_to_finish(state)
        return not (type(step.work) is Swap and step.destination in targets)

    ready = (state for route, state in rewriting.items() if route in due and route not in busy)
    steps = (rewriting_step(state) for state in ready if can_be_rewritten(state) and not _must_wait(state))
    return [*steps, *filter(may_go, planned)]


def has_step_to_finish(route_state: RouteState) -> bool:
    """Return whether the route will repeat a step that was cut short. It will not if it is to get a new copy."""
    applied, halt = route_state.applied, route_state.halt
    goes_on = route_state.rule and not route_state.asked and (not halt or halt.kind == "stop")
    return bool(applied and applied.merging_to and goes_on)


def can_be_rewritten(route_state: RouteState) -> bool:
    """Return whether a rewrite is due, and the pipeline file still has the rule that it is for."""
    is_current = bool(route_state.rule) and not route_state.rule_change
    return route_state.is_rewriting and is_current and not has_step_to_finish(route_state)


def rewriting_step(route_state: RouteState) -> Step:
    """Return the route's step. It leaves the route where it is, and as halted as it is."""
    copy, before = route_state.copy, route_state.applied
    assert copy
    assert before
    after = replace(
        before,
        rewritten=copy.spec.rewrites[-1].id,
        mask=copy.rule.mask,
        schema=with_kept_hidden(copy).schema,
        halt=before.halt if route_state.halt else None,
    )
    return Step(copy, before, after, Rewriting())


def _must_wait(route_state: RouteState) -> bool:
    """Return whether the rewrite waits for `resume`. Any other halt is about the changes, and does not hold it up."""
    return route_state.is_paused or bool(route_state.halt and route_state.halt.reason.startswith(CANNOT_REWRITE))
