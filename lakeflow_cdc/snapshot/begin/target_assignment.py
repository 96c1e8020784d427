"""Gathers what target_decision.py needs to assign a copy its target. Nothing is written, so `check` uses this too."""

import uuid
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.control.neighbours import neighbour_owning
from lakeflow_cdc.lake.adoption.mark import adoption_mark
from lakeflow_cdc.lake.ownership import owner_named, require_fit
from lakeflow_cdc.lake.protocol import Lake
from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.names import Route, TableName
from lakeflow_cdc.model.state.comparison import as_adoption, is_being_adopted
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.model.state.route_state import RouteState
from lakeflow_cdc.rules.routing import is_named, layout_of, may_merge, rule_of, target_origin
from lakeflow_cdc.rules.validation import target_spec_of
from lakeflow_cdc.snapshot.begin.target_decision import (
    Candidate,
    Sibling,
    TargetInLake,
    decide_target,
    require_no_lost_history,
    require_no_unmasked_rename,
)


@dataclass(frozen=True)
class TargetAssigner:
    """Assigns targets for one check of the sources. It remembers its assignments, so that new shards share a target."""

    config: PipelineConfig
    lake: Lake
    routes: Sequence[Route]  # of the tables that the sources have now
    route_states: Mapping[Route, RouteState]  # of all routes, and read before anything in the lake

    def assign(self, copy: Copy, supposed_owner: str | None = None) -> Copy:
        """Return the copy with its target spec and its relation to the target, or raise TableError.

        With `supposed_owner`, the answer is the one for a target that has that owner.
        """
        route, route_state, table = copy.route, self.route_state(copy.route), self.lake.table(copy.route.target)
        assert route_state.rule
        if collision := self._collision(route):
            raise TableError(collision)
        require_no_unmasked_rename(route_state, copy)
        target = TargetInLake(table.display_name, supposed_owner or table.owner())
        require_no_lost_history(map(self.route_state, (route, *self._routes_beside(route))), target)
        rule = route_state.rule.for_table(copy.schema)
        spec = target_spec_of(self.config, route, rule, copy.schema, self.lake.session)
        target = replace(target, has_unrecorded_swap=self._has_unrecorded_swap(route_state, target.owner))
        candidate = self._candidate(replace(copy, spec=spec))
        if self._is_to_be_adopted(route_state, target.owner):
            # No rule about this pipeline's earlier tables holds for another tool's, so its place counts as free.
            copy = decide_target(candidate, TargetInLake(target.location), str(uuid.uuid4()))
            copy = as_adoption(copy, route_state, adoption_mark(self.config.first_name))
        else:
            with owner_named(partial(neighbour_owning, self.config, self.lake.session)):
                copy = decide_target(candidate, target, str(uuid.uuid4()))
        require_fit(copy, layout_of(self.config, route), table)
        self._assigned[route] = copy
        return copy

    def route_state(self, route: Route) -> RouteState:
        return self.route_states.get(route) or self._state_of_new(route)

    def in_order(self) -> list[Route]:
        """Return the routes. Those that have a copy come first, since they decide what the others can join."""
        return sorted(self.routes, key=lambda route: not self.route_state(route).copy)

    def must_share_target(self, route: Route) -> bool:
        """Return whether the route is a mirror with a target to itself, which another route is now to share."""
        copy = self.route_state(route).copy
        return bool(copy and not copy.spec.target_id and self._routes_beside(route)) and not self._collision(route)

    def shares_its_label(self, route: Route) -> bool:
        """Return whether another route has the same `_cdc_source`, as `a.b`.`c` and `a`.`b.c` do if it is unquoted."""
        copy = self.route_state(route).copy
        return copy is not None and copy.spec.merged and self._label_counts[route.target, copy.label] > 1

    def has_lost_its_target(self, route: Route) -> bool:
        """Return whether the table that had the route's rows has been removed from the lake."""
        route_state = self.route_state(route)
        if not route_state.copy:
            return False
        if target_id := route_state.copy.spec.target_id:
            return target_id in self._created_targets and self._owner_of(route.target) != target_id
        return not route_state.is_staged and not self.lake.table(route.target).exists()

    def is_marked_for_adoption(self, route: Route) -> bool:
        return self._owner_of(route.target) == adoption_mark(self.config.first_name)

    def _is_to_be_adopted(self, route_state: RouteState, owner: str | None) -> bool:
        """Return whether the target has the mark of `adopt`, or had it when a copy began that did not finish."""
        unfinished = route_state.copy if is_being_adopted(route_state) else None
        return owner in (adoption_mark(self.config.first_name), *(unfinished.owners if unfinished else ()))

    def _has_unrecorded_swap(self, route_state: RouteState, owner: str | None) -> bool:
        """Return whether a finished copy may have left its staging table. The lake is asked only if that matters."""
        copy = route_state.copy
        if not (copy and copy.spec.target_id and copy.owner == owner) or route_state.has_target_rows:
            return False
        if copy.spec.staging_id and copy.rule.keeps_history:  # the staging table may have stayed for another shard
            return copy.finished
        return copy.finished and not self.lake.table(copy.chunk_table).exists()

    def _candidate(self, copy: Copy) -> Candidate:
        route = copy.route
        return Candidate(
            copy,
            self.route_state(route),
            siblings=self._siblings(route),
            may_be_shared=bool(self._routes_beside(route)) or may_merge(self.config, route),
            shares_its_label=self.shares_its_label(route),
            arrangement=self._arrangement(route),
            rule_origin=target_origin(self.config, route),
        )

    def _siblings(self, route: Route) -> tuple[Sibling, ...]:
        """Return the other routes into the target, except those that have no rows there and never will."""
        recorded = {
            sibling: state.copy
            for sibling, state in self.route_states.items()
            if state.copy
            and sibling.target == route.target
            and (state.has_target_rows or state.copy.recopy_history.replaces or (state.rule and not state.needs_copy))
        }
        return tuple(
            Sibling(
                copy,
                target_was_created=copy.owner in self._created_targets,
                awaits_recopy=sibling not in self._assigned and self.route_state(sibling).needs_copy,
                arrangement=self._arrangement(sibling),
            )
            for sibling, copy in (recorded | self._assigned).items()
            if sibling != route and sibling.target == route.target
        )

    def _collision(self, route: Route) -> str | None:
        """Return why the target's name clashes with a view, or with a route that no rule merges with this one."""
        if any(view.target.casefold() == str(route.target).casefold() for view in self.config.views):
            return f"A view has its target, {route.target}. Give one of the two another."
        for rival in self._routes_beside(route):
            if rival.target != route.target or not (is_named(self.config, route) and is_named(self.config, rival)):
                return (
                    f"It and {rival.table} of source {rival.table.source} would land on one name. "
                    "Exclude one, give it another `target`, or merge them by naming one `target` for both."
                )
        return None

    def _routes_beside(self, route: Route) -> list[Route]:
        """Return the other current routes whose target has the same name, in any case."""
        same_name = self._by_target.get(str(route.target).casefold(), ())
        return [sibling for sibling in same_name if sibling != route]

    @cached_property
    def _assigned(self) -> dict[Route, Copy]:
        return {}

    @cached_property
    def _state_of_new(self) -> Callable[[Route], RouteState]:
        """A function that matches a new route's rules once, since each shard asks about all of its siblings."""
        return cache(lambda route: RouteState(rule_of(self.config, route)))

    @cached_property
    def _by_target(self) -> dict[str, list[Route]]:
        # Spark's names ignore case, and so do catalogs and some disks.
        routes: dict[str, list[Route]] = {}
        for route in self.routes:
            routes.setdefault(str(route.target).casefold(), []).append(route)
        return routes

    @cached_property
    def _label_counts(self) -> Counter[tuple[TableName, str]]:
        return Counter((route.target, state.copy.label) for route, state in self.route_states.items() if state.copy)

    @cached_property
    def _created_targets(self) -> set[str]:
        """The owners of the targets that some route has put rows into."""
        return {state.copy.owner for state in self.route_states.values() if state.copy and state.has_target_rows}

    @cached_property
    def _owner_of(self) -> Callable[[TableName], str | None]:
        """A function that asks the lake once for all the shards of a target."""
        return cache(lambda target: self.lake.table(target).owner())

    @cached_property
    def _arrangement(self) -> Callable[[Route], str | None]:
        """A function that gives the partitioning and clustering of a current route, and None for any other."""
        current = set(self.routes)
        return cache(lambda route: layout_of(self.config, route).arrangement if route in current else None)
