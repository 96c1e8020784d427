"""What the jobs need from a table format."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import pyarrow as pa

from lakeflow_cdc.model.bounds import Bounds
from lakeflow_cdc.model.schema import TableSchema
from lakeflow_cdc.model.state import Problem
from lakeflow_cdc.model.tables import TableName

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

FOREIGN = "foreign"  # the owner of data that no copy made


@dataclass(frozen=True)
class DataFile:
    """Written, but not yet part of its table."""

    name: str
    size: int
    statistics: str


class LakeTable(Protocol):
    """Holds nothing open, so that it can be sent to a Spark task."""

    @property
    def location(self) -> str: ...

    @property
    def sql_name(self) -> str: ...

    def require_fit(self, schema: TableSchema) -> None:
        """Raises TableError if the format cannot hold these names."""

    def exists(self) -> bool:
        """Whether anything is there. Cheaper than `owner`."""

    def owner(self) -> str | None:
        """The id of the copy that made the table, FOREIGN, or None if nothing is there."""

    def create(self, schema: TableSchema, copy_id: str) -> None: ...

    def write(self, batches: Iterable[pa.Table]) -> DataFile | None:
        """None if there are no rows."""

    def append(self, files: Sequence[DataFile], note: str) -> None:
        """One commit, which carries the note."""

    def last_note(self) -> str | None: ...

    def merge(self, changes: "DataFrame", schema: TableSchema, bounds: Bounds) -> None:
        """One commit. `changes` has the landed columns, and one row for each key."""


class Lake(Protocol):
    def table(self, name: TableName) -> LakeTable: ...

    def problems(self) -> list[Problem]: ...
