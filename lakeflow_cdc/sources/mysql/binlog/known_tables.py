"""The definition that each table had at the place in the log that is being read.

With stock settings a table map has no column names or labels, and the catalog tells only how things are now. So a
definition is kept with the positions between which it was read, and serves earlier rows if no DDL lies in between.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, replace

from pydantic import TypeAdapter

from lakeflow_cdc.model.cascades import Cause
from lakeflow_cdc.model.changes import Definitions
from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.position import Position
from lakeflow_cdc.model.tables import Selection, TableName
from lakeflow_cdc.sources.mysql import catalog, fitness
from lakeflow_cdc.sources.mysql.binlog.charsets import Charsets
from lakeflow_cdc.sources.mysql.binlog.history import History
from lakeflow_cdc.sources.mysql.binlog.scanner import Scanner
from lakeflow_cdc.sources.mysql.binlog.statements import Statement
from lakeflow_cdc.sources.mysql.binlog.table_map import Layout, TableMap, read_name
from lakeflow_cdc.sources.mysql.connection import Connect, Connection
from lakeflow_cdc.sources.mysql.definition import MySqlTable
from lakeflow_cdc.sources.mysql.keys import choose_key
from lakeflow_cdc.sources.mysql.logs import log_status
from lakeflow_cdc.sources.protocol import Rules

# What to do with a table's rows: decode them, report why they cannot be, or pass over them.
Mapped = Layout | tuple[TableName, str] | None

_MOST_MAPS = 10_000
_RELIST_SECONDS = 60  # a table can appear, or become readable, with nothing in the log


@dataclass(frozen=True)
class Seen:
    table: MySqlTable
    earliest: Position  # it was read at some moment between these two
    latest: Position
    watched: bool = False  # the actions that cascade into it are being sent

    def encode(self) -> str:
        return _SEEN.dump_json(self, exclude_defaults=True).decode()


_SEEN = TypeAdapter(Seen)


def describe_missing(
    connection: Connection, selection: Selection, known: Mapping[TableName, Seen], named: Iterable[TableName] = ()
) -> dict[TableName, Seen]:
    """The included tables and their ancestors. One that cannot be described is reported where it is needed.

    DDL is logged before the catalog shows it. Describing a table waits for that, but listing them does not, so `named`
    adds those that the log has mentioned.
    """
    earliest = log_status(connection).position
    found: dict[TableName, MySqlTable] = {}
    spellings = {str(name).lower(): name for name in named if name.database not in catalog.SYSTEM_DATABASES}
    names = catalog.list_tables(connection)
    names += [spellings[name] for name in spellings.keys() - {str(name).lower() for name in names}]
    names = [name for name in names if name in selection]
    listed = set(names)
    for name in names:  # which grows
        with suppress(TableError):
            if name not in known:
                found[name] = catalog.describe(connection, name)
            parents = {key.parent for key in (found.get(name) or known[name].table).foreign_keys} - listed
            names += parents
            listed |= parents
    latest = log_status(connection).position
    return {name: Seen(table, earliest, latest) for name, table in found.items()}


class KnownTables:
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
        self._seen = {name: _SEEN.validate_json(text) for name, text in known.items()}
        self._selection, self._rules = selection, rules
        self._connect, self._history, self._charsets = connect, history, charsets
        self._changed: set[TableName] = set()
        self._incomplete_since: Position | None = start
        self._relist_at = 0.0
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
        self._watch(self._incomplete_since)
        self._incomplete_since, self._relist_at = None, time.monotonic() + _RELIST_SECONDS
        self._named.clear()
        self.maps.clear()

    def pass_over(self, statement: Statement, position: Position) -> None:
        """A child's definition names its parent, and a rename changes that too."""
        for name, seen in list(self._seen.items()) if statement.redefined else ():
            names = (name, *(key.parent for key in seen.table.foreign_keys))
            if position >= seen.earliest and any(map(statement.redefines, names)):
                self._forget(name)
        if reach := statement.redefined + statement.reveals:
            self._named |= {TableName(database, table) for database, table in reach if database and table}
            self._incomplete_since = self._incomplete_since or position
            self.maps.clear()

    def news(self, position: Position) -> tuple[dict[TableName, str | None], dict[TableName, Position]]:
        """Since the last call: the definitions that changed, and the tables that came to be watched."""
        self._require_complete(position if time.monotonic() > self._relist_at else None)
        changed, watched, self._changed, self._watched = self._changed, self._watched, set(), {}
        return {name: self._seen[name].encode() if name in self._seen else None for name in changed}, watched

    def is_transactional(self, name: TableName) -> bool:
        return name in self._seen and self._seen[name].table.engine == fitness.TRANSACTIONAL

    def learn(self, described: bytes, position: Position) -> Mapped:
        body = Scanner(described)
        name = read_name(body)
        unknown = self._includes(name) and name not in self._seen and name not in self._looked_for
        self._looked_for.add(name)
        self._require_complete(position if unknown else None)
        mapped: Mapped = None
        if self._includes(name) or name in self._causes:
            try:
                mapped = self._layout(name, TableMap.read(body), position)
            except TableError as error:
                mapped = name, str(error)
        if len(self.maps) >= _MOST_MAPS:
            self.maps.clear()
        self.maps[described] = mapped
        return mapped

    def _layout(self, name: TableName, logged: TableMap, position: Position) -> Layout:
        if logged.has_names and not self._charsets.of_mariadb:  # whose own types look like bytes in the map
            fields = logged.own_fields(self._charsets)
        else:
            if name in self._seen and not logged.fits(self._seen[name].table):  # DDL was kept out of the log
                self._forget(name)
                self._require_complete(position)
            fields = logged.fields_by(self._definition(name, position), self._charsets)
        key: tuple[str, ...] = ()
        if name in self._seen:
            with suppress(TableError):  # the snapshot reports a rule that does not fit
                key = choose_key(self._seen[name].table, self._rules(name).key).names
        return Layout(name, fields, key, self._includes(name), tuple(sorted(self._causes.get(name, ()))))

    def _definition(self, name: TableName, position: Position) -> MySqlTable:
        seen = self._seen.get(name)
        if seen is None:
            raise TableError("Its rows were logged without column names, and the table is gone or may not be read.")
        if position < seen.latest and self._history.is_redefined(name, position, seen.latest):
            raise TableError("The binlog has no column names, and DDL changed the table before capture had read them.")
        return seen.table

    def _watch(self, since: Position) -> None:
        causes: defaultdict[TableName, set[Cause]] = defaultdict(set)
        for name, seen in list(self._seen.items()):
            lineage = [name] if seen.table.foreign_keys and self._includes(name) and self._rules(name).cascades else []
            for member in lineage:  # which grows
                for key in self._seen[member].table.foreign_keys if member in self._seen else ():
                    causes[key.parent].update(key.causes)
                    lineage += [key.parent] if key.parent not in lineage else []
            if seen.watched != (watched := bool(lineage) and all(member in self._seen for member in lineage)):
                self._seen[name] = replace(seen, watched=watched)
                self._changed.add(name)
                self._watched |= {name: since} if watched else {}
        self._causes = dict(causes)

    def _includes(self, name: TableName) -> bool:
        return name in self._selection and name.database not in catalog.SYSTEM_DATABASES

    def _forget(self, name: TableName) -> None:
        del self._seen[name]
        self._changed.add(name)

    def _require_complete(self, doubted_at: Position | None) -> None:
        self._incomplete_since = self._incomplete_since or doubted_at
        if self._incomplete_since:
            with closing(self._connect()) as connection:
                self.complete(connection)
