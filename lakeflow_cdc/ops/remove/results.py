"""What `remove` reports."""

from dataclasses import dataclass
from typing import Literal

from lakeflow_cdc.model.stored import stored

# The whole table, the route's rows in a merged target, or nothing, because the lake has no table of the route's own.
Extent = Literal["table", "rows", "nothing"]


@stored("target table state location deletes staging is_in_the_file rejected")
@dataclass(frozen=True)
class Removed:
    """One route or view, and what its removal deletes."""

    target: str
    table: str | None  # the source table; None for a view
    state: Literal["unfollowed", "stopped", "dropped"]
    location: str
    deletes: Extent
    staging: str | None = None  # the location of a staging table that is deleted too
    is_in_the_file: bool = False  # If so, and the source has the table, the jobs begin it again.
    rejected: int = 0  # its rows in `_cdc_rejects`, which are deleted too


@dataclass(frozen=True)
class Removal:
    """The result of `remove`."""

    tables: tuple[Removed, ...]
    deleted: bool  # False if they were only listed
