"""What the jobs need from a table format."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Protocol

import pyarrow as pa

from lakeflow_cdc.lake.compaction.plan import Piece
from lakeflow_cdc.lake.files.edits import DataFile, Edit
from lakeflow_cdc.lake.files.split import Split
from lakeflow_cdc.lake.files.table import FileTable, StoredFile
from lakeflow_cdc.lake.schema_diff import SchemaDiff
from lakeflow_cdc.lake.sql.key_ranges import NO_RANGES, KeyRanges
from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.log.bounds import Bounds
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.problems import Problem
from lakeflow_cdc.model.schema.layout import Layout
from lakeflow_cdc.model.schema.table import Column, TableSchema
from lakeflow_cdc.storage.folder import Folder

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

FOREIGN = "foreign"  # the owner of data that no copy made


class FileWriter(Protocol):
    """It can be sent to a Spark task."""

    def __call__(self, batches: Iterable[pa.Table], key_names: Sequence[str] = ()) -> DataFile | None:
        """None if there are no rows."""


@dataclass(frozen=True)
class DirectWrites:
    """A way to add rows that costs far less than Spark's writer."""

    write: FileWriter
    append: Callable[[Sequence[DataFile], str], None]  # one commit, which carries the note


class LostRaceError(Exception):
    """Another commit got in first, and this one did not happen."""


class DamagedError(TableError):
    """So much of a table's metadata is lost that nothing tells whose it is."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause} Restore its files, or remove its folder to have it copied again.")
        self.cause = cause


@dataclass(frozen=True)
class DirectMerge:
    """A way to merge that costs far less than Spark's."""

    # It can be sent to a Spark task. It takes what `merge` takes, and may raise NeedsSparkError.
    edit: Callable[[pa.Table], Edit]
    commit: Callable[[Edit], None]
    split: Split | None = None  # does the work of `edit` in several tasks


@dataclass(frozen=True)
class TableStats:
    version: int  # what VERSION AS OF takes
    files: int
    bytes: int


