"""Records the edits to rules that apply is to carry out on a target's rows. The source is not asked for anything."""

import uuid
from collections.abc import Mapping
from datetime import UTC, datetime
from itertools import combinations

from lakeflow_cdc.context import Context
from lakeflow_cdc.lake.ownership import require_fit
from lakeflow_cdc.model.error_policy import blame, cause_of, remedy_for
from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.names import Route, TableName
from lakeflow_cdc.model.schema.target import type_mismatch
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.model.state.recopy_policy import is_rewritable
from lakeflow_cdc.model.state.rewrite_policy import CANNOT_REWRITE, with_kept_hidden, with_rewrite
from lakeflow_cdc.model.state.route_state import RouteState
from lakeflow_cdc.rules.routing import layout_of
from lakeflow_cdc.rules.validation import target_spec_of
from lakeflow_cdc.snapshot.begin.target_assignment import TargetAssigner
from lakeflow_cdc.telemetry.failpoints import failpoint
from lakeflow_cdc.telemetry.logs import log, warn_of_stop

_IF_NOT_LANDED = "If the column is new in the source, take the edit back until the column has landed."


def begin_rewrites(context: Context, assigner: TargetAssigner) -> set[Route]:
    """Record each rewrite that is called for, or its refusal. Return the routes that must not begin a copy now."""
    states = assigner.route_states
    edited = {route for route in states if needs_rewrite(assigner, route)}
    revised, reasons = dict[Route, Copy](), dict[Route, str]()
    for route in sorted(edited):
        try:
            failpoint("snapshot.rewrite", table=route)
            revised[route] = rewritten_copy(assigner, route)
            _drop_staging(context, assigner, revised[route])
        except Exception as error:
            if blame(error) != "table":
                raise
            cause = context.config.redacted(cause_of(error))
            reasons[route] = str(error) if isinstance(error, TableError) else f"{cause} {remedy_for(cause)}"
            if isinstance(error, TableError) and "UNRESOLVED_COLUMN" in str(error):
                reasons[route] += f" {_IF_NOT_LANDED}"
            revised.pop(route, None)
    for target in {route.target for route, copy in revised.items() if copy.spec.merged}:
        if reason := _why_unmergeable(target, states, revised):
            reasons |= {route: reason for route in revised if route.target == target}
    refusals = {route: f"{CANNOT_REWRITE} {reason}" for route, reason in reasons.items()}
    # A rule that was put back lifts the refusal, which would otherwise lead to a new copy.
    lifted = {route: "" for route, state in states.items() if route not in edited and _is_refused(state)}
    refused = [(route, reason) for route, reason in (refusals | lifted).items() if reason != states[route].refused]
    context.control.copies.record(revised=[revised[route] for route in sorted(edited - {*reasons})], refused=refused)
    for route, reason in refused:
        if reason:
            warn_of_stop(route, reason)
    for route in sorted(edited - {*reasons}):
        log.info("%s needs no new copy: apply rewrites its rows. %s", route, states[route].rule_change)
    return edited | {route for route in lifted if not states[route].rule_change}


def needs_rewrite(assigner: TargetAssigner, route: Route) -> bool:
    """Return whether the route's rule has been edited in a way that a rewrite of its target carries out."""
    state = assigner.route_state(route)
    case = state.recopy_case() if state.rule_change else None
    return bool(case and is_rewritable(case) and not assigner.has_lost_its_target(route))


def rewritten_copy(assigner: TargetAssigner, route: Route) -> Copy:
    """Return the route's copy under its edited rule, or raise TableError if that does not fit. Nothing is written."""
    config, state = assigner.config, assigner.route_state(route)
    assert state.copy
    assert state.rule
    edited = target_spec_of(config, route, state.rule, state.copy.schema, assigner.lake.session)
    copy = with_rewrite(state.copy, edited, state.is_rewriting, uuid.uuid4().hex[:12], datetime.now(UTC))
    require_fit(copy, layout_of(config, route), assigner.lake.table(route.target))
    return copy


def _is_refused(route_state: RouteState) -> bool:
    return (route_state.refused or "").startswith(CANNOT_REWRITE)


def _why_unmergeable(
    target: TableName, states: Mapping[Route, RouteState], revised: Mapping[Route, Copy]
) -> str | None:
    """Return why the shards that have rows in the target could not share its columns after these edits."""
    shards = (
        revised.get(route) or state.copy
        for route, state in states.items()
        if route.target == target and state.has_target_rows and not state.is_leaving
    )
    unlike = {copy.landed.columns: copy for copy in map(with_kept_hidden, filter(None, shards))}
    for ours, theirs in combinations(unlike.values(), 2):
        if mismatch := type_mismatch(ours.landed.columns, theirs.landed.columns):
            return f"Of {ours.route.label} and {theirs.route.label}, {mismatch}. Give all shards the same rule."
    return None


def _drop_staging(context: Context, assigner: TargetAssigner, copy: Copy) -> None:
    """Drop the staging tables that may still show what the rule hides now. Any shard in them begins again."""
    earlier = assigner.route_state(copy.route).copy
    if earlier and copy.rule.hides_more_than(earlier.rule, earlier.schema):
        shards = (state.copy for route, state in assigner.route_states.items() if route.target == copy.route.target)
        sharers = (shard for shard in shards if shard and shard.spec.staging_id)
        for staged in {shard.staging: shard for shard in (earlier, *sharers)}.values():
            context.drop_staging(staged, leaving=assigner.route_states)
