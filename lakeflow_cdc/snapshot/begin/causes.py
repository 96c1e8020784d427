"""Finds out whether a route needs a new copy now, and why."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from lakeflow_cdc.context import Context
from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.names import Route, TableName
from lakeflow_cdc.model.rules.masks import Mask
from lakeflow_cdc.model.state.comparison import ADOPTING, is_being_adopted
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.model.state.route_state import RouteState
from lakeflow_cdc.snapshot.begin.target_assignment import TargetAssigner
from lakeflow_cdc.sources.protocol import Session

REMOVED = "Its table in the lake was removed."
_SHARED = "Another table is to share its target."
_SHOWS_GENERATED = "One of its columns is generated from a hidden one, and is to be left out."


@dataclass(frozen=True)
class CauseFinder:
    """Examines the routes during one check of the sources. It writes nothing."""

    context: Context
    sessions: Mapping[str, Session]
    assigner: TargetAssigner
    trusted_targets: set[TableName]  # taken to be in the lake without asking
    cleared_copies: set[str]  # ids of the copies that show no hidden column through a generated one. It adds to them.

    def cause_for(self, route: Route) -> str | None:
        """Return why the route needs a copy now, or None. A reason in the route's own state later overrides this."""
        assigner, route_state = self.assigner, self.assigner.route_state(route)
        if route_state.is_leaving or route_state.is_paused:  # It begins once the old rows are out, or once resumed.
            return None
        if route_state.needs_copy or (route.target not in self.trusted_targets and assigner.has_lost_its_target(route)):
            return REMOVED
        if route_state.recopy_obstacle:
            return None
        if route_state.halt and not is_being_adopted(route_state) and assigner.is_marked_for_adoption(route):
            return ADOPTING  # it stopped when another tool's table took the place of its own
        if self._has_lost_its_staging(route_state):
            return REMOVED
        if route_state.copy and route_state.is_active and self._shows_generated(route_state.copy):
            return _SHOWS_GENERATED
        return _SHARED if assigner.must_share_target(route) or assigner.shares_its_label(route) else None

    def _has_lost_its_staging(self, route_state: RouteState) -> bool:
        copy, control = route_state.copy, self.context.control
        if not copy or not route_state.is_staged or self.context.lake.table(copy.chunk_table).exists():
            return False
        if not control.route_states()[copy.route].is_staged:  # apply has just swapped it into the target
            return False
        # If apply's control table was lost, a finished swap looks like a missing staging table. Apply then asks for
        # a new copy itself, so none is begun here.
        return not (copy.finished and control.apply_tokens.names() and not control.applied.was_found)

    def _shows_generated(self, copy: Copy) -> bool:
        """Return whether a copy that has no record of its generated columns shows a hidden column through one."""
        if copy.schema.generated is not None or copy.rule.mask == Mask() or copy.id in self.cleared_copies:
            return False
        with suppress(TableError):  # apply or the next copy reports it
            schema = self.sessions[copy.table.source].table(copy.table.name).schema
            if copy.rule.for_table(schema).hides_more_than(copy.rule, copy.schema):
                return True
        self.cleared_copies.add(copy.id)
        return False
