"""Turns a query over `database.table` names into one that Spark can run, as the tables are now or at one cut."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

from lakeflow_cdc.context import Context
from lakeflow_cdc.lake.metadata.tables import COMMITS, STATUS, CommitRow, MetadataTables
from lakeflow_cdc.lake.protocol import LakeTable
from lakeflow_cdc.lake.sql.query import SqlQuery
from lakeflow_cdc.model.errors import LakeflowError
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.publish.rejects import ALL_REJECTS, rejects_names, rejects_query
from lakeflow_cdc.publish.unfollowed import Unfollowed, find_unfollowed

METADATA_TABLES = (TableName("", STATUS), TableName("", COMMITS))


class NoCutError(LakeflowError):
    """There is no consistent cut that has all the tables."""


@dataclass(frozen=True)
class PinnedQuery:
    """A query that reads each target at its version in one consistent cut. `rows` are that cut's rows."""

    sql: str
    rows: Mapping[TableName, list[CommitRow]]

    @property
    def complete_through(self) -> datetime | None:
        return min((row.complete_through for rows in self.rows.values() for row in rows), default=None)


@dataclass(frozen=True)
class QueryReader:
    """Resolves the table names in a query."""

    context: Context

    @cached_property
    def unfollowed(self) -> list[Unfollowed]:
        return find_unfollowed(self.context.config, self.context.control.all_route_states())

    @property
    def views(self) -> set[TableName]:
        """The names of the pipeline file's views, and of those that have left it."""
        left = {table.target for table in self.unfollowed if not table.route}
        return {view.name for view in self.context.config.views} | left

    def parse(self, query: str) -> SqlQuery:
        targets = {route.target for route, record in self.context.control.copies.read().items() if record.copy}
        rejects = rejects_names(self.context, targets, query)
        return SqlQuery.parse(query, [*targets, *self.views, *METADATA_TABLES, *rejects])

    def latest(self, query: SqlQuery) -> str:
        """Return SQL that reads each table's current version."""
        for name in query.tables - {ALL_REJECTS}:
            if not self._table(name).exists():
                raise LakeflowError(f"{str(name).lstrip('.')} is not in the lake yet. See `status`.")
        return query.resolved(self._sql_name)

    def pinned(self, query: SqlQuery, as_of: datetime | None = None) -> PinnedQuery:
        """Return the query at the newest consistent cut, or at the newest one at or before `as_of`."""
        if query.names_a_version or query.names_outside_tables:
            raise LakeflowError(
                "A table that is named with a version, a catalog or a path has no position to be read at. "
                "Name each as `database.table`."
            )
        if view := min(self.views & query.tables, default=None):
            raise LakeflowError(f"The view {view} has a position of its own. Name its tables instead.")
        targets = query.tables - {*METADATA_TABLES, ALL_REJECTS}
        cut = self._metadata_tables.latest_cut(targets, self._earliest_usable_time(targets), as_of) if targets else {}
        if cut is None:
            names, when = ", ".join(sorted(map(str, targets))), f" at or before {as_of.isoformat()}" if as_of else ""
            raise NoCutError(
                f"The lake keeps no position{when} at which all of these were live: {names}. See `status`."
            )
        rows = {target: cut[str(target)] for target in targets}

        def sql_name(name: TableName) -> str:
            return self._table(name).as_of(rows[name][0].version) if name in rows else self._sql_name(name)

        return PinnedQuery(query.resolved(sql_name), rows)

    @property
    def _metadata_tables(self) -> MetadataTables:
        return MetadataTables(self.context.config, self.context.lake)

    def _sql_name(self, name: TableName) -> str:
        return rejects_query(self.context) if name == ALL_REJECTS else self._table(name).sql_name

    def _table(self, name: TableName) -> LakeTable:
        return self.context.lake.table(name) if name.database else self._metadata_tables.table(name.table)

    def _earliest_usable_time(self, targets: set[TableName]) -> datetime | None:
        """Return the time before which cuts name purged versions, or versions of an earlier table with that name."""
        copies = (
            record.copy for route, record in self.context.control.copies.read().items() if route.target in targets
        )
        times = [time for copy in copies if copy for time in (copy.spec.target_created_at, copy.spec.purged_at)]
        times += [time for target, time in self.context.control.requests.read().erasures.items() if target in targets]
        return max(filter(None, times), default=None)
