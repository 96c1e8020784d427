"""Decides who may write a target. These are pure functions: `TargetAssigner` gathers the values that they take."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from lakeflow_cdc.lake.ownership import require_free_owner
from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.names import Route
from lakeflow_cdc.model.rules.masks import possible_renames
from lakeflow_cdc.model.rules.table_rule import TableRule, TargetSpec
from lakeflow_cdc.model.schema.target import key_mismatch, type_mismatch
from lakeflow_cdc.model.state.copy import STAGING_DATABASE, Copy
from lakeflow_cdc.model.state.recopy_policy import START_OVER
from lakeflow_cdc.model.state.route_state import RouteState
from lakeflow_cdc.model.text.yaml_text import scalar


@dataclass(frozen=True)
class TargetInLake:
    """What the lake says about the target."""

    location: str
    owner: str | None = None  # None if there is no table
    # Whether the route's earlier copy is finished and its staging table is gone. That shows a swap whose record was
    # lost, and the history in the target must then stay.
    has_unrecorded_swap: bool = False


@dataclass(frozen=True)
class Sibling:
    """Another route into the same target, which has rows there or will have."""

    copy: Copy
    target_was_created: bool = True  # whether any route has put rows into the table that has the copy's owner
    awaits_recopy: bool = False
    arrangement: str | None = None  # its partitioning and clustering. None if the source no longer has its table.


@dataclass(frozen=True)
class Candidate:
    """A new copy that asks for its target, with what the pipeline file and the control tables say about its route."""

    copy: Copy  # its spec has the rule and the derived columns, and nothing about the target yet
    route_state: RouteState
    siblings: tuple[Sibling, ...] = ()
    may_be_shared: bool = False  # whether the rules send, or could send, another table to the target
    shares_its_label: bool = False  # whether another route's rows have the same `_cdc_source`
    arrangement: str | None = None  # as in `Sibling`
    rule_origin: str = "Its rules"  # the file and line of the rule that names the target


def decide_target(candidate: Candidate, target: TargetInLake, unused_id: str) -> Copy:
    """Return the copy with its relation to the target, or raise TableError if it must not write there.

    There are three outcomes:

    - The copy *continues* in a target that outlives its copies, and that already has this route's rows.
    - It *joins* the merged target of a sibling.
    - It *creates* the target, which may replace a table of the route's earlier copies. The new target gets `unused_id`
      if it is to outlive its copies.
    """
    copy, route_state = candidate.copy, candidate.route_state
    continued, sharers = _continued_copy(route_state, target), _sharers(candidate, target)
    if host := continued or next((sharer.copy for sharer in sharers), None):
        spec = replace(
            copy.spec, merged=host.spec.merged, target_id=host.owner, target_created_at=host.spec.target_created_at
        )
        _require_compatible(replace(candidate, copy=replace(copy, spec=spec)), continued, sharers)
    else:
        spec = _spec_of_new_target(candidate, target, unused_id)
    purges = bool(target.owner) and _hides_more(route_state, spec.rule)
    if continued and candidate.shares_its_label:
        raise TableError(f"Its rows and another table's have the same `_cdc_source`, {copy.route.label}. {START_OVER}")
    if continued and purges and spec.rule.keeps_history:
        raise TableError(f"The past that its target keeps shows a column that its rules hide now. {START_OVER}")
    if continued and route_state.is_rewriting:
        raise TableError("Its rows in the lake have yet to be rewritten under its rules. Let apply run.")
    if continued:  # The past stays as it is. Once the copy has landed, a rewrite carries out any edit to this key.
        spec = replace(spec, rule=replace(spec.rule, history_from=continued.rule.history_from))
    spec = replace(
        spec,
        label=continued.spec.label if continued else _label(copy.route),
        staged_in=STAGING_DATABASE if spec.rule.where else None,  # staging has the rows that `where` leaves out
        purged_at=copy.began_at if purges else _last_purge(route_state),
    )
    replaces = _replaced_owners(route_state, target, spec)
    history = replace(copy.recopy_history, replaces=replaces, continues=bool(continued), purges=purges)
    return replace(copy, spec=spec, recopy_history=history)


def require_no_unmasked_rename(route_state: RouteState, copy: Copy) -> None:
    """Raise TableError if a new column of the copy may be a hidden column under another name."""
    if not route_state.copy or not route_state.rule:
        return
    before, now = ([column.name for column in schema.columns] for schema in (route_state.copy.schema, copy.schema))
    mask = route_state.rule.mask
    masked = [name for name in before if mask.guards(name)]
    renames = possible_renames(before, masked, now)
    if shown := [name for name in renames if not (mask.hiding(name) or mask.names(name))]:
        gone = ", ".join(name for name in masked if name not in now)
        raise TableError(
            f"Its column {gone}, which a rule hides, is gone, and the new {', '.join(shown)} may hold the same values. "
            f"Name each new one under the rule's `columns`: to show it, as in `include: ['*', {scalar(shown[0])}]`."
        )


def require_no_lost_history(route_states: Iterable[RouteState], target: TargetInLake) -> None:
    """Raise TableError if any of the target's routes has lost its history, and nobody has accepted that.

    A new shard waits too, since the table that it created would be in the way of the restored table.
    """
    if any(state.has_lost_history(target.owner) and not state.may_lose_history for state in route_states):
        raise TableError(
            f"Its table at {target.location} is gone, and with it a past that no copy can bring back. "
            "Restore that table, or run `resume` to start over without its past."
        )


def _continued_copy(route_state: RouteState, target: TargetInLake) -> Copy | None:
    """Return the route's earlier copy, if its rows are in a target that outlives its copies."""
    earlier = route_state.copy
    if not (earlier and earlier.spec.target_id and earlier.owner == target.owner):
        return None
    return earlier if route_state.has_target_rows or target.has_unrecorded_swap else None


