"""Works out how a new copy would land, or why it cannot. It changes nothing, so `check` uses it too."""

import uuid
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.lake.ownership import require_fit, require_free
from lakeflow_cdc.lake.protocol import Lake
from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.names import Route, TableName
from lakeflow_cdc.model.rules.masks import possible_renames
from lakeflow_cdc.model.rules.table_rule import TableRule
from lakeflow_cdc.model.schema.target import key_mismatch, type_mismatch
from lakeflow_cdc.model.state.copy import STAGING_DATABASE, Copy
from lakeflow_cdc.model.state.recopy_policy import START_OVER
from lakeflow_cdc.model.state.route_state import RouteState
from lakeflow_cdc.model.text.yaml_text import scalar
from lakeflow_cdc.rules.routing import is_named, layout_of, may_merge, rule_of, target_origin
from lakeflow_cdc.rules.validation import target_spec_of


@dataclass(frozen=True)
class TargetAssigner:
    config: PipelineConfig
    lake: Lake
    routes: Sequence[Route]  # of the tables that the sources have now
    route_states: Mapping[Route, RouteState]  # all, and read before anything in the lake

    @cached_property
    def _admitted(self) -> dict[Route, Copy]:
        return {}

    @cached_property
    def _by_target(self) -> dict[str, list[Route]]:
        # Spark's names ignore case, and so do catalogs and some disks.
        found: dict[str, list[Route]] = {}
        for route in self.routes:
            found.setdefault(str(route.target).casefold(), []).append(route)
        return found

    def route_state(self, route: Route) -> RouteState:
        return self.route_states.get(route) or RouteState(rule_of(self.config, route))

    def in_order(self) -> list[Route]:
        """Those that have landed first, since they decide what the others can join."""
        return sorted(self.routes, key=lambda route: not self.route_state(route).copy)

    def must_share_target(self, route: Route) -> bool:
        """Whether it is a mirror that has its target to itself, and must now share it."""
        copy = self.route_state(route).copy
        return bool(copy and not copy.spec.target_id and self._others(route)) and not self._collision(route)

    def shares_its_label(self, route: Route) -> bool:
        """As `a.b`.`c` and `a`.`b.c` do in a target that was made before such names were quoted."""
        copy = self.route_state(route).copy
        return copy is not None and copy.spec.merged and self._labels[route.target, copy.label] > 1

    @cached_property
    def _labels(self) -> Counter[tuple[TableName, str]]:
        return Counter((route.target, one.copy.label) for route, one in self.route_states.items() if one.copy)

    def has_lost_its_target(self, route: Route) -> bool:
        route_state = self.route_state(route)
        if not route_state.copy or not (target_id := route_state.copy.spec.target_id):
            return bool(route_state.copy) and not route_state.is_staged and not self.lake.table(route.target).exists()
        return target_id in self._founded and self._owner_of(route.target) != target_id

    @cached_property
    def _owner_of(self) -> Callable[[TableName], str | None]:
        """Asks the lake once for all the shards of a target."""
        return cache(lambda target: self.lake.table(target).owner())

    @cached_property
    def _founded(self) -> set[str]:
        return {one.copy.owner for one in self.route_states.values() if one.copy and one.has_target_rows}

    def assign(self, copy: Copy) -> Copy:
        """With its landing, and its relation to the target. Raises TableError."""
        route, route_state, target = copy.route, self.route_state(copy.route), self.lake.table(copy.route.target)
        assert route_state.rule
        if collision := self._collision(route):
            raise TableError(collision)
        _require_no_heir(route_state, copy)
        owner, earlier, fellows = target.owner(), route_state.copy, self._fellows(route)
        if self._awaits_its_past(route, owner):
            raise TableError(
                f"Its table at {target.place} is gone, and with it a past that no copy can bring back. "
                "Restore that table, or run `resume` to start over without its past."
            )
        spec = target_spec_of(
            self.config, route, route_state.rule.for_table(copy.schema), copy.schema, self.lake.session
        )
        own = earlier.owners if earlier else ()
        stays = bool(earlier and earlier.spec.target_id and earlier.owner == owner and self._has_gone_in(route_state))
        # Those whose rows are in the table, or are to be in one that is yet to be made.
        housemates = [
            other
            for other in fellows
            if other.spec.target_id
            and (
                other.owner == owner
                or (other.owner not in self._founded and (owner in (None, *other.owners) or other.owner in own))
            )
        ]
        if first := earlier if stays else next(iter(housemates), None):
            spec = replace(
                spec, merged=first.spec.merged, target_id=first.owner, target_created_at=first.spec.target_created_at
            )
            self._require_compatible(replace(copy, spec=spec), earlier if stays else None, housemates)
        else:
            if holder := next((other for other in fellows if owner in other.owners), None):
                raise TableError(_taken(holder))
            require_free(target, *own)
            merged = bool(self._others(route)) or may_merge(self.config, route)
            target_id = str(uuid.uuid4()) if merged or spec.rule.keeps_history else None
            target_created_at = earlier.spec.target_created_at if earlier and owner else copy.began_at
            spec = replace(spec, merged=merged, target_id=target_id, target_created_at=target_created_at)
        spec = replace(spec, label=earlier.spec.label if earlier and stays else _label(route))
        if stays and self.shares_its_label(route):
            raise TableError(f"Its rows and another table's have the same `_cdc_source`, {route.label}. {START_OVER}")
        purges = bool(earlier and owner) and _hides_more(route_state, spec.rule)
        if purges and stays and spec.rule.keeps_history:
            raise TableError(f"The past that its target keeps shows a column that its rules hide now. {START_OVER}")
        spec = replace(
            spec,
            staged_in=STAGING_DATABASE if spec.rule.where else None,  # which has the rows that it leaves out
            purged_at=copy.began_at if purges else earlier.spec.purged_at if earlier else None,
        )
        # A swap of the earlier copy may be under way.
        replaces = tuple(one for one in own if one != spec.target_id and (route_state.is_staged or one == owner))
        recopy_history = replace(
            copy.recopy_history,
            replaces=replaces if owner not in (None, spec.target_id) else (),
            continues=stays,
            purges=purges,
        )
        copy = replace(copy, spec=spec, recopy_history=recopy_history)
        require_fit(copy, layout_of(self.config, route), target)
        self._admitted[route] = copy
        return copy

    def _awaits_its_past(self, route: Route, owner: str | None) -> bool:
        """Also a new shard waits, since the table that it made would be in the way of the one that is restored."""
        return any(
            one.has_lost_history(owner) and not one.may_lose_history
            for one in map(self.route_state, (route, *self._others(route)))
        )

    def _has_gone_in(self, route_state: RouteState) -> bool:
        """If the record of a swap is lost, the staging table's absence tells of it. The target's past must stay."""
        copy = route_state.copy
        return route_state.has_target_rows or bool(copy and copy.finished and not self.lake.table(copy.filled).exists())

    def _others(self, route: Route) -> list[Route]:
        return [other for other in self._by_target.get(str(route.target).casefold(), ()) if other != route]

    def _collision(self, route: Route) -> str | None:
        if any(view.target.casefold() == str(route.target).casefold() for view in self.config.views):
            return f"A view has its target, {route.target}. Give one of the two another."
        for other in self._others(route):
            if other.target != route.target or not (is_named(self.config, route) and is_named(self.config, other)):
                return (
                    f"It and {other.table} of source {other.table.source} would land on one name. "
                    "Exclude one, give it another `target`, or merge them by naming one `target` for both."
                )
        return None

    def _fellows(self, route: Route) -> list[Copy]:
        """The copies of the other routes into its target, but for those that have no rows there and never will."""
        known = {
            other: one.copy
            for other, one in self.route_states.items()
            if one.copy
            and other.target == route.target
            and (one.has_target_rows or one.copy.recopy_history.replaces or (one.rule and not one.needs_copy))
        }
        return [
            copy for other, copy in (known | self._admitted).items() if other != route and other.target == route.target
        ]

    def _require_compatible(self, copy: Copy, earlier: Copy | None, housemates: Sequence[Copy]) -> None:
        route = copy.route
        if earlier and (mismatch := key_mismatch(copy.landed, earlier.landed)):
            raise TableError(f"Its key is not the one that its target keeps rows by: {mismatch}. {START_OVER}")
        for other in housemates:
            if not copy.spec.merged:
                raise TableError(_taken(other))
            # One that waits for a new copy may have been converted too, and will be compared then.
            settled = other.route in self._admitted or not self.route_state(other.route).needs_copy
            layouts = [layout_of(self.config, one).arrangement for one in (route, other.route) if one in self.routes]
            mismatches = (
                key_mismatch(copy.landed, other.landed),
                settled and type_mismatch(copy.landed.columns, other.landed.columns),
                copy.rule.mode != other.rule.mode and f"the modes are {copy.rule.mode} and {other.rule.mode}",
                len(set(layouts)) > 1 and "their rules partition or cluster it differently",
            )
            for cause in filter(None, mismatches):
                raise TableError(
                    f"{target_origin(self.config, route)}: it cannot be merged with {other.route.label}, because "
                    f"{cause}. Make them agree, or give it another `target`."
                )


