"""Checks whether a table of the lake belongs to this pipeline, or may be taken by it."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

from lakeflow_cdc.lake.adoption.mark import adopter_of
from lakeflow_cdc.lake.protocol import FOREIGN, LakeTable
from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.names import rejects_of
from lakeflow_cdc.model.schema.layout import Layout
from lakeflow_cdc.model.schema.table import RESERVED_PREFIX
from lakeflow_cdc.model.state.copy import Copy

_VIEW_OF = "a view of "


class TakenError(TableError):
    """A table that is not this pipeline's is in the way. `pipeline` is the one that it belongs to, if that is known."""

    def __init__(self, display_name: str, owner: str, pipeline: str | None = None) -> None:
        self.display_name, self.owner, self.pipeline = display_name, owner, pipeline or pipeline_in(owner)
        super().__init__(
            f"{display_name} already holds data that is not this pipeline's, and it is left as it is. "
            + _remedy(owner, self.pipeline)
        )


def _remedy(owner: str, pipeline: str | None) -> str:
    if pipeline:
        return (
            f"It belongs to the pipeline {pipeline}. If this is that pipeline under a new name, run `teardown --yes` "
            f"to undo this start, and then add `renamed_from: {pipeline}`. Otherwise choose another target."
        )
    if owner == FOREIGN:
        return "Another tool wrote it. Move it away, or if it has a source table's rows, take it over with `adopt`."
    return (
        "A pipeline landed it whose state is gone, or is not beside this one's. If that state has moved, correct "
        "`state`. If that pipeline is no more, take the table over with `adopt`, or move it away."
    )


def view_owner(pipeline: str) -> str:
    return _VIEW_OF + pipeline


def pipeline_in(owner: str) -> str | None:
    """Return the pipeline that an owner names. A copy's id names none."""
    return owner.removeprefix(_VIEW_OF) if owner.startswith(_VIEW_OF) else adopter_of(owner)


@contextmanager
def owner_named(pipeline_of: Callable[[str], str | None]) -> Iterator[None]:
    """Make a TakenError from the block name the table's pipeline. `pipeline_of` finds that from a copy's id."""
    try:
        yield
    except TakenError as error:
        if error.pipeline or error.owner == FOREIGN:
            raise
        raise TakenError(error.display_name, error.owner, pipeline_of(error.owner)) from None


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
    if owner is not None and owner not in owners:
        raise TakenError(display_name, owner)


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
