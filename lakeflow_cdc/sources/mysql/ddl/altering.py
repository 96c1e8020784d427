"""Applies clauses to a table's definition, in the same order of steps as the server."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

from lakeflow_cdc.model.log.schema_change import Origin
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.sources.mysql.checks.table import ENGINES, TRANSACTIONAL
from lakeflow_cdc.sources.mysql.ddl import column_charsets, partitions
from lakeflow_cdc.sources.mysql.ddl.clauses import Clauses, ColumnClause
from lakeflow_cdc.sources.mysql.ddl.context import LoggedQuery, Server
from lakeflow_cdc.sources.mysql.ddl.defaults import value_of_old_rows
from lakeflow_cdc.sources.mysql.ddl.widening import keeps_values, storage
from lakeflow_cdc.sources.mysql.ddl.words import NotUnderstoodError
from lakeflow_cdc.sources.mysql.schema.definition import PRIMARY, Index, MySqlColumn, MySqlTable
from lakeflow_cdc.sources.mysql.schema.foreign_keys import NamedKey, named_keys, with_foreign_keys

_ENGINES = {name.lower(): name for name in ENGINES} | {"innobase": TRANSACTIONAL, "heap": "MEMORY"}
_REPRINTS = "CSV"  # this engine stores values as text. A move between the other engines changes no value.


@dataclass(frozen=True)
class TableEdit:
    """A table's definition after an ALTER, and where each column's values come from."""

    table: MySqlTable
    origins: tuple[Origin, ...]  # one for each column
    loss: str | None = None  # why `origins` do not describe what the rows hold after the ALTER
    reprinted: tuple[str, ...] = ()  # as in `SchemaChange`

    @classmethod
    def none(cls, table: MySqlTable) -> "TableEdit":
        """Return the edit that changes nothing."""
        return cls(table, tuple(Origin(column.name) for column in table.columns))

    @property
    def new_names(self) -> dict[str, str]:
        """The new name of each kept column, by its earlier name in lower case."""
        pairs = zip(self.origins, self.table.columns, strict=True)
        return {origin.column.lower(): column.name for origin, column in pairs if origin.column}


@dataclass(frozen=True)
class _Slot:
    """A column of the altered table, with its earlier definition and the clause that defines it, if any."""

    column: MySqlColumn
    earlier: MySqlColumn | None
    clause: ColumnClause | None = None


def create(name: TableName, clauses: Clauses, query: LoggedQuery, server: Server) -> MySqlTable:
    """Return the definition that CREATE TABLE gives, by altering an empty table."""
    if not (defaults := server.defaults(name.database)):
        raise NotUnderstoodError
    engine = _ENGINES.get(clauses.engine or defaults[1].lower())
    if engine is None:
        raise NotUnderstoodError
    empty = MySqlTable(name, (), (), engine, (), collation=defaults[0])
    return alter(empty, replace(clauses, engine=None), query, server).table


def alter(table: MySqlTable, clauses: Clauses, query: LoggedQuery, server: Server) -> TableEdit:
    """Apply all clauses except those that rename or repartition the table."""
    engine = _ENGINES.get(clauses.engine) if clauses.engine else table.engine
    if engine is None or (engine != table.engine and not {engine, table.engine} <= ENGINES - {_REPRINTS}):
        raise NotUnderstoodError
    collation = column_charsets.chosen_collation(clauses.charset, clauses.collation, table.collation, server)
    slots = _slots(table, clauses, collation, query, server)
    names = {slot.earlier.name.lower(): slot.column.name for slot in slots if slot.earlier}
    indexes = tuple(_indexes(table, clauses, names, {slot.column.name.lower(): slot.column.name for slot in slots}))
    primary = {name for index in indexes if index.name == PRIMARY for name in index.columns}
    slots = [
        replace(slot, column=replace(slot.column, nullable=False)) if slot.column.name in primary else slot
        for slot in slots
    ]
    altered = MySqlTable(table.name, tuple(slot.column for slot in slots), indexes, engine, (), collation=collation)
    altered = replace(
        altered, partitioning=partitions.kept(table, altered, names), has_misplaced_rows=table.has_misplaced_rows
    )
    keys = [*_kept_keys(table, clauses, names), *clauses.foreign_keys] if engine == TRANSACTIONAL else []
    checked = replace(query, strict=query.strict and table.engine == engine == TRANSACTIONAL)
    origins, losses = zip(*(_origin(slot, table, clauses, checked, server) for slot in slots), strict=True)
    lost_rows = clauses.loses_rows and f"{clauses.loses_rows} changed its rows."
    loss, reprinted = lost_rows or next(filter(None, losses), None), _reprinted(slots, {table.engine, engine}, query)
    return TableEdit(with_foreign_keys(altered, keys), origins, loss, reprinted)


def _reprinted(slots: list[_Slot], engines: set[str], query: LoggedQuery) -> tuple[str, ...]:
    """Return the date columns in which an impossible date may read differently after the ALTER.

    Copying the rows stores each date again. Outside strict mode, an impossible date may become zeros.
    """
    pairs = [(slot.earlier, slot.column) for slot in slots if slot.earlier]
    retyped = any(replace(storage(old), labels=()) != replace(storage(new), labels=()) for old, new in pairs)
    may_zero = not query.strict and (retyped or engines != {TRANSACTIONAL})
    dates = ((old, new) for old, new in pairs if old.kind in ("date", "datetime"))
    return tuple(old.name for old, new in dates if may_zero or old.fraction != new.fraction)


def _slots(table: MySqlTable, clauses: Clauses, collation: str, query: LoggedQuery, server: Server) -> list[_Slot]:
    """Return the columns of the altered table, in order.

    Columns that stay keep their order. The new and the moved columns are then inserted, in the statement's order.
    """
    existing = {column.name.lower() for column in table.columns}
    kept = existing - clauses.dropped.keys()
    column_clauses = [
        clause for clause in clauses.columns if not (clause.if_possible and _is_needless(clause, existing, clauses))
    ]
    changed = {clause.replaces: clause for clause in column_clauses if clause.replaces}
    missing = {name for name, if_possible in clauses.dropped.items() if not if_possible} - existing
    if missing or not kept >= changed.keys() | clauses.renamed.keys():
        raise NotUnderstoodError
    settled = partial(
        column_charsets.settled, inherited=collation, query=query, server=server, converts=clauses.converts
    )
    slots = []
    for column in (column for column in table.columns if column.name.lower() in kept):
        if clause := changed.get(column.name.lower()):
            slots.append(_Slot(settled(clause.spec), column, clause))
        else:
            named = replace(column, name=clauses.renamed.get(column.name.lower(), column.name))
            slots.append(
                _Slot(column_charsets.converted(named, collation, server) if clauses.converts else named, column)
            )
    for clause in column_clauses:
        if clause.replaces is None:
            _insert(slots, _Slot(settled(clause.spec), None, clause), clause.after)
        elif clause.after is not None:
            _insert(slots, slots.pop([slot.clause for slot in slots].index(clause)), clause.after)
    has_distinct_names = 0 < len(slots) == len({slot.column.name.lower() for slot in slots})
    changes_a_column_twice = len(changed) < sum(bool(clause.replaces) for clause in column_clauses)
    if not has_distinct_names or changes_a_column_twice:
        raise NotUnderstoodError
    return slots


def _is_needless(clause: ColumnClause, existing: set[str], clauses: Clauses) -> bool:
    """Return whether IF EXISTS or IF NOT EXISTS makes the server skip the clause."""
    name = clause.spec.column.name.lower()
    if name in clauses.dropped or clause.spec.unique or clause.spec.primary:
        raise NotUnderstoodError
    return clause.replaces not in existing if clause.replaces else name in existing


def _insert(slots: list[_Slot], new_slot: _Slot, after: str | None) -> None:
    names = ["", *(slot.column.name.lower() for slot in slots)]
    if after not in (None, *names):
        raise NotUnderstoodError
    slots.insert(len(slots) if after is None else names.index(after), new_slot)


def _origin(
    slot: _Slot, table: MySqlTable, clauses: Clauses, query: LoggedQuery, server: Server
) -> tuple[Origin, str | None]:
    """Return where a column's values come from, and the reason if only a new copy can give them."""
    column, earlier = slot.column, slot.earlier
    if earlier is None:
        assert slot.clause
        try:
            if column.name.lower() not in clauses.new_defaults:
                return Origin(value=value_of_old_rows(column, slot.clause.spec.default, query, server)), None
        except NotUnderstoodError:
            pass
        return Origin(), f"Only MySQL can tell what the rows hold in the new column {column.name}."
    untouched = not slot.clause and replace(column, name=earlier.name) == earlier
    if table.feeds_generated(earlier.name) and column.name.lower() != earlier.name.lower():
        raise NotUnderstoodError
    is_retyped = (storage(column), column.collation) != (storage(earlier), earlier.collation)
    recomputes = table.feeds_generated(earlier.name) and is_retyped
    if untouched or (keeps_values(earlier, column, query, server) and not recomputes):
        return Origin(earlier.name), None
    return Origin(earlier.name), f"ALTER TABLE may have converted the values of {column.name}."


