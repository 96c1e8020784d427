"""Deals with the tables that the source has lost, and with what a given-up copy leaves in the lake."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from lakeflow_cdc.control.control import Control
from lakeflow_cdc.lake.protocol import Lake
from lakeflow_cdc.model.error_policy import blame, cause_of, remedy_for
from lakeflow_cdc.model.names import Route
from lakeflow_cdc.model.state.progress import Halt
from lakeflow_cdc.model.state.route_state import RouteState, RouteStates
from lakeflow_cdc.sources.protocol import Session, TableSession
from lakeflow_cdc.telemetry.failpoints import failpoint
from lakeflow_cdc.telemetry.logs import log, warn_of_stop


@dataclass(frozen=True)
class LostTables:
    sessions: Mapping[str, Session]
    lake: Lake
    control: Control

    def settle(self, route_states: RouteStates, present: Collection[Route]) -> dict[Route, RouteState]:
        """Return the route states, less those whose rows had been removed and that are now forgotten."""
        kept = {route: one for route, one in route_states.items() if not (one.is_removed and self._tried(route, one))}
        for route in sorted({route for route, one in kept.items() if one.rule and not one.is_leaving} - {*present}):
            self._tried(route, kept[route])
        return kept

    def _tried(self, route: Route, route_state: RouteState) -> bool:
        """Return whether it succeeded. Each look tries again."""
        try:
            failpoint("snapshot.depart", table=route)
            if route_state.is_removed:
                self._forget(route_state)
            else:
                self._settle_absent(route, route_state)
        except Exception as error:
            if blame(error) != "table":
                raise
            log.debug("Cannot settle %s:", route, exc_info=True)
            # Any other has nothing to wait for here, or is still apply's.
            if route_state.awaits_snapshot:
                cause = cause_of(error)
                reason = f"It is gone from the source, and its table cannot be dealt with: {cause} {remedy_for(cause)}"
                warn_of_stop(route, reason)
                self.control.copies.record(refused=[(route, reason)])
            return False
        return True

    def _settle_absent(self, route: Route, route_state: RouteState) -> None:
        """A table that apply still follows is left to it, since the changes before the drop count."""
        copy, halt, target, copies = (
            route_state.copy,
            route_state.halt,
            self.lake.table(route.target),
            self.control.copies,
        )
        drops = bool(route_state.rule and route_state.rule.follows_drop)
        if (
            copy
            and route_state.is_active
            and copy.finished
            and self.lake.table(copy.filled).exists()
            and not route_state.asked
        ):
            return
        if copy is None or not target.exists():
            self.drop_staging(route_state)
            copies.record(forgotten=[route])
        elif (halt and halt.kind == "gone" and not (drops and route_state.has_orphaned_rows)) or (
            route_state.is_active and not route_state.asked
        ):
            return
        elif isinstance(session := self.sessions[route.table.source], TableSession) and session.is_access_denied(
            route.table.name
        ):
            reason = "The source no longer lets this user read it. Grant SELECT on it, or exclude it."
            if reason != route_state.refused and route_state.needs_copy:
                warn_of_stop(route, reason)
                copies.record(refused=[(route, reason)])
        elif drops and target.owner() in copy.owners:
            # Nothing takes this request back, and `_forget` ends it.
            removal = Halt("remove", "It is gone from the source. Its rows leave its target with apply's next batch.")
            copies.record(halted=[(route, self.control.stamped(copy, removal))])
        else:
            self.drop_staging(route_state)
            copies.record(halted=[(route, self.control.stamped(copy, Halt("gone", "It is gone from the source.")))])
            log.info("%s is gone from the source. Its last rows are kept at %s", route, target.place)

    def _forget(self, route_state: RouteState) -> None:
        """Its target goes too if no other route has it. Only this job begins copies, so none can come meanwhile."""
        assert route_state.copy
        route, target = route_state.copy.route, self.lake.table(route_state.copy.route.target)
        self.drop_staging(route_state)
        others = {
            known.copy.owner for other, known in self.control.copies.read().items() if known.copy and other != route
        }
        if target.owner() in set(route_state.copy.owners) - others:
            with self.control.locks.table(route.target):
                target.drop()
        self.control.copies.record(forgotten=[route])
        log.info("%s is gone from the source, and was dropped from the lake", route)

    def drop_staging(self, route_state: RouteState) -> None:
        if route_state.copy and route_state.copy.staging:
            with self.control.locks.table(route_state.copy.staging):
                self.lake.table(route_state.copy.staging).drop()
