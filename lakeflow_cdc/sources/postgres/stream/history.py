"""Follows the tables' definitions along the stream.

The catalog shows only the present, and the stream may be far behind it. So a difference is first only *due*. It takes
effect before the first transaction that shows it, or else once the stream has reached the reading that found it.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary, WeakSet

from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.log.derivations import Derivation
from lakeflow_cdc.model.log.position import Epoch, Position
from lakeflow_cdc.model.log.schema_change import SchemaChange
from lakeflow_cdc.model.log.segment import Definitions, Gap
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.sources.postgres.config.keys import PostgresConfig
from lakeflow_cdc.sources.postgres.position.lsn import boundary, lsn_of, position_at
from lakeflow_cdc.sources.postgres.schema.catalog import Described, exactly_excluded
from lakeflow_cdc.sources.postgres.schema.comparison import (
    Recopy,
    find_recopy,
    has_same_columns,
    landed_shape,
    needs_wait,
    with_labels_of,
)
from lakeflow_cdc.sources.postgres.schema.definition import FULL, PgTable
from lakeflow_cdc.sources.postgres.schema.eligibility import find_obstacle
from lakeflow_cdc.sources.postgres.stream.arrivals import Arrivals
from lakeflow_cdc.sources.postgres.stream.batch import Layout, Relation
from lakeflow_cdc.sources.postgres.stream.entries import Entry
from lakeflow_cdc.sources.postgres.stream.lineage import Lineage
from lakeflow_cdc.sources.postgres.stream.matching import ColumnNumbers, has_columns_of, match_columns
from lakeflow_cdc.sources.postgres.stream.schema_changes import key_numbers, layout_of, schema_change
from lakeflow_cdc.sources.postgres.stream.watch import CatalogWatch
from lakeflow_cdc.sources.protocol import Rules

_ARRIVED = "Capture follows it only from here on, so the stream lacks its earlier changes."
_UNMATCHED = "Its columns changed in such a way that the stream does not tell which are which."


@dataclass(frozen=True)
class _Due:
    """A difference between a table's entry and the catalog. With no `recopy`, the lake follows it in place."""

    lsn: int
    recopy: Recopy | None = None


@dataclass
class News:
    """What the next segment must carry besides rows."""

    definitions: dict[TableName, str | None] = field(default_factory=dict)
    gaps: dict[TableName, Gap] = field(default_factory=dict)
    schema_changes: list[SchemaChange] = field(default_factory=list)
    derivations: list[Derivation] = field(default_factory=list)