class StoredFiles(Protocol):
    """The Parquet files of all versions of a table. Each method takes the folder at `location`."""

    @property
    def location(self) -> str: ...

    def names(self, folder: Folder) -> list[str]:
        """Return each file's name within the folder, or its whole location if it lies elsewhere."""

    def column_identities(self, folder: Folder) -> Mapping[str, str | bytes]:
        """Return the physical name or the field id by which the files know each of the table's columns."""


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
        """The id that the table was made with, FOREIGN, or None if nothing is there."""

    def is_arranged_as(self, layout: Layout) -> bool: ...

    def stats(self) -> TableStats | None:
        """None if the table is missing, or if only Spark could tell."""

    def size(self) -> int | None:
        """The bytes of the current version's files. None if that cannot be told cheaply."""

    def damage(self, with_spark: bool = False) -> str | None:
        """Why the current version cannot be read: the table is gone, or one of its files. It opens no data file.

        None if all is well, or if only Spark could tell and `with_spark` is false.
        """

    def write_problems(self) -> list[Problem]:
        """What would keep a commit from this table. It needs no Spark, and finds none where only Spark could."""

    def layout_warning(self, layout: Layout) -> Problem | None:
        """Why a change to one row costs far more than that row, unless the user has chosen so."""

    def create(self, schema: TableSchema, copy_id: str, layout: Layout) -> None: ...

    def direct_writes(self) -> DirectWrites | None: ...

    def append(self, rows: "DataFrame", note: str) -> None:
        """One commit, which carries the note. `rows` is computed once."""

    def notes(self) -> list[str]:
        """Of the commits that are still remembered."""

    def merge(
        self,
        changes: "DataFrame",
        schema: TableSchema,
        bounds: Bounds,
        deletes: bool = True,
        ranges: KeyRanges = NO_RANGES,
        is_small: bool = False,
    ) -> None:
        """One commit. `changes` has the landed columns, and one row for each key.

        With no key, a delete removes all the rows that equal it, and every other change is inserted.
        Without `deletes`, a delete is a row like any other. Only rows within `bounds` and `ranges` are looked at.
        `is_small` says that the table is so small that its files may be written again, where that is quicker.
        """

    def direct_merge(self, schema: TableSchema, bounds: Bounds) -> DirectMerge:
        """Into the current version, for changes within `bounds` that may delete. It may raise NeedsSparkError."""

    def file_table(self, schema: TableSchema) -> FileTable:
        """The current version. Raises NeedsSparkError if the fast path may not change this table."""

    def columns(self) -> tuple[Column, ...]: ...

    def update(self, values: Mapping[str, str], where: str) -> None:
        """`values` has an SQL expression for each column that changes."""

    def delete(self, where: str = "TRUE") -> None: ...

    def put(self, rows: pa.Table, partition: str, replace: bool) -> None:
        """For the pipeline's own small tables, which it makes if need be. All rows have one value in `partition`."""

    def purge(self) -> list[str]:
        """Removes every earlier version, and all trace of deleted rows. Returns what it had to leave."""

    def purge_limits(self) -> list[str]:
        """What `purge` would have to leave."""

    def stored_files(self) -> StoredFiles: ...

    def files_in_use(self) -> set[str] | None:
        """The last parts of their names. None if `purge` itself removes the files that no commit has named."""

    def reshape(self, schema_diff: SchemaDiff, mark: str, layout: Layout) -> None:
        """Safe to repeat with the same `mark`, also after a crash halfway."""

    def replace_with(self, rows: "DataFrame", schema: TableSchema, owner: str, layout: Layout, size: int = 0) -> None:
        """One commit changes the rows and the columns. That or the next changes the owner. Earlier versions stay.

        A missing table is made first, empty. `size` is about how many bytes the rows take in files.
        """

    def replace_with_query(self, query: str, owner: str, properties: Mapping[str, str]) -> None:
        """The same, for a table that has none of the landed columns."""

    def settle(self, schema: TableSchema, layout: Layout) -> None:
        """What a crash just after `replace_with` may have left to do."""

    def properties(self) -> Mapping[str, str]: ...

    def drop(self) -> None:
        """With its files. It need not exist."""

    def version(self) -> int:
        """The current one, for `read`."""

    def kept_versions(self) -> set[int] | None:
        """Return the versions that thinning has left. Return None if the table is missing, or is never thinned."""

    def has_more_row_commits(self, after: int, through: int, than: int) -> bool:
        """Return whether more than `than` commits changed rows between the two versions. A compaction changes none.

        Return False if the table's history does not reach back far enough to tell.
        """

    def as_of(self, version: int) -> str:
        """What a query can name in place of the table."""

    def read(self, version: int | None = None) -> "DataFrame": ...

    def set_properties(self, properties: Mapping[str, str]) -> None: ...

    def data_files(self, schema: TableSchema, layout: Layout) -> Mapping[str, Sequence[StoredFile]]:
        """By partition, for Spark's path. Their bounds are of the columns that order the table."""

    def rewrite(self, pieces: Sequence[Piece], schema: TableSchema, layout: Layout) -> None:
        """Comes as near to those pieces as the format's own compaction can. It changes no row."""

    def optimize(self, schema: TableSchema, layout: Layout) -> None:
        """Rewrites what no plan can ask for, since the files' metadata does not show it. Changes no row."""

    def expire(self, layout: Layout, retain: timedelta, unlock: Callable[[], None] = lambda: None) -> None:
        """Removes the versions that ended longer ago, and the files that no version needs.

        It may call `unlock` once it has nothing more to commit, so that merges go on while it lists and deletes files.
        """

    def has_too_many_snapshots(self) -> bool:
        """Return whether `thin` is due. It never is in a format that does not need thinning."""

    def thin(self, pinned: Collection[int], read_at: datetime, lock: AbstractContextManager[object]) -> None:
        """Remove the versions that are neither `pinned` nor among the newest at `read_at`. Commit under `lock`."""


class Lake(Protocol):
    def table(self, name: TableName) -> LakeTable:
        """Under a path, a name with no database lies at the top."""

    def session(self) -> "SparkSession":
        """One in which the tables' `sql_name` can be used."""

    def problems(self) -> list[Problem]: ...
