"""Shows the result of `remove`."""

from typing import TYPE_CHECKING

from lakeflow_cdc.cli.render import grid
from lakeflow_cdc.model.text.printable import lines

if TYPE_CHECKING:
    from lakeflow_cdc.ops.remove.results import Removal, Removed


def removal(result: "Removal") -> str:
    rows = [(_name(table), table.state, deleted) for table in result.tables for deleted in _deleted(table)]
    notes = [note for table in result.tables if (note := _what_follows(table))]
    notes += ["Nothing was deleted. To delete it, add --yes."] * (not result.deleted)
    listed = grid(("table", "state", "deleted" if result.deleted else "to delete"), rows)
    return lines(listed, *[""] * bool(notes), *notes)


def _name(table: "Removed") -> str:
    if table.table is None:
        return f"{table.target} (a view)"
    return table.target if table.table == table.target else f"{table.table} -> {table.target}"


def _deleted(table: "Removed") -> list[str]:
    of_target = {
        "table": f"the table {table.location}, with all its versions",
        "rows": f"its rows in {table.location}, which other tables still use",
        "nothing": f"only its records, since it has no table of its own at {table.location}",
    }
    staging = [f"the staging table {table.staging}"] * bool(table.staging)
    return [of_target[table.deletes], *staging, *[f"its rejected rows: {table.rejected:,}"] * bool(table.rejected)]


def _what_follows(table: "Removed") -> str | None:
    if table.state != "stopped":
        return None
    return (
        f"{_name(table)} is still in the pipeline file. Once it is removed, the jobs begin it again as if it were new, "
        "with none of its past. To be rid of it, take it out of the file."
    )