class SchemaHistory:
    """Says which table and columns each message is of. A table whose changes are sent is *carried*."""

    def __init__(
        self,
        config: PostgresConfig,
        rules: Rules,
        epoch: Epoch | None,
        known: Definitions,
        watch: CatalogWatch,
        lineage: Lineage,
    ) -> None:
        self._config, self._rules, self._epoch, self._watch = config, rules, epoch, watch
        self._entries = {name: Entry.decode(text) for name, text in known.items()}
        self._lineage, excluded = lineage, exactly_excluded(config.selection)
        # The entries that no reading has been compared with. That of an excluded table stays even once its name is
        # gone, since its OID may turn up under another.
        self._unread = {name for name, entry in self._entries.items() if entry.is_carried or name not in excluded}
        self._current: dict[TableName, Described] = {}
        self._missing_values: dict[int, dict[int, str | None]] = {}  # by OID, as first read: a rewrite erases them
        self._due: dict[TableName, _Due] = {}
        self._arrivals = Arrivals(watch)
        self._created: set[TableName] = set()  # the arriving tables whose names were not in use
        self._names: dict[int, TableName] | None = None  # of the carried tables, by the OIDs in the stream
        self._matched = WeakKeyDictionary[Relation, ColumnNumbers]()
        self._strangers = WeakSet[Relation]()
        self._read_lsn, self._news = 0, News()

    @property
    def unsettled(self) -> list[TableName]:
        """The tables for which the catalog shows something that has not been sent."""
        return [*self._due, *self._arrivals.names]

    def take_news(self) -> News:
        news, self._news = self._news, News()
        return news

    def read_catalog(self, lsn: int) -> None:
        """Compare the catalog with the entries, while the stream is at that LSN."""
        reading = self._watch.read()
        repeated = {name: recopy for name in self._unread if (recopy := self._entries[name].recopy)}
        self._due |= {name: _Due(reading.lsn, recopy) for name, recopy in repeated.items()}
        changed, self._unread, self._read_lsn = {**dict.fromkeys(self._unread), **reading.changed}, set(), reading.lsn
        if tables := [found.table for found in reading.changed.values() if found]:
            known = (entry.table for entry in self._entries.values())
            self._news.derivations += self._lineage.derivations(tables, known, position_at(reading.lsn, self._epoch))
        for name, described in changed.items():
            before, self._names = self._current.pop(name, None), None
            if described:
                self._current[name], oid = described, described.table.oid
                self._missing_values[oid] = {**described.missing_values, **self._missing_values.get(oid, {})}
            if name in self._entries and self._entries[name].is_carried and name in self._config.selection:
                self._compare(name, before.table if before else None, lsn)
            else:
                self._await(name, self._entries[name].table if name in self._arrivals else None)
        for name, outline in reading.excluded.items():
            self._store(name, Entry(outline))

    def carried(self, name: TableName) -> PgTable:
        return self._entries[name].table

    def table_of(self, oid: int) -> PgTable | None:
        """Return the definition of the carried table whose changes come under that OID."""
        if self._names is None:
            carried = {name: entry.table for name, entry in self._entries.items() if entry.is_carried}
            newest = {oid: name for name, table in carried.items() for oid in self._newest(table).streamed_oids}
            self._names = newest | {oid: name for name, table in carried.items() for oid in table.streamed_oids}
        return self._entries[self._names[oid]].table if oid in self._names else None

    def layout(self, table: PgTable, relation: Relation) -> Layout:
        """Return the layout of a relation for which `due_before` has found nothing. May raise TableError."""
        return layout_of(table, self._matched[relation], self._missing_values.get(table.oid, {}))

    def due_before(self, subject: Relation | frozenset[int], lsn: int, may_follow: bool) -> set[TableName]:
        """Return the tables to `settle` before that message of the commit at `lsn` can be sent.

        Without `may_follow`, the caller has settled the `followable` tables, so what is due for them is later DDL.
        """
        if not isinstance(subject, Relation):
            tables = {table.name: table for table in map(self.table_of, subject) if table}
            return {name for name, table in tables.items() if not self._can_empty(table, subject)}
        if not (table := self.table_of(subject.oid)):
            return self._former_roots_of(subject)
        due = self._due.get(table.name)
        if due and due.recopy and (due.recopy.is_immediate or not self._precedes_recopy(table, subject, lsn)):
            return {table.name}
        if subject not in self._matched and (reason := self._match(table, subject, lsn)):
            return {self.give_up(table.name, reason)}
        is_newer = due and not due.recopy and not has_columns_of(table, subject, self._matched[subject])
        return {table.name} if is_newer and (may_follow or not table.key) else set()

    def due_at(self, reached: int, hastens: bool) -> set[TableName]:
        """Return the tables to `settle` once the stream is at that LSN. `hastens` adds the immediate recopies."""
        return {
            name
            for name, due in self._due.items()
            if due.lsn <= reached or (hastens and due.recopy and due.recopy.is_immediate)
        }

    def arriving_at(self, reached: int) -> dict[TableName, bool]:
        """Return the tables to `carry` once the stream is at that LSN, each with whether it has waited."""
        return self._arrivals.ready(reached)

    def followable(self) -> set[TableName]:
        """Return the tables whose schema change may be sent before its DDL. With no key, a copy may lie in between."""
        return {name for name, due in self._due.items() if not due.recopy and self._entries[name].table.key}

    def give_up(self, name: TableName, reason: str) -> TableName:
        """Make a new copy of the table due at once, and return its name."""
        recopy = due.recopy if (due := self._due.get(name)) else None
        self._due[name] = _Due(self._read_lsn, replace(recopy or Recopy(reason), is_immediate=True))
        return name

    def settle(self, names: Iterable[TableName], at: Position, since: int | None = None) -> None:
        """Let what is due for the tables take effect, as a schema change or as a gap at that position.

        A schema change needs a group of its own, which ends at the LSN `since`. With none, it too becomes a gap.
        """
        for name in sorted(self._due.keys() & set(names)):  # a fault in earlier rows may have settled one
            due, entry = self._due.pop(name), self._entries[name]
            recopy = due.recopy or (None if since else Recopy("DDL changed it within a transaction."))
            if not recopy:
                table, missing = self._current[name].table, self._missing_values[entry.table.oid]
                try:
                    self._watch.require_known_currency(table)
                    self._news.schema_changes.append(schema_change(entry.table, table, missing, self._rules(name), at))
                    self._store(name, replace(_advanced(entry, table, due.lsn, lsn_of(at)), since=since))
                    continue
                except TableError as error:
                    recopy = Recopy(str(error))
            self._news.gaps[name] = Gap(at, recopy.reason, name.database, name.table, recopy.kind)
            if lsn_of(at) < boundary(due.lsn):
                self._due[name] = _Due(due.lsn, replace(recopy, is_immediate=False))
            self._await(name, entry.table)

    def carry(self, names: Iterable[TableName], at: Position, since: int) -> None:
        """Send the tables' changes from `since` on. A gap at the position before that voids any earlier copy."""
        for name in names:
            described = self._current[name]
            self._arrivals.forget(name)
            self._missing_values[described.table.oid] = dict(described.missing_values)
            self._store(name, Entry(described.table, since))
            is_creation = name in self._created and self._watch.is_empty(described.table)
            self._created.discard(name)
            self._news.gaps.setdefault(name, Gap(at, _ARRIVED, name.database, name.table, is_creation=is_creation))

    def _compare(self, name: TableName, before: PgTable | None, lsn: int) -> None:
        """Find what is due for a carried table. `before` is what the last reading showed."""
        entry, table = self._entries[name], self._current[name].table if name in self._current else None
        earlier_due, rule = self._due.pop(name, None), self._rules(name)
        is_news = not (earlier_due and before and table and has_same_columns(before, table))
        read_lsn = earlier_due.lsn if earlier_due and not is_news else self._read_lsn
        recopy = find_recopy(entry.table, table) or find_recopy(entry.oldest_at(lsn), table)
        if table and not recopy and key_numbers(entry.table, rule) not in (None, key_numbers(table, rule)):
            recopy = Recopy("It no longer fits the `key` of its rule.", is_immediate=True)
        if recopy or not table or landed_shape(entry.table) != landed_shape(table):
            self._due[name] = _Due(read_lsn, recopy)
            if table and not recopy:  # A row from before that DDL may have a label that is new too.
                self._store(name, replace(entry, table=with_labels_of(entry.table, table)))
        elif table != entry.table:
            self._store(name, _advanced(entry, table, self._read_lsn, lsn))

    def _await(self, name: TableName, before: PgTable | None) -> None:
        """Stop carrying the table, and expect it anew if it can be carried. The stream has been fit for `before`."""
        table = self._current[name].table if name in self._current else None
        is_expected, due = name in self._arrivals, self._due.get(name)
        if name not in self._entries:
            self._created.add(name)
        kept = table or (self._entries[name].table if due else None)
        self._store(name, Entry(kept, recopy=due.recopy if due else None) if kept else None)
        if not table or not table.membership.token or find_obstacle(table, self._config):
            self._arrivals.forget(name)
            self._created -= set() if table else {name}
        elif not (is_expected and before and has_same_columns(before, table)):
            self._arrivals.expect(name, self._read_lsn, waits=not before or needs_wait(before, table))

    def _store(self, name: TableName, entry: Entry | None) -> None:
        if entry != (earlier := self._entries.pop(name, None)):
            self._news.definitions[name], self._names = entry.encode() if entry else None, None
        if earlier and not (entry and entry.table.oid == earlier.table.oid):
            self._missing_values.pop(earlier.table.oid, None)
        if entry:
            self._entries[name] = entry

    def _newest(self, table: PgTable) -> PgTable:
        current = self._current.get(table.name)
        return current.table if current and current.table.oid == table.oid else table

    def _match(self, table: PgTable, relation: Relation, lsn: int) -> str | None:
        """Find the relation's columns, or return why its rows cannot be sent."""
        definitions = [self._entries[table.name].oldest_at(lsn), table, self._newest(table)]
        if (numbers := match_columns(relation, definitions)) is None:
            return _UNMATCHED
        identity = {number for number, column in zip(numbers, relation.columns, strict=True) if column.is_identity}
        key = key_numbers(table, self._rules(table.name))
        if relation.identity != FULL and (not identity or identity != (set(table.key) if key is None else key)):
            return "For a time, its replica identity was not its key."
        self._matched[relation] = numbers
        return None

    def _precedes_recopy(self, table: PgTable, relation: Relation, lsn: int) -> bool:
        """Return whether the relation shows the table as it was before the DDL that is to cost it a new copy."""
        if relation.name != (table.leaves[relation.oid].name if relation.oid in table.leaves else table.name):
            return False
        if relation in self._matched:
            return True
        numbers = match_columns(relation, [self._entries[table.name].oldest_at(lsn), table])
        return numbers is not None and has_columns_of(table, relation, numbers)

    def _can_empty(self, table: PgTable, truncated: frozenset[int]) -> bool:
        if not truncated >= self._newest(table).streamed_oids:
            self.give_up(table.name, "Only some of its partitions were truncated.")
        return not ((due := self._due.get(table.name)) and due.recopy)

    def _former_roots_of(self, relation: Relation) -> set[TableName]:
        """Return the tables of which the relation may have been a partition, between two readings of the catalog.

        A chunk may have its rows, and nothing else would take them out of the lake.
        """
        if relation in self._strangers:
            return set()
        self._strangers.add(relation)
        columns = {(column.name, column.type_id) for column in relation.columns}
        roots = [
            name
            for name, entry in self._entries.items()
            if entry.is_carried and entry.table.is_partitioned
            if columns == {(column.name, column.type_id) for column in entry.table.columns}
        ]
        if roots and self._watch.has_relation(relation.oid):
            # A partition that the definition has never had is newer than those that it has.
            roots = [name for name in roots if relation.oid > max(self.carried(name).streamed_oids, default=0)]
            roots = roots if roots and self._watch.seems_detached(relation.oid) else []
        return {self.give_up(name, f"{relation.name} may have been its partition for a time.") for name in roots}


def _advanced(entry: Entry, table: PgTable, read_lsn: int, lsn: int) -> Entry:
    """Return the entry with a definition that was read before `read_lsn`, while the stream is at `lsn`."""
    if not has_same_columns(entry.table, table):
        return Entry(table, entry.since, entry.oldest_at(lsn), read_lsn)
    return replace(entry, table=table) if lsn < entry.until else Entry(table, entry.since)
