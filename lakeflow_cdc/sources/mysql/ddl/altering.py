"""Applies clauses to a definition, in the server's own order of steps."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

from lakeflow_cdc.model.log.schema_change import Origin
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.sources.mysql.checks.table import ENGINES, TRANSACTIONAL
from lakeflow_cdc.sources.mysql.ddl import partitions, texts
from lakeflow_cdc.sources.mysql.ddl.clauses import Clauses, Placed
from lakeflow_cdc.sources.mysql.ddl.context import Query, Server
from lakeflow_cdc.sources.mysql.ddl.defaults import value_of_old_rows
from lakeflow_cdc.sources.mysql.ddl.widening import keeps_values, storage
from lakeflow_cdc.sources.mysql.ddl.words import NotUnderstoodError
from lakeflow_cdc.sources.mysql.schema.definition import PRIMARY, Index, MySqlColumn, MySqlTable
from lakeflow_cdc.sources.mysql.schema.foreign_keys import NamedKey, named_keys, with_foreign_keys

_ENGINES = {name.lower(): name for name in ENGINES} | {"innobase": TRANSACTIONAL, "heap": "MEMORY"}
_REPRINTS = "CSV"  # it keeps values as text. A move between the other engines changes none.


@dataclass(frozen=True)
class Edit:
    table: MySqlTable
    origins: tuple[Origin, ...]  # one for each column
    loss: str | None = None  # why `origins` do not tell what the rows hold now
    reprinted: tuple[str, ...] = ()  # as in `Alteration`

    @classmethod
    def none(cls, table: MySqlTable) -> "Edit":
        return cls(table, tuple(Origin(column.name) for column in table.columns))

    @property
    def new_names(self) -> dict[str, str]:
        """By each kept column's earlier name, in lower case."""
        pairs = zip(self.origins, self.table.columns, strict=True)
        return {origin.column.lower(): column.name for origin, column in pairs if origin.column}


@dataclass(frozen=True)
class _Slot:
    column: MySqlColumn
    earlier: MySqlColumn | None
    placed: Placed | None = None


def create(name: TableName, clauses: Clauses, query: Query, server: Server) -> MySqlTable:
    if not (defaults := server.defaults(name.database)):
        raise NotUnderstoodError
    engine = _ENGINES.get(clauses.engine or defaults[1].lower())
    if engine is None:
        raise NotUnderstoodError
    empty = MySqlTable(name, (), (), engine, (), collation=defaults[0])
    return alter(empty, replace(clauses, engine=None), query, server).table


def alter(table: MySqlTable, clauses: Clauses, query: Query, server: Server) -> Edit:
    """All but a new name for the table, and new partitions."""
    engine = _ENGINES.get(clauses.engine) if clauses.engine else table.engine
    if engine is None or (engine != table.engine and not {engine, table.engine} <= ENGINES - {_REPRINTS}):
        raise NotUnderstoodError
    collation = texts.chosen_collation(clauses.charset, clauses.collation, table.collation, server)
    slots = _slots(table, clauses, collation, query, server)
    names = {slot.earlier.name.lower(): slot.column.name for slot in slots if slot.earlier}
    indexes = tuple(_indexes(table, clauses, names, {slot.column.name.lower(): slot.column.name for slot in slots}))
    primary = {name for index in indexes if index.name == PRIMARY for name in index.columns}
    slots = [
        replace(one, column=replace(one.column, nullable=False)) if one.column.name in primary else one for one in slots
    ]
    altered = MySqlTable(table.name, tuple(slot.column for slot in slots), indexes, engine, (), collation=collation)
    altered = replace(altered, partitioning=partitions.kept(table, altered, names), has_strays=table.has_strays)
    keys = [*_kept_keys(table, clauses, names), *clauses.foreign_keys] if engine == TRANSACTIONAL else []
    checked = replace(query, strict=query.strict and table.engine == engine == TRANSACTIONAL)
    origins, losses = zip(*(_origin(slot, table, clauses, checked, server) for slot in slots), strict=True)
    lost_rows = clauses.loses_rows and f"{clauses.loses_rows} changed its rows."
    loss, reprinted = lost_rows or next(filter(None, losses), None), _reprinted(slots, {table.engine, engine}, query)
    return Edit(with_foreign_keys(altered, keys), origins, loss, reprinted)


def _reprinted(slots: list[_Slot], engines: set[str], query: Query) -> tuple[str, ...]:
    """Copying the rows stores each date anew. Outside strict mode, an impossible one may become zeros."""
    pairs = [(slot.earlier, slot.column) for slot in slots if slot.earlier]
    retyped = any(replace(storage(old), labels=()) != replace(storage(new), labels=()) for old, new in pairs)
    may_zero = not query.strict and (retyped or engines != {TRANSACTIONAL})
    dates = ((old, new) for old, new in pairs if old.kind in ("date", "datetime"))
    return tuple(old.name for old, new in dates if may_zero or old.fraction != new.fraction)


