"""Iceberg tables under `sink.path`, whose snapshots are also expired without Spark."""

from collections.abc import Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from lakeflow_cdc.lake.iceberg import expiry
from lakeflow_cdc.lake.iceberg.hadoop_commit import FolderOperations
from lakeflow_cdc.lake.iceberg.history import GAPS_TAG
from lakeflow_cdc.lake.iceberg.metadata import Json, Metadata, refs_of, without_snapshots
from lakeflow_cdc.lake.iceberg.opened import OpenedTable, history_in, retry_lost_races
from lakeflow_cdc.lake.iceberg.table import Choice
from lakeflow_cdc.lake.locations import normalized_location
from lakeflow_cdc.lake.names import folder_names
from lakeflow_cdc.lake.protocol import FOREIGN, DamagedError
from lakeflow_cdc.lake.sql.catalog import SparkCatalog
from lakeflow_cdc.lake.sql.table import owner_in
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.problems import Problem
from lakeflow_cdc.storage.folder import Folder

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


@dataclass(frozen=True, kw_only=True)
class IcebergFolderTable(OpenedTable):
    """An Iceberg table in a folder."""

    operations: FolderOperations

    @property
    def folder(self) -> Folder:
        return self.operations.table

    def exists(self) -> bool:
        # A `create` that was killed leaves a metadata folder with no version, which is not a table.
        return super().exists() or any(name != "metadata" for name in self.folder.names())

    def owner(self) -> str | None:
        """Refuse a table of ours that was moved with its old paths, since Spark would go on writing to those."""
        if not (metadata := self.operations.current()):
            return super().owner()
        owner = owner_in(metadata.properties)
        if owner != FOREIGN and not self.folder.is_at(named := normalized_location(metadata.location)):
            raise DamagedError(
                f"The table at {self.display_name} was moved or copied from {named}, and its files still name that "
                "folder. Move it back, or rewrite its paths as docs/lifecycle.md says."
            )
        return owner

    def direct_folder(self) -> Folder:
        return self.folder

    def drop(self) -> None:
        self.folder.discard()

    @retry_lost_races
    def remove_snapshots(self, choose: Choice, lock: AbstractContextManager[object]) -> None:
        if not self._expirable():
            super().remove_snapshots(choose, lock)
            return
        with lock:
            if not (metadata := self.operations.current()):
                return
            now = datetime.now(UTC)
            document = expiry.without_expired_refs(self.operations.read_document(metadata), now)
            history = history_in(document, now)
            gaps_tag = history.gaps_tag_without(ids := choose(history))
            drops_refs = history.refs != refs_of(metadata.head) or (gaps_tag is None and GAPS_TAG in history.refs)
            if ids or drops_refs:
                self._commit_removal(metadata, document, ids, gaps_tag)
        if ids:
            expiry.delete_files_of(self.folder, document, ids)

    @retry_lost_races
    def set_gaps_tag(self, snapshot: int | None) -> bool:
        if not (metadata := self._expirable()):
            return super().set_gaps_tag(snapshot)
        self._commit_removal(metadata, self.operations.read_document(metadata), (), snapshot)
        return True

    @retry_lost_races
    def remove_orphans(self, before: datetime) -> None:
        if metadata := self._expirable():
            expiry.delete_orphans(self.folder, metadata, before)
        else:
            super().remove_orphans(before)

    def _commit_removal(self, base: Metadata, document: Json, ids: Collection[int], gaps_tag: int | None) -> None:
        self.operations.commit(base, without_snapshots(base, expiry.with_last_fork(document), ids, gaps_tag))

    def _expirable(self) -> Metadata | None:
        """Return the current metadata if the table's snapshots can be expired without Spark."""
        metadata = self.operations.current() if self.folder.has_links and not self.spark_only else None
        return metadata if metadata and expiry.can_expire(self.folder, metadata) else None


@dataclass(frozen=True)
class IcebergFolderLake:
    """The Iceberg tables under `sink.path`."""

    catalog: SparkCatalog
    folder: Folder
    spark_only: bool = False

    def table(self, name: TableName) -> IcebergFolderTable:
        parts = folder_names(name)
        folder = self.folder / "/".join(parts)
        return IcebergFolderTable(
            spark=self.session,
            sql_name=self.catalog.sql_name(*parts),
            display_name=folder.location,
            location=folder.location,
            name=name,
            catalog=self.catalog.name,
            operations=FolderOperations(folder),
            spark_only=self.spark_only,
        )

    def session(self) -> "SparkSession":
        return self.catalog.session()

    def problems(self) -> list[Problem]:
        return self.folder.problems("sink.path")
