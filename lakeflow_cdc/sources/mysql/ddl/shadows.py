"""gh-ost and pt-online-schema-change alter an empty twin of a table, copy the rows into it, and swap the two."""

import re
from dataclasses import dataclass, replace

from lakeflow_cdc.model.log.schema_change import Origin
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.stored import stored
from lakeflow_cdc.sources.mysql.ddl.altering import Edit
from lakeflow_cdc.sources.mysql.ddl.clauses import Clauses
from lakeflow_cdc.sources.mysql.ddl.widening import storage
from lakeflow_cdc.sources.mysql.schema.definition import MySqlTable

_SHADOW = re.compile(r"(_+)(.+)_(gho|new)", re.S)


@stored("of origins is_copy rows varied")
@dataclass(frozen=True)
class Shadow:
    of: TableName
    origins: tuple[Origin, ...]  # in that table
    # A person may fill a table called _x_new with anything. Only the tool's triggers show that it is a copy.
    is_copy: bool
    rows: int = 0  # inserted, less those deleted
    varied: tuple[str, ...] = ()  # of its renamed columns, those that were inserted with more than one value


def originals(name: TableName) -> list[TableName]:
    """The tables that this one may be the shadow of. A tool adds underscores until it finds a free name."""
    found = _SHADOW.fullmatch(name.table)
    return [TableName(name.database, "_" * count + found[2]) for count in range(len(found[1]))] if found else []


def begun(shadow: MySqlTable, original: MySqlTable) -> Shadow | None:
    def shape(table: MySqlTable) -> list[object]:
        return [(one.name, storage(one), one.nullable, bool(one.generated_from)) for one in table.columns]

    is_twin = shape(shadow) == shape(original)
    return Shadow(original.name, Edit.none(original).origins, shadow.name.table.endswith("_gho")) if is_twin else None


def in_doubt(shadow: Shadow, table: MySqlTable) -> list[str]:
    """Its renamed columns that may hold only their default.

    gh-ost copies nothing into them under `--skip-renamed-columns`, which leaves no other trace in the log.
    """
    return [name for name in _renamed(shadow.origins, table) if name not in shadow.varied]


def _renamed(origins: tuple[Origin, ...], table: MySqlTable) -> list[str]:
    pairs = zip(table.columns, origins, strict=True)
    return [column.name for column, one in pairs if one.column and one.column.lower() != column.name.lower()]


def _may_vary_by_itself(name: str, clauses: Clauses) -> bool:
    specs = [one.spec for one in clauses.columns if one.spec.column.name == name]
    computed = any(
        one.column.counts_up or (one.default and one.default.kind in ("now", "today", "expression")) for one in specs
    )
    return computed or name.lower() in clauses.new_defaults


def altered(shadow: Shadow, before: MySqlTable, clauses: Clauses, edit: Edit) -> Shadow | None:
    """None if the rows that a tool copies may differ from those that the same ALTER would leave."""
    earlier = {column.name.lower(): origin for column, origin in zip(before.columns, shadow.origins, strict=True)}
    defaults = [one.spec.default for one in clauses.columns if one.replaces is None]
    touched = {one.replaces for one in clauses.columns if one.replaces} | clauses.new_defaults
    origins = tuple(earlier[one.column.lower()] if one.column else one for one in edit.origins)
    if (
        edit.loss
        or clauses.renamed  # the tools know only CHANGE, and leave such a column empty
        # Each row gets the default when it is copied, and by the clock and zone of that session.
        or any(default and default.kind in ("now", "today") for default in defaults)
        or any(
            one.value and column.kind == "timestamp"
            for one, column in zip(edit.origins, edit.table.columns, strict=True)
        )
        or any(name in earlier and earlier[name].column is None for name in touched)
        # Its rows would no longer tell whether a renamed column was copied.
        or any(_may_vary_by_itself(name, clauses) for name in _renamed(origins, edit.table))
        or any(name.lower() in touched for name in _renamed(shadow.origins, before))
    ):
        return None
    return replace(shadow, origins=origins)


def swapped(shadow: Shadow, table: MySqlTable, original: MySqlTable) -> Edit | None:
    """What became of the original's rows, once `table` has its name."""
    if shadow.rows and in_doubt(shadow, table):
        return None
    edit, sources = Edit(table, shadow.origins), {}
    for column, origin in zip(table.columns, shadow.origins, strict=True):
        namesake = original.column(column.name)
        if namesake and namesake.name != origin.column:  # a tool may copy by name
            return None
        sources[column.name] = origin.column
    unique = [set(index.columns) for index in original.indexes if index.unique]
    gained = (
        not any(known <= {name and sources[name] for name in index.columns} for known in unique)
        for index in table.indexes
        if index.unique
    )
    return edit if shadow.is_copy and not any(gained) else None
