"""Checks whether a table of the lake belongs to this pipeline, or may be taken by it."""

from collections.abc import Collection

from lakeflow_cdc.lake.protocol import LakeTable
from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.names import rejects_of
from lakeflow_cdc.model.schema.layout import Layout
from lakeflow_cdc.model.schema.table import RESERVED_PREFIX
from lakeflow_cdc.model.state.copy import Copy


def view_owner(pipeline: str) -> str:
    return f"a view of {pipeline}"


def require_owner(target: LakeTable, *owners: str) -> None:
    """Raise TableError unless the table exists and has one of these owners."""
    if target.owner() not in owners:
        raise TableError(
            f"The table at {target.display_name} is gone, or is no longer the one that this pipeline made. "
            "If another is there, move it away."
        )


def require_free(target: LakeTable, *owners: str) -> None:
    """Raise TableError unless the table is missing or has one of these owners."""
    require_free_owner(target.display_name, target.owner(), owners)


def require_free_owner(display_name: str, owner: str | None, owners: Collection[str]) -> None:
    """Do the check of `require_free` for a table whose owner has been read already."""
    if owner not in (None, *owners):
        raise TableError(
            f"{display_name} already holds data that is not this pipeline's, and it is left as it is. "
            "Move it away, or change the sink."
        )


def require_fit(copy: Copy, layout: Layout, target: LakeTable) -> None:
    """Raise TableError if the target cannot take the copy's names or the layout."""
    parts = (copy.route.target.database, copy.route.target.table)
    if not all(parts):
        raise TableError(f"Its target comes out as `{copy.route.target}`, with an empty part. Correct the rule.")
    is_rejects = copy.route.target == rejects_of(copy.table.source)
    for name in () if is_rejects else (*parts, *(column.name for column in copy.schema.columns)):
        if name.lower().startswith(RESERVED_PREFIX):
            raise TableError(f"The name {name} starts with {RESERVED_PREFIX}, as lakeflow-cdc's own do. Rename it.")
    target.require_fit(copy.shape.stored, layout)
