"""Follows the shadow tables of gh-ost and pt-online-schema-change.

These tools alter an empty twin of a table, copy the rows into the twin, and swap the two.
"""

import re
from dataclasses import dataclass, replace

from lakeflow_cdc.model.log.schema_change import Origin
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.stored import stored
from lakeflow_cdc.sources.mysql.ddl.altering import TableEdit
from lakeflow_cdc.sources.mysql.ddl.clauses import Clauses
from lakeflow_cdc.sources.mysql.ddl.widening import storage
from lakeflow_cdc.sources.mysql.schema.definition import MySqlTable

_SHADOW = re.compile(r"(_+)(.+)_(gho|new)", re.S)


@stored("of origins is_copy rows varied")
@dataclass(frozen=True)
class Shadow:
    """What is known about a table that may be a tool's copy of another table."""

    of: TableName  # the original table
    origins: tuple[Origin, ...]  # where each column comes from in the original
    # A person may fill a table called _x_new with anything. Only the tool's triggers show that the table is a copy.
    is_copy: bool
    rows: int = 0  # the inserted rows minus the deleted rows
    varied: tuple[str, ...] = ()  # the renamed columns that were inserted with more than one value


def originals(name: TableName) -> list[TableName]:
    """Return the tables that this table may be the shadow of. A tool adds underscores until it finds a free name."""
    match = _SHADOW.fullmatch(name.table)
    return [TableName(name.database, "_" * count + match[2]) for count in range(len(match[1]))] if match else []


def begun(shadow: MySqlTable, original: MySqlTable) -> Shadow | None:
    """Return the record of a newly created shadow table, or None if its columns differ from the original's."""

    def shape(table: MySqlTable) -> list[object]:
        return [
            (column.name, storage(column), column.nullable, bool(column.generated_from)) for column in table.columns
        ]

    is_twin = shape(shadow) == shape(original)
    return (
        Shadow(original.name, TableEdit.none(original).origins, shadow.name.table.endswith("_gho")) if is_twin else None
    )


def in_doubt(shadow: Shadow, table: MySqlTable) -> list[str]:
    """Return the shadow's renamed columns that may hold only their default.

    gh-ost copies nothing into them under `--skip-renamed-columns`, which leaves no other trace in the log.
    """
    return [name for name in _renamed(shadow.origins, table) if name not in shadow.varied]


def _renamed(origins: tuple[Origin, ...], table: MySqlTable) -> list[str]:
    pairs = zip(table.columns, origins, strict=True)
    return [column.name for column, origin in pairs if origin.column and origin.column.lower() != column.name.lower()]


def _may_vary_by_itself(name: str, clauses: Clauses) -> bool:
    """Return whether a column may get different values even if the tool copies nothing into it."""
    specs = [clause.spec for clause in clauses.columns if clause.spec.column.name == name]
    computed = any(
        spec.column.is_auto_increment or (spec.default and spec.default.kind in ("now", "today", "expression"))
        for spec in specs
    )
    return computed or name.lower() in clauses.new_defaults


def altered(shadow: Shadow, before: MySqlTable, clauses: Clauses, edit: TableEdit) -> Shadow | None:
    """Return the shadow's record after an ALTER of the shadow table.

    Return None if the rows that a tool copies may differ from those that the same ALTER of the original would leave.
    """
    earlier = {column.name.lower(): origin for column, origin in zip(before.columns, shadow.origins, strict=True)}
    defaults = [clause.spec.default for clause in clauses.columns if clause.replaces is None]
    touched = {clause.replaces for clause in clauses.columns if clause.replaces} | clauses.new_defaults
    origins = tuple(earlier[origin.column.lower()] if origin.column else origin for origin in edit.origins)
    if (
        edit.loss
        or clauses.renamed  # the tools know only CHANGE, and leave such a column empty
        # Each row gets the default when it is copied, and by the clock and zone of that session.
        or any(default and default.kind in ("now", "today") for default in defaults)
        or any(
            origin.value and column.kind == "timestamp"
            for origin, column in zip(edit.origins, edit.table.columns, strict=True)
        )
        or any(name in earlier and earlier[name].column is None for name in touched)
        # Its rows would no longer tell whether a renamed column was copied.
        or any(_may_vary_by_itself(name, clauses) for name in _renamed(origins, edit.table))
        or any(name.lower() in touched for name in _renamed(shadow.origins, before))
    ):
        return None
    return replace(shadow, origins=origins)


def swapped(shadow: Shadow, table: MySqlTable, original: MySqlTable) -> TableEdit | None:
    """Return what became of the original's rows once `table` has taken its name, or None if that is not certain."""
    if shadow.rows and in_doubt(shadow, table):
        return None
    edit, sources = TableEdit(table, shadow.origins), {}
    for column, origin in zip(table.columns, shadow.origins, strict=True):
        namesake = original.column(column.name)
        if namesake and namesake.name != origin.column:  # a tool may copy by name
            return None
        sources[column.name] = origin.column
    unique = [set(index.columns) for index in original.indexes if index.unique]
    gained = (
        not any(unique_columns <= {name and sources[name] for name in index.columns} for unique_columns in unique)
        for index in table.indexes
        if index.unique
    )
    return edit if shadow.is_copy and not any(gained) else None
