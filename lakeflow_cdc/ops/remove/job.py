"""`remove`: deletes the tables and views that are no longer followed, are stopped, or were dropped by the source.

The state forgets a table last of all, so that a second run finds whatever a crash has left.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

from lakeflow_cdc.apply.merge.rejected_rows import drop_rejects
from lakeflow_cdc.apply.requests.protocol import Access, Request
from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.context import Context
from lakeflow_cdc.control.rejects import RejectRecords
from lakeflow_cdc.lake.ownership import view_owner
from lakeflow_cdc.model.errors import ConfigError, LakeflowError
from lakeflow_cdc.model.names import Route, TableName
from lakeflow_cdc.model.schema.target import SOURCE
from lakeflow_cdc.model.state.comparison import is_being_adopted
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.model.state.route_queries import is_staging_needed
from lakeflow_cdc.model.state.route_state import RouteStates
from lakeflow_cdc.model.stored import stored
from lakeflow_cdc.model.text.globs import glob_matches
from lakeflow_cdc.model.text.spark_sql import SparkSource, text
from lakeflow_cdc.ops.remove import metadata
from lakeflow_cdc.ops.remove.choice import extent_of, refusal, staying_copies, why_removable
from lakeflow_cdc.ops.remove.results import Extent, Removal, Removed
from lakeflow_cdc.ops.requests import as_snapshot_job, ask_apply
from lakeflow_cdc.ops.resnapshot import named
from lakeflow_cdc.publish.unfollowed import find_unfollowed
from lakeflow_cdc.publish.view_records import ViewRecords
from lakeflow_cdc.telemetry.failpoints import failpoint

SNAPSHOT_LOCK_SECONDS = 1800.0  # The snapshot job gives way between two waves.


@stored("route copy_id")
@dataclass(frozen=True)
class ListedRoute:
    """A route with the copy that it had when it was listed. A later copy is not removed."""

    route: Route
    copy_id: str | None


def remove(config: PipelineConfig, spark: SparkSource, names: Sequence[str], yes: bool) -> Removal:
    context = Context.open(config, spark)
    remover = _Remover(context, context.control.all_route_states())
    routes, views = remover.select(names)
    if not yes:
        return Removal(remover.listed(routes, views), deleted=False)
    listed = (ListedRoute(route, copy.id if (copy := remover.route_states[route].copy) else None) for route in routes)
    return Removal(ask_apply(context, {}, RemoveRequest(tuple(listed), tuple(views))), deleted=True)


@stored("routes views")
@dataclass(frozen=True)
class RemoveRequest(Request[tuple[Removed, ...]]):
    """The request to delete routes and views. Apply checks them again, by the pipeline file that it runs with."""

    kind, result_type = "remove", tuple[Removed, ...]

    routes: tuple[ListedRoute, ...]
    views: tuple[TableName, ...]

    def carry_out(self, apply: Access) -> tuple[Removed, ...]:
        context, targets = apply.context, {listed.route.target for listed in self.routes}
        # Only the snapshot job begins copies, so with its lock no new route can take a target meanwhile.
        with (
            as_snapshot_job(context, SNAPSHOT_LOCK_SECONDS, apply.stop)
            if self.routes
            else nullcontext(True) as has_lock
        ):
            if not has_lock:
                raise LakeflowError("The snapshot job has not ended its wave, so nothing was removed. Try again.")
            with apply.holding(targets, finish_steps=False):
                remover = _Remover(context, context.control.all_route_states())
                routes = remover.still_removable(self.routes)
                removed = remover.listed(routes, self.views)
                remover.delete(apply, dict(zip(routes, removed, strict=False)), self.views)
        return removed


@dataclass(frozen=True)
class _Remover:
    context: Context
    route_states: RouteStates  # also of the routes that have left the pipeline file

    def select(self, names: Sequence[str]) -> tuple[list[Route], list[TableName]]:
        """Return the routes and the views that the names stand for, and that may be removed.

        A name may also stand for a live route, as when a rule has given a table another target. That route stays.
        """
        if not names:
            raise ConfigError("No table was named. Give at least one, as `database.table`.")
        routes, views = set[Route](), set[TableName]()
        for name in names:
            named_routes, named_views = self._named(name)
            free_routes = {route for route in named_routes if why_removable(self.route_states[route])}
            free_views = set(filter(self._is_view_removable, named_views))
            if named_routes and not (free_routes or free_views):
                raise refusal(named_routes[0], self.route_states[named_routes[0]].current.name)
            if not (free_routes or free_views):
                raise refusal(f"The view {named_views[0]}", "in the pipeline file")
            routes, views = routes | free_routes, views | free_views
        return sorted(routes), sorted(views)

    def still_removable(self, listed_routes: Sequence[ListedRoute]) -> list[Route]:
        """Return those of the routes that have not been forgotten since. Raise if the jobs work on one of them."""
        routes = []
        for listed in (listed for listed in listed_routes if listed.route in self.route_states):
            route_state = self.route_states[listed.route]
            if listed.copy_id != (route_state.copy.id if route_state.copy else None):
                raise LakeflowError(f"{listed.route} has begun a new copy meanwhile, so it is not removed.")
            # `delete` first asks for a new copy of a shard, so this is how a crash leaves a stopped one.
            if not (why_removable(route_state) or route_state.asked):
                raise refusal(listed.route, f"{route_state.current.name} in the running apply")
            routes.append(listed.route)
        return routes

    def listed(self, routes: Sequence[Route], views: Sequence[TableName]) -> tuple[Removed, ...]:
        """Return what the removal deletes for each route, and then for each view."""
        rejected = RejectRecords.of(self.context.config).counts()
        of_routes = (self._of_route(route, routes, rejected.get(route, 0)) for route in routes)
        return (*of_routes, *map(self._of_view, views))

    def delete(self, apply: Access, routes: Mapping[Route, Removed], views: Collection[TableName]) -> None:
        control = self.context.control
        copies = {route: copy for route in routes if (copy := self.route_states[route].copy)}
        staying = {route: state for route, state in self.route_states.items() if route not in routes}
        shards = [copy for route, copy in copies.items() if routes[route].deletes == "rows"]
        merged = {copy.route.target for copy in shards}
        dropped = {route.target for route in copies if routes[route].deletes == "table"}
        # After a crash, a shard that has lost its rows must not be live again, even if it returns to the file. And
        # the routes that stay must not take the delete for an outside edit.
        control.requests.record((copy, "resnapshot") for copy in shards)
        control.requests.record(
            (state.copy, "repair") for route, state in staying.items() if state.copy and route.target in merged
        )
        for target in sorted(merged):
            labels = ", ".join(text(copy.label) for copy in shards if copy.route.target == target)
            with apply.writing(target):
                self.context.lake.table(target).delete(f"{SOURCE} IN ({labels})")
        for name in sorted({*dropped, *filter(self._owns_view, views)}):
            with apply.dropping(name):
                self.context.lake.table(name).drop()
        for copy in copies.values():
            self.context.drop_staging(copy, leaving=routes)
            (control.cascades / copy.id).remove()
        drop_rejects(self.context, routes)
        failpoint("remove.deleted")
        targets = {route.target for route in routes}
        metadata.forget_cuts(self.context, targets - {route.target for route in staying})
        metadata.update_status(self.context, {*targets, *views}, staying)
        self._forget(apply, routes, views)

    def _forget(self, apply: Access, routes: Collection[Route], views: Collection[TableName]) -> None:
        control = self.context.control
        for view in views:
            ViewRecords.of(self.context.config).forget(view)
        if not routes:
            return
        control.requests.unpause(routes)
        # A route that a renamed table has superseded would otherwise be back once that table is forgotten.
        superseded = control.copies.read().keys() - self.route_states.keys()
        control.copies.record(forgotten=[*superseded, *routes])
        with apply.between_batches():
            control.applied.read()
            control.applied.update({}, {}, control.copies.read())

    def _named(self, name: str) -> tuple[list[Route], list[TableName]]:
        config = self.context.config
        known = {view.name for view in config.views}
        known |= {table.target for table in find_unfollowed(config, self.route_states) if not table.route}
        if exact := [view for view in known if str(view) == name]:
            return [route for route in self.route_states if route.target in exact], exact
        views = sorted(view for view in known if glob_matches(name, view.database, view.table))
        try:
            return named([name], self.route_states), views
        except ConfigError:
            # A view may have no record in the state, and is then known only by its table's owner.
            database, _, table = name.partition(".")
            is_plain = all(part.isidentifier() for part in (database, table))
            if views or (is_plain and self._owns_view(TableName(database, table))):
                return [], views or [TableName(database, table)]
            raise

    def _is_view_removable(self, name: TableName) -> bool:
        if all(view.name != name for view in self.context.config.views):
            return True
        failures = self.context.control.attempts["views"].failures()  # by the view's name and a digest of its query
        return any(key.rpartition(" ")[0] == str(name) and failure.is_stopped for key, failure in failures.items())

    def _owns_view(self, name: TableName) -> bool:
        return self.context.lake.table(name).owner() == view_owner(self.context.config.first_name)

    def _of_view(self, name: TableName) -> Removed:
        if not self._is_view_removable(name):
            raise refusal(f"The view {name}", "in the pipeline file of the running apply")
        is_in_the_file = any(view.name == name for view in self.context.config.views)
        return Removed(
            target=str(name),
            table=None,
            state="stopped" if is_in_the_file else "unfollowed",
            location=self.context.lake.table(name).display_name,
            deletes="table" if self._owns_view(name) else "nothing",
            is_in_the_file=is_in_the_file,
        )

    def _of_route(self, route: Route, leaving: Collection[Route], rejected: int) -> Removed:
        route_state, table = self.route_states[route], self.context.lake.table(route.target)
        extent: Extent = "nothing"
        # Until its adoption has ended, a target has only another tool's rows.
        if (copy := route_state.copy) and not is_being_adopted(route_state):
            extent = extent_of(copy, table.owner(), staying_copies(copy, self.route_states, leaving))
        return Removed(
            target=str(route.target),
            table=str(route.table),
            state=why_removable(route_state) or "stopped",
            location=table.display_name,
            deletes=extent,
            staging=self._staging_of(copy, leaving) if copy else None,
            is_in_the_file=bool(route_state.rule),
            rejected=rejected,
        )

    def _staging_of(self, copy: Copy, leaving: Collection[Route]) -> str | None:
        if not copy.staging or is_staging_needed(copy, self.route_states, leaving):
            return None
        return table.display_name if (table := self.context.lake.table(copy.staging)).exists() else None
