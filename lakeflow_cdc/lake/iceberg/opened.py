"""An Iceberg table whose metadata is read and committed without Spark, in a folder or in a catalog."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial

import pyarrow as pa
from tenacity import retry, retry_if_exception_type, stop_after_attempt

from lakeflow_cdc.lake.files.edits import DataFile, NeedsSparkError
from lakeflow_cdc.lake.files.table import FileTable
from lakeflow_cdc.lake.iceberg import schemas
from lakeflow_cdc.lake.iceberg.files import IcebergFiles
from lakeflow_cdc.lake.iceberg.history import BEFORE_ANY_SNAPSHOT, BranchRetention, IcebergSnapshot, SnapshotHistory
from lakeflow_cdc.lake.iceberg.manifests import can_be_read, file_paths, manifest_paths
from lakeflow_cdc.lake.iceberg.metadata import Json, Metadata, refs_of
from lakeflow_cdc.lake.iceberg.operations import CommitUnknownError, TableOperations
from lakeflow_cdc.lake.iceberg.table import PROPERTIES, IcebergSqlTable
from lakeflow_cdc.lake.locations import missing_in
from lakeflow_cdc.lake.protocol import DirectWrites, LostRaceError, TableStats
from lakeflow_cdc.lake.sql.table import COMMIT_METADATA_KEY, OURS, ownership_properties
from lakeflow_cdc.model.schema.layout import Layout, Partition
from lakeflow_cdc.model.schema.table import Column, TableSchema
from lakeflow_cdc.storage.folder import Folder

retry_lost_races = retry(retry=retry_if_exception_type(LostRaceError), stop=stop_after_attempt(10), reraise=True)
_unanswered_appends: dict[str, Callable[[], None]] = {}  # by the table's key, the means to send each one again


@dataclass(frozen=True, kw_only=True)
class OpenedTable(IcebergSqlTable):
    """A table with `TableOperations`. A method goes through Spark only if those raise NeedsSparkError."""

    operations: TableOperations
    only_asks: bool = False  # whether the fast path is opened only to learn if it can be, which must write nothing

    @property
    def needs_spark(self) -> bool:
        with suppress(NeedsSparkError):
            if not self.operations.needs_spark:
                self.operations.current()
                return False
        return True

    def exists(self) -> bool:
        with suppress(NeedsSparkError):
            return self.operations.current() is not None
        return super().exists()

    def unregister_if_lost(self) -> bool:
        with suppress(NeedsSparkError):
            return self.operations.unregister_if_lost()
        return super().unregister_if_lost()

    def properties(self) -> Mapping[str, str]:
        with suppress(NeedsSparkError):
            return metadata.properties if (metadata := self.operations.current()) else {}
        return super().properties()

    def stored_columns(self) -> tuple[Column, ...]:
        with suppress(NeedsSparkError):
            if (metadata := self.operations.current()) and (columns := schemas.columns_in(metadata.head)):
                return columns
        return super().stored_columns()

    def stats(self) -> TableStats | None:
        with suppress(NeedsSparkError):
            if not self.operations.needs_spark and (metadata := self.operations.current()) and metadata.current:
                return _snapshot(metadata.current).stats
        return None

    def count_written_bytes(self) -> Callable[[], int] | None:
        if self.needs_spark:
            return None
        before = self.version()

        def count() -> int:
            current = metadata.current if (metadata := self.operations.current()) else None
            is_new = current and int(current["snapshot-id"]) != before
            return int(_snapshot(current).summary.get("added-files-size", 0)) if current and is_new else 0

        return count

    def version(self) -> int:
        with suppress(NeedsSparkError):
            if metadata := self.operations.current():
                return int(metadata.current["snapshot-id"]) if metadata.current else BEFORE_ANY_SNAPSHOT
        return super().version()  # If the table is missing, Spark's error says so.

    @retry_lost_races
    def snapshots(self) -> list[IcebergSnapshot]:
        with suppress(NeedsSparkError):
            return _snapshots(self.operations.document())
        return super().snapshots()

    def snapshot_count(self) -> int:
        with suppress(NeedsSparkError):
            count = metadata.snapshot_count if (metadata := self.operations.current()) else 0
            return len(self.snapshots()) if count is None else count
        return super().snapshot_count()

    def refs(self) -> dict[str, int]:
        with suppress(NeedsSparkError):
            return refs_of(metadata.head) if (metadata := self.operations.current()) else {}
        return super().refs()

    @retry_lost_races
    def history(self) -> SnapshotHistory:
        with suppress(NeedsSparkError):
            return history_in(self.operations.document(), datetime.now(UTC))
        return super().history()

    def commit_metadata_history(self) -> list[str]:
        # An append that is still under way must not land after the caller has concluded that it failed.
        if send_again := _unanswered_appends.pop(self.operations.key, None):
            with suppress(LostRaceError, NeedsSparkError):
                self._commit_append(send_again)
        return super().commit_metadata_history()

    def missing_files(self) -> set[str]:
        try:
            metadata = self.operations.current()
        except NeedsSparkError:
            return super().missing_files()
        if not metadata:
            return {f"{self.display_name}/metadata"}
        if not metadata.current:
            return set()
        paths, reading = list[str](), metadata.current.get("manifest-list")
        if not (reading and can_be_read(metadata)):
            return super().missing_files()
        folder_at = partial(self.operations.folder_at, metadata)
        try:
            for reading in manifest_paths(folder_at, metadata.current):
                paths += file_paths(folder_at, reading)
            return missing_in(folder_at(metadata.location), paths)
        except FileNotFoundError:
            return {reading}
        except (NeedsSparkError, OSError):
            return set()  # A catalog may keep its files to itself.

    def direct_folder(self) -> Folder | None:
        # An object store may accept writes only with keys that Spark gets, so only a disk is checked.
        with suppress(NeedsSparkError):
            if not self.operations.needs_spark and (metadata := self.operations.current()):
                folder = self.operations.folder_at(metadata, metadata.location)
                return folder if folder.is_local else None
        return None

    def create(self, schema: TableSchema, copy_id: str, layout: Layout) -> None:
        with suppress(NeedsSparkError):
            self._create_directly(schema.landed_columns, copy_id, self._with_default_properties(schema, layout))
            return
        super().create(schema, copy_id, layout)

    def why_spark(self, schema: TableSchema, layout: Layout, merges: bool, as_created: bool = False) -> str | None:
        return IcebergSqlTable.why_spark(replace(self, only_asks=True), schema, layout, merges, as_created)

    def require_fast_path_for(self, schema: TableSchema, layout: Layout, merges: bool) -> None:
        self.require_fast_path_enabled()
        self.operations.require_fast_path()
        named = {*layout.cluster_by, *(partition.column for partition in layout.partition_by)}
        if not named <= {column.name for column in schema.landed_columns}:
            return  # `require_fit` reports this.
        head = schemas.new_table(schema.landed_columns, self._with_default_properties(schema, layout), "")
        IcebergFiles(self.operations, Metadata.of("", head)).require_supported()

    def open_for_appends(self) -> DirectWrites:
        self.require_fast_path_enabled()
        files = self.writable_files()
        return DirectWrites(
            files.data.write_all, partial(self._append_files, files), files.data.partitioner is not None
        )

    def file_table(self, schema: TableSchema) -> FileTable:
        self.require_fast_path_enabled()
        return self.writable_files().file_table(schema)

    @retry_lost_races
    def put(self, rows: pa.Table, partition: str, replace: bool) -> None:
        with suppress(NeedsSparkError):
            if not self.exists():
                self._create_directly(schemas.columns_of(rows), OURS, Layout(PROPERTIES, (Partition(partition),)))
            self.writable_files().put(rows, partition, replace)
            return
        super().put(rows, partition, replace)

    def _with_default_properties(self, schema: TableSchema, layout: Layout) -> Layout:
        return replace(layout, properties={**self.default_properties(schema, layout), **layout.properties})

    def _create_directly(self, columns: Sequence[Column], owner: str, layout: Layout) -> None:
        layout = replace(layout, properties={**layout.properties, **ownership_properties(owner, layout)})
        schemas.require_plain(columns, layout)
        try:
            self.operations.create(partial(schemas.new_table, columns, layout))
        except LostRaceError:
            if not self.unregister_if_lost():
                raise
            self.operations.create(partial(schemas.new_table, columns, layout))

    def writable_files(self) -> IcebergFiles:
        """Return the current version, or raise NeedsSparkError if only Spark may write it."""
        if not (metadata := self.operations.current()):
            raise NeedsSparkError("It has no metadata.")
        files = IcebergFiles(self.operations, metadata)
        files.require_appendable(self.only_asks)
        return files

    @retry_lost_races
    def _append_files(self, written_for: IcebergFiles, files: Sequence[DataFile], commit_metadata: str) -> None:
        if not (metadata := self.operations.current()):
            raise LostRaceError(f"The table at {self.display_name} was removed while rows were added to it.")
        current = IcebergFiles(self.operations, metadata)
        self._commit_append(partial(current.append, files, written_for, {COMMIT_METADATA_KEY: commit_metadata}))

    def _commit_append(self, commit: Callable[[], None]) -> None:
        try:
            commit()
        except CommitUnknownError as error:
            if error.send_again:
                _unanswered_appends[self.operations.key] = error.send_again
            raise


def history_in(document: Json, now: datetime) -> SnapshotHistory:
    retentions = {
        name: BranchRetention.of(ref.get("min-snapshots-to-keep"), ref.get("max-snapshot-age-ms"), now)
        for name, ref in (document.get("refs") or {}).items()
    }
    return SnapshotHistory(_snapshots(document), refs_of(document), document.get("properties") or {}, retentions)


def _snapshots(document: Json) -> list[IcebergSnapshot]:
    return sorted(map(_snapshot, document.get("snapshots") or ()), key=lambda snapshot: snapshot.millis)


def _snapshot(item: Json) -> IcebergSnapshot:
    return IcebergSnapshot(
        item["snapshot-id"], item.get("parent-snapshot-id"), item["timestamp-ms"], item.get("summary", {})
    )
