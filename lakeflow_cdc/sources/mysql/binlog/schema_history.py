"""The definition that each table had at the place in the log that is being read.

With stock settings a table map has no column names or labels, and the catalog tells only how things are now. So a
definition is kept with the positions between which it was read, and serves earlier rows if no DDL lies in between.
Later DDL is applied to it. The result is checked against the catalog when the reader gets to where that was read.
"""

import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace

from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.log.cascades import Cause
from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.model.log.schema_change import SchemaChange
from lakeflow_cdc.model.log.segment import Definitions, Gap
from lakeflow_cdc.model.names import Selection, TableName
from lakeflow_cdc.model.rules.table_rule import TableRule
from lakeflow_cdc.model.schema.source_types import Declared
from lakeflow_cdc.sources.mysql.binlog.log_search import History
from lakeflow_cdc.sources.mysql.binlog.pending import unreadable
from lakeflow_cdc.sources.mysql.binlog.scanner import Scanner
from lakeflow_cdc.sources.mysql.binlog.schema_entries import SchemaEntry, agree, describe_all, describe_missing
from lakeflow_cdc.sources.mysql.binlog.shadow_rows import Growth
from lakeflow_cdc.sources.mysql.binlog.table_errors import cause_for_table
from lakeflow_cdc.sources.mysql.binlog.table_map import Layout, TableMap, declared_types, read_name
from lakeflow_cdc.sources.mysql.binlog.values.charsets import Charsets
from lakeflow_cdc.sources.mysql.checks import table as table_checks
from lakeflow_cdc.sources.mysql.client.connection import Connect, Connection
from lakeflow_cdc.sources.mysql.ddl.effects import Effects, effects_of
from lakeflow_cdc.sources.mysql.ddl.outcome import outcomes
from lakeflow_cdc.sources.mysql.ddl.shadows import in_doubt, originals
from lakeflow_cdc.sources.mysql.ddl.statements import Statement
from lakeflow_cdc.sources.mysql.schema import catalog
from lakeflow_cdc.sources.mysql.schema.definition import MySqlTable
from lakeflow_cdc.sources.mysql.schema.foreign_keys import named_keys, overlooks_generated, with_foreign_keys
from lakeflow_cdc.sources.mysql.schema.server_defaults import ServerDefaults
from lakeflow_cdc.sources.mysql.schema.to_lake import key_names, own_name_refusal
from lakeflow_cdc.sources.protocol import Rules
from lakeflow_cdc.telemetry.failpoints import failpoint

# What to do with a table's rows: decode them, report why they cannot be, or pass over them.
Mapped = Layout | tuple[TableName, str] | None

_SPARE_MAPS = 10_000  # kept beside one for each known table
_RELIST_SECONDS = 60  # a table can appear, or become readable, with nothing in the log
_MISREAD = "Its definition in MySQL is not the one that the DDL in the binlog leads to."
_OVERLOOKED = "Cascades change a column that another is generated from, and an earlier version did not follow that."


class _UnfitError(TableError):
    pass