def _hides_more(route_state: RouteState, rule: TableRule) -> bool:
    """Than the route's rows in the target do. A past keeps its rows whatever `where` becomes."""
    earlier = route_state.copy
    assert earlier
    filters = rule.where not in (None, earlier.rule.where) and not rule.keeps_history
    is_pending = earlier.recopy_history.purges and route_state.is_staged
    return is_pending or filters or rule.hides_more_than(earlier.rule, earlier.schema)


def _label(route: Route) -> str | None:
    """With a dot in a name, two tables could have one label."""
    name = route.table.name
    return f"{route.table.source}.{name.quoted}" if set(name.database + name.table) & set(".`") else None


def _taken(holder: Copy) -> str:
    return f"Its target holds {holder.route.label} alone, with no `_cdc_source`. {START_OVER}"


def _require_no_heir(route_state: RouteState, copy: Copy) -> None:
    if not route_state.copy or not route_state.rule:
        return
    earlier, now = ([column.name for column in one.schema.columns] for one in (route_state.copy, copy))
    mask = route_state.rule.mask
    masked_columns = [name for name in earlier if mask.guards(name)]
    if shown := [
        name for name in possible_renames(earlier, masked_columns, now) if not (mask.hiding(name) or mask.names(name))
    ]:
        gone = ", ".join(name for name in masked_columns if name not in now)
        raise TableError(
            f"Its column {gone}, which a rule hides, is gone, and the new {', '.join(shown)} may hold the same values. "
            f"Name each new one under the rule's `columns`: to show it, as in `include: ['*', {scalar(shown[0])}]`."
        )
