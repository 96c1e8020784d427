"""What the jobs need from a table format."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Protocol

import pyarrow as pa

from lakeflow_cdc.lake.reshaping import Reshaping
from lakeflow_cdc.model.bounds import Bounds
from lakeflow_cdc.model.layout import Layout
from lakeflow_cdc.model.schema import TableSchema
from lakeflow_cdc.model.state import Problem
from lakeflow_cdc.model.tables import TableName

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

FOREIGN = "foreign"  # the owner of data that no copy made


@dataclass(frozen=True)
class DataFile:
    """Written, but not yet part of its table."""

    name: str
    size: int
    statistics: str


# It can be sent to a Spark task. It gives None if there are no rows.
FileWriter = Callable[[Iterable[pa.Table]], DataFile | None]


@dataclass(frozen=True)
class DirectWrites:
    """A way to add rows that costs far less than Spark's writer."""

    write: FileWriter
    append: Callable[[Sequence[DataFile], str], None]  # one commit, which carries the note


@dataclass(frozen=True)
class Facts:
    version: int  # what VERSION AS OF takes
    files: int
    bytes: int


class LakeTable(Protocol):
    @property
    def location(self) -> str | None:
        """None in a catalog."""

    @property
    def place(self) -> str:
        """Where it is, for people."""

    @property
    def sql_name(self) -> str: ...

    def require_fit(self, schema: TableSchema, layout: Layout) -> None:
        """Raises TableError if the format cannot hold these names, or this layout."""

    def exists(self) -> bool:
        """Whether anything is there. Cheaper than `owner`."""

    def owner(self) -> str | None:
        """The id of the copy that made the table, FOREIGN, or None if nothing is there."""

    def is_arranged_as(self, layout: Layout) -> bool: ...

    def facts(self) -> Facts | None:
        """None if the table is missing, or if only Spark could tell."""

    def create(self, schema: TableSchema, copy_id: str, layout: Layout) -> None: ...

    def direct_writes(self) -> DirectWrites | None: ...

    def append(self, rows: "DataFrame", note: str) -> None:
        """One commit, which carries the note. `rows` is computed once."""

    def notes(self) -> list[str]:
        """Of the commits that are still remembered."""

    def merge(self, changes: "DataFrame", schema: TableSchema, bounds: Bounds) -> None:
        """One commit. `changes` has the landed columns, and one row for each key.

        With no key, a delete removes all the rows that equal it, and every other change is inserted.
        """

    def reshape(self, reshaping: Reshaping, mark: str, layout: Layout) -> None:
        """Safe to repeat with the same `mark`, also after a crash halfway."""

    def empty(self) -> None: ...

    def count(self) -> int: ...

    def replace_with(self, other: "LakeTable", schema: TableSchema, copy_id: str, layout: Layout) -> None:
        """One commit, which changes the rows, the columns and the owner. Earlier versions stay."""

    def drop(self) -> None:
        """With its files. It need not exist."""

    def version(self) -> int:
        """The current one, for `read`."""

    def read(self, version: int) -> "DataFrame": ...

    def set_properties(self, properties: Mapping[str, str]) -> None: ...

    def compact(self, schema: TableSchema, layout: Layout) -> None:
        """Changes no row."""

    def expire(self, layout: Layout, retain: timedelta) -> None:
        """Removes the versions that ended longer ago, and the files that no version needs."""


class Lake(Protocol):
    def table(self, name: TableName) -> LakeTable: ...

    def session(self) -> "SparkSession":
        """One in which the tables' `sql_name` can be used."""

    def problems(self) -> list[Problem]: ...