def _slots(table: MySqlTable, clauses: Clauses, collation: str, query: Query, server: Server) -> list[_Slot]:
    """Columns that stay keep their places. Then the new and the moved ones are placed, in the statement's order."""
    there = {column.name.lower() for column in table.columns}
    kept = there - clauses.dropped.keys()
    placed = [one for one in clauses.columns if not (one.if_possible and _is_needless(one, there, clauses))]
    changed = {one.replaces: one for one in placed if one.replaces}
    missing = {name for name, if_possible in clauses.dropped.items() if not if_possible} - there
    if missing or not kept >= changed.keys() | clauses.renamed.keys():
        raise NotUnderstoodError
    slots, settled = (
        [],
        partial(texts.settled, inherited=collation, query=query, server=server, converts=clauses.converts),
    )
    for column in (column for column in table.columns if column.name.lower() in kept):
        if one := changed.get(column.name.lower()):
            slots.append(_Slot(settled(one.spec), column, one))
        else:
            named = replace(column, name=clauses.renamed.get(column.name.lower(), column.name))
            slots.append(_Slot(texts.converted(named, collation, server) if clauses.converts else named, column))
    for one in placed:
        if one.replaces is None:
            _place(slots, _Slot(settled(one.spec), None, one), one.after)
        elif one.after is not None:
            _place(slots, slots.pop([slot.placed for slot in slots].index(one)), one.after)
    if not 0 < len(slots) == len({slot.column.name.lower() for slot in slots}) or len(changed) < sum(
        bool(one.replaces) for one in placed
    ):
        raise NotUnderstoodError
    return slots


def _is_needless(placed: Placed, there: set[str], clauses: Clauses) -> bool:
    name = placed.spec.column.name.lower()
    if name in clauses.dropped or placed.spec.unique or placed.spec.primary:
        raise NotUnderstoodError
    return placed.replaces not in there if placed.replaces else name in there


def _place(slots: list[_Slot], slot: _Slot, after: str | None) -> None:
    names = ["", *(one.column.name.lower() for one in slots)]
    if after not in (None, *names):
        raise NotUnderstoodError
    slots.insert(len(slots) if after is None else names.index(after), slot)


def _origin(
    slot: _Slot, table: MySqlTable, clauses: Clauses, query: Query, server: Server
) -> tuple[Origin, str | None]:
    column, earlier = slot.column, slot.earlier
    if earlier is None:
        assert slot.placed
        try:
            if column.name.lower() not in clauses.new_defaults:
                return Origin(value=value_of_old_rows(column, slot.placed.spec.default, query, server)), None
        except NotUnderstoodError:
            pass
        return Origin(), f"Only MySQL can tell what the rows hold in the new column {column.name}."
    untouched = not slot.placed and replace(column, name=earlier.name) == earlier
    if table.feeds_generated(earlier.name) and column.name.lower() != earlier.name.lower():
        raise NotUnderstoodError
    recomputes = table.feeds_generated(earlier.name) and (storage(column), column.collation) != (
        storage(earlier),
        earlier.collation,
    )
    if untouched or (keeps_values(earlier, column, query, server) and not recomputes):
        return Origin(earlier.name), None
    return Origin(earlier.name), f"ALTER TABLE may have converted the values of {column.name}."


def _indexes(
    table: MySqlTable, clauses: Clauses, new_names: Mapping[str, str], spellings: Mapping[str, str]
) -> Iterator[Index]:
    """Only the unique ones, since the others bear on no row."""
    named = {index.name.lower() for index in table.indexes}
    # The server names an index after its first column. In doubt it is taken for gone, which at worst costs a copy.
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
    pairs = zip(index.columns, index.descending, strict=True)
    if parts := [(name and names[name.lower()], down) for name, down in pairs if not name or name.lower() in names]:
        yield replace(index, columns=tuple(name for name, _ in parts), descending=tuple(down for _, down in parts))


def _kept_keys(table: MySqlTable, clauses: Clauses, new_names: Mapping[str, str]) -> Iterator[NamedKey]:
    if "" in table.constraint_names and set(clauses.dropped_keys) - set(map(str.lower, table.constraint_names)):
        raise NotUnderstoodError
    for name, key in named_keys(table):
        if name.lower() not in clauses.dropped_keys:
            yield name, replace(key, columns=tuple(new_names.get(column.lower(), column) for column in key.columns))