class SchemaHistory:
    def __init__(
        self,
        start: Position,
        known: Definitions,
        selection: Selection,
        rules: Rules,
        connect: Connect,
        history: History,
        charsets: Charsets,
    ) -> None:
        self._selection, self._rules, self._facts = selection, rules, ServerDefaults(connect)
        self._connect, self._history, self._charsets = connect, history, charsets
        self._seen = {name: SchemaEntry.decode(text) for name, text in known.items()}
        self._described: dict[TableName, SchemaEntry] = {}  # of those that are predicted
        self._misjudged = [name for name, seen in self._seen.items() if overlooks_generated(seen.table)]
        self._changed: set[TableName] = set()
        self._had_strays: set[TableName] = set()  # forgotten since the catalog was last read, which cannot tell it
        self._may_lack_partitions = {name for name, seen in self._seen.items() if not seen.table.partitioning}
        self._incomplete_since: Position | None = start
        self._relist_at = 0.0
        self._seen_at_listing: dict[TableName, SchemaEntry] = {}
        self._looked_for: set[TableName] = set()
        self._named: set[TableName] = set()
        self._watched: dict[TableName, Position] = {}
        self._causes: dict[TableName, set[Cause]] = {}
        self.maps: dict[bytes, Mapped] = {}  # by the table map's bytes

    def complete(self, connection: Connection) -> None:
        assert self._incomplete_since
        found = describe_missing(connection, self._selection, self._seen, self._named)
        self._seen |= found
        self._changed |= found.keys()
        while self._had_strays:
            self._note_strays(self._had_strays.pop())
        # An earlier release stored no partitions.
        lacking = self._may_lack_partitions and self._may_lack_partitions & catalog.list_partitioned(connection)
        unchecked = [name for name, seen in self._seen.items() if seen.predicted or name in lacking]
        if unchecked := [name for name in unchecked if name not in self._described]:
            self._described |= describe_all(connection, unchecked)
        self._may_lack_partitions = set()
        self._watch(self._incomplete_since)
        self._incomplete_since, self._relist_at = None, time.monotonic() + _RELIST_SECONDS
        self._named.clear()
        # Reading a thousand maps again takes half a second, so those that worked stay unless a definition has changed.
        is_unchanged, self._seen_at_listing = self._seen == self._seen_at_listing, dict(self._seen)
        for described in [key for key, mapped in self.maps.items() if not is_unchanged or isinstance(mapped, tuple)]:
            del self.maps[described]

    def is_concerned_by(self, statement: Statement) -> bool:
        for database, table in statement.reach + statement.reveals:
            if database is None or table is None:
                return True
            name = TableName(database, table)
            if name in self._seen or name in self._causes or any(map(self._includes, [name, *originals(name)])):
                return True
        return False

    def included_in(self, statement: Statement) -> tuple[tuple[str, str | None], ...]:
        named = dict.fromkeys(statement.reach + statement.redefined + statement.reveals)
        return tuple(
            (database, table)
            for database, table in named
            if database and (not table or self._includes(TableName(database, table)))
        )

    def follow(self, statement: Statement, position: Position) -> list[SchemaChange | Gap]:
        self._require_complete(None)
        if repartitioned := statement.repartitioned:
            self._settle_partitions(repartitioned, position)
        if misplaced := statement.misplaced:
            self._note_strays(misplaced)
        self._forget_unsettled(statement, position)
        before = {name: seen.table for name, seen in self._seen.items()}
        in_force = {name: table for name, table in before.items() if self._seen[name].latest <= position}
        shadows = {name: shadow for name in in_force if (shadow := self._seen[name].shadow)}
        effects = effects_of(statement, position, in_force, shadows, self._facts)
        self._adopt(effects, position)
        if (reach := statement.redefined + statement.reveals) or repartitioned:
            self._named |= {TableName(database, table) for database, table in reach if database and table}
            self._incomplete_since = self._incomplete_since or position
        self._watch(None)  # a table whose cascades begin here is told so below
        self.maps.clear()
        after = {name: seen.table for name, seen in self._seen.items()}
        return list(outcomes(effects, before, after, position, self._rule_if_included))

    def count(self, growths: Mapping[TableName, Growth]) -> None:
        """What each shadow table has gained."""
        for name, growth in growths.items():
            if (seen := self._seen.get(name)) and (shadow := seen.shadow):
                varied = tuple(sorted({*shadow.varied, *growth.varied}))
                self._keep(name, replace(seen, shadow=replace(shadow, rows=shadow.rows + growth.rows, varied=varied)))
                if varied != shadow.varied:
                    self.maps.clear()

    def audit(self, position: Position) -> list[Gap]:
        """Replace the predictions that can be checked here. A wrong one is a gap just before `position`."""
        self._require_complete(None)
        gaps, just_before = [], Position(position.major, position.minor - 1)
        while self._misjudged:
            name = self._misjudged.pop()
            gaps.append(Gap(just_before, _OVERLOOKED, name.database, name.table, cascades=False))
            if stored := self._seen.get(name):
                self._keep(name, replace(stored, table=with_foreign_keys(stored.table, named_keys(stored.table))))
        for name in [name for name, described in self._described.items() if described.latest <= position]:
            described, seen = self._described.pop(name), self._seen[name]
            right, table = agree(seen, described), replace(described.table, has_strays=seen.table.has_strays)
            shadow = seen.shadow if right else None
            self._keep(name, replace(described, table=table, tracks_cascades=seen.tracks_cascades, shadow=shadow))
            if not right:
                gaps.append(Gap(just_before, _MISREAD, name.database, name.table))
                self._incomplete_since = position
        return gaps

    def news(self, position: Position) -> tuple[dict[TableName, str | None], dict[TableName, Position]]:
        """Since the last call: the definitions that changed, and the tables that came to be watched."""
        self._require_complete(position if time.monotonic() > self._relist_at else None)
        changed, tracks_cascades, self._changed, self._watched = self._changed, self._watched, set(), {}
        return {name: self._seen[name].encode() if name in self._seen else None for name in changed}, tracks_cascades

    def is_transactional(self, name: TableName) -> bool:
        return name in self._seen and self._seen[name].table.engine == table_checks.TRANSACTIONAL

    def learn(self, described: bytes, position: Position) -> Mapped:
        body = Scanner(described)
        name = read_name(body)
        unknown = self._includes(name) and name not in self._seen and name not in self._looked_for
        self._looked_for.add(name)
        self._require_complete(position if unknown else None)
        mapped: Mapped = None
        try:
            if self._includes(name) or name in self._causes:
                failpoint("capture.table_map", table=name)
                mapped = self._layout(name, TableMap.read(body), position)
            elif name in self._seen and self._seen[name].shadow:
                mapped = self._shadow_layout(name, TableMap.read(body))
        except _UnfitError as error:  # the next such map is read with the new definition
            return name, str(error)
        except TableError as error:
            mapped = name, str(error)
        except Exception as error:  # which may not come again
            return name, unreadable(position, cause_for_table(error))
        if len(self.maps) >= len(self._seen) + _SPARE_MAPS:
            self.maps.clear()
        self.maps[described] = mapped
        return mapped

    def _settle_partitions(self, name: TableName, position: Position) -> None:
        """Before a statement that changes them. Those that were read while it ran may be from before it or after."""
        seen, described = self._seen.get(name), self._described.get(name)
        if seen and seen.earliest <= position < seen.latest:
            self._keep(name, replace(seen, table=replace(seen.table, partitioning=None), predicted=True))
        if seen and described and described.earliest <= position:
            del self._described[name]
            if seen.latest <= position and not seen.table.partitioning:
                found = described.table.partitioning if described.latest <= position else None
                self._keep(name, replace(seen, table=replace(seen.table, partitioning=found), predicted=True))

    def _note_strays(self, name: TableName) -> None:
        if seen := self._seen.get(name):
            self._keep(name, replace(seen, table=replace(seen.table, has_strays=True)))

    def _forget_unsettled(self, statement: Statement, position: Position) -> None:
        """What was read while the statement ran may be from before it or after. A child's names its parent."""
        for known in (self._described, self._seen):
            for name, seen in list(known.items()):
                names = (name, *(key.parent for key in seen.table.foreign_keys))
                unsettled = seen.earliest <= position and (position < seen.latest or known is self._described)
                if unsettled and any(map(statement.redefines, names)):
                    self._forget(name) if known is self._seen else known.pop(name)

    def _adopt(self, effects: Effects, position: Position) -> None:
        for name in [name for name, seen in self._seen.items() if seen.latest <= position]:
            if name not in effects.tables:
                self._forget(name)
        for name, table in effects.tables.items():
            seen, shadow = self._seen.get(name), effects.shadows.get(name)
            if seen is None or seen.table != table or seen.latest > position or name in effects.deleted:
                has_deleted = name in effects.deleted or bool(seen and seen.has_deleted)
                self._keep(
                    name,
                    SchemaEntry(
                        table, position, position, bool(seen and seen.tracks_cascades), True, shadow, has_deleted
                    ),
                )
            elif seen.shadow != shadow:
                self._keep(name, replace(seen, shadow=shadow))

    def _layout(self, name: TableName, logged: TableMap, position: Position) -> Layout:
        seen = self._seen.get(name)
        if seen and seen.latest <= position and not logged.fits(seen.table, self._charsets):
            self._forget(name)  # DDL was kept out of the log, or was misread
            self._require_complete(position)
            raise _UnfitError(_MISREAD)
        if logged.has_names and not self._charsets.of_mariadb:  # whose own types look like bytes in the map
            fields = logged.own_fields(self._charsets)
        else:
            fields = logged.fields_by(self._definition(name, position), self._charsets)
        table = self._seen[name].table if name in self._seen else None
        key = key_names(table, self._rules(name)) if table else ()
        declared = Declared(key, declared_types(fields, table), table.generated if table else ())
        causes = tuple(sorted(self._causes.get(name, ())))
        refusal = own_name_refusal(field.column.name for field in fields) if self._includes(name) else None
        return Layout(name, fields, key, self._includes(name) and not refusal, causes, False, declared, refusal)

    def _shadow_layout(self, name: TableName, logged: TableMap) -> Layout:
        """It names only the columns that the tool is not yet known to fill."""
        seen, fields = self._seen[name], logged.fields
        if seen.shadow and (doubted := in_doubt(seen.shadow, seen.table)):
            pairs = zip(logged.fields_by(seen.table, self._charsets), fields, strict=True)
            fields = tuple(named if named.column.name in doubted else bare for named, bare in pairs)
        return Layout(name, fields, included=False, counted=True)

    def _definition(self, name: TableName, position: Position) -> MySqlTable:
        seen = self._seen.get(name)
        if seen is None:
            raise TableError("Its rows were logged without column names, and the table is gone or may not be read.")
        if position < seen.latest and self._history.is_redefined(name, position, seen.latest):
            raise TableError("The binlog has no column names, and DDL changed the table before capture had read them.")
        return seen.table

    def _watch(self, since: Position | None) -> None:
        causes: defaultdict[TableName, set[Cause]] = defaultdict(set)
        for name, seen in list(self._seen.items()):
            lineage = [name] if seen.table.foreign_keys and self._includes(name) and self._rules(name).cascades else []
            for member in lineage:  # which grows
                for key in self._seen[member].table.foreign_keys if member in self._seen else ():
                    causes[key.parent].update(key.causes)
                    lineage += [key.parent] if key.parent not in lineage else []
            if seen.tracks_cascades != (
                tracks_cascades := bool(lineage) and all(member in self._seen for member in lineage)
            ):
                self._keep(name, replace(seen, tracks_cascades=tracks_cascades))
                self._watched |= {name: since} if tracks_cascades and since else {}
        self._causes = dict(causes)

    def _includes(self, name: TableName) -> bool:
        return name in self._selection and name.database not in catalog.SYSTEM_DATABASES

    def _rule_if_included(self, name: TableName) -> TableRule | None:
        return self._rules(name) if self._includes(name) else None

    def _keep(self, name: TableName, seen: SchemaEntry) -> None:
        self._seen[name] = seen
        self._changed.add(name)

    def _forget(self, name: TableName) -> None:
        if self._seen.pop(name).table.has_strays:
            self._had_strays.add(name)
        self._described.pop(name, None)
        self._changed.add(name)

    def _require_complete(self, doubted_at: Position | None) -> None:
        self._incomplete_since = self._incomplete_since or doubted_at
        if self._incomplete_since:
            with closing(self._connect()) as connection:
                self.complete(connection)