def _earlier_owners(route_state: RouteState) -> tuple[str, ...]:
    """Return the owners that mark a table as this route's."""
    return route_state.copy.owners if route_state.copy else ()


def _sharers(candidate: Candidate, target: TargetInLake) -> list[Sibling]:
    """Return the siblings whose rows are in the target, or will be in a target that is yet to be created."""

    def shares(sibling: Sibling) -> bool:
        copy = sibling.copy
        is_coming = target.owner in (None, *copy.owners) or copy.owner in _earlier_owners(candidate.route_state)
        return copy.owner == target.owner or (is_coming and not sibling.target_was_created)

    return [sibling for sibling in candidate.siblings if sibling.copy.spec.target_id and shares(sibling)]


def _spec_of_new_target(candidate: Candidate, target: TargetInLake, unused_id: str) -> TargetSpec:
    """Return the spec of a copy that creates its target. It may replace only the route's earlier table."""
    copy, earlier = candidate.copy, candidate.route_state.copy
    for sibling in candidate.siblings:
        if target.owner in sibling.copy.owners:
            raise _taken_by(sibling)
    require_free_owner(target.location, target.owner, _earlier_owners(candidate.route_state))
    return replace(
        copy.spec,
        merged=candidate.may_be_shared,
        target_id=unused_id if candidate.may_be_shared or copy.rule.keeps_history else None,
        target_created_at=earlier.spec.target_created_at if earlier and target.owner else copy.began_at,
    )


def _require_compatible(candidate: Candidate, continued: Copy | None, sharers: Sequence[Sibling]) -> None:
    """Raise TableError unless the copy's rows can lie in one table with the rows that stay there."""
    if continued and (mismatch := key_mismatch(candidate.copy.landed, continued.landed)):
        raise TableError(f"Its key is not the one that its target keeps rows by: {mismatch}. {START_OVER}")
    for sharer in sharers:
        if not candidate.copy.spec.merged:
            raise _taken_by(sharer)
        if cause := _why_unmergeable(candidate, sharer):
            raise TableError(
                f"{candidate.rule_origin}: it cannot be merged with {sharer.copy.route.label}, because "
                f"{cause}. Make them agree, or give it another `target`."
            )


def _why_unmergeable(candidate: Candidate, sibling: Sibling) -> str | None:
    ours, theirs = candidate.copy, sibling.copy
    differs = ours.landed != theirs.landed  # Most shards are alike, and every pair of them is compared.
    if differs and (mismatch := key_mismatch(ours.landed, theirs.landed)):
        return mismatch
    # The columns of a sibling that awaits a new copy may have been converted too. They are compared when it begins.
    if (
        differs
        and not sibling.awaits_recopy
        and (mismatch := type_mismatch(ours.landed.columns, theirs.landed.columns))
    ):
        return mismatch
    if ours.rule.mode != theirs.rule.mode:
        return f"the modes are {ours.rule.mode} and {theirs.rule.mode}"
    if len({candidate.arrangement, sibling.arrangement} - {None}) > 1:
        return "their rules partition or cluster it differently"
    return None


def _taken_by(sibling: Sibling) -> TableError:
    return TableError(f"Its target holds {sibling.copy.route.label} alone, with no `_cdc_source`. {START_OVER}")


def _hides_more(route_state: RouteState, rule: TableRule) -> bool:
    """Return whether the rule hides something that the route's rows in the target show."""
    if not (earlier := route_state.copy):
        return False
    # A target that keeps history keeps its rows whatever `where` becomes.
    filters = rule.where not in (None, earlier.rule.where) and not rule.keeps_history
    is_pending = earlier.recopy_history.purges and route_state.is_staged
    return is_pending or filters or rule.hides_more_than(earlier.rule, earlier.schema)


def _last_purge(route_state: RouteState) -> datetime | None:
    return route_state.copy.spec.purged_at if route_state.copy else None


def _replaced_owners(route_state: RouteState, target: TargetInLake, spec: TargetSpec) -> tuple[str, ...]:
    """Return the owners whose table the copy may replace."""
    if target.owner in (None, spec.target_id):
        return ()
    owners = (owner for owner in _earlier_owners(route_state) if owner != spec.target_id)
    # If the earlier copy is in staging, its swap may be under way, and the target may soon have another of them.
    return tuple(owner for owner in owners if route_state.is_staged or owner == target.owner)


def _label(route: Route) -> str | None:
    """Return a quoted `_cdc_source` if a dot or backtick in the name could give two tables one label, else None."""
    name = route.table.name
    return f"{route.table.source}.{name.quoted}" if set(name.database + name.table) & set(".`") else None