def _indexes(
    table: MySqlTable, clauses: Clauses, new_names: Mapping[str, str], spellings: Mapping[str, str]
) -> Iterator[Index]:
    """Yield the unique indexes of the altered table. Other indexes do not affect any row."""
    named = {index.name.lower() for index in table.indexes}
    # The server names an index after its first column. A doubtful index counts as dropped, which at worst costs a copy.
    unknown = [name for name in (*clauses.dropped_indexes, *clauses.renamed_indexes) if name not in named]
    for index in (index for index in table.indexes if index.unique):
        meant = not index.name and any(name.startswith(str(index.columns[0]).lower()) for name in unknown)
        if not meant and index.name.lower() not in clauses.dropped_indexes:
            # An index on a column that is dropped and added again goes on with the new one.
            names = {**spellings, **new_names}
            yield from _respelt(replace(index, name=clauses.renamed_indexes.get(index.name.lower(), index.name)), names)
    for index in clauses.unique:
        yield from _respelt(index, spellings)


def _respelt(index: Index, names: Mapping[str, str]) -> Iterator[Index]:
    """Yield the index with its columns' new names and without its dropped columns, unless no column remains."""
    pairs = zip(index.columns, index.descending, strict=True)
    if parts := [(name and names[name.lower()], down) for name, down in pairs if not name or name.lower() in names]:
        yield replace(index, columns=tuple(name for name, _ in parts), descending=tuple(down for _, down in parts))


def _kept_keys(table: MySqlTable, clauses: Clauses, new_names: Mapping[str, str]) -> Iterator[NamedKey]:
    """Yield the foreign keys that are not dropped, with their columns' new names."""
    if "" in table.constraint_names and set(clauses.dropped_keys) - set(map(str.lower, table.constraint_names)):
        raise NotUnderstoodError
    for name, key in named_keys(table):
        if name.lower() not in clauses.dropped_keys:
            yield name, replace(key, columns=tuple(new_names.get(column.lower(), column) for column in key.columns))
