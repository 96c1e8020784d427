"""The fast path's view of one version of an Iceberg table: its live files, and commits that change them with no JVM."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import pyarrow as pa

from lakeflow_cdc.lake.files.edits import DataFile, Edit, NeedsSparkError
from lakeflow_cdc.lake.files.lookup import in_threads
from lakeflow_cdc.lake.files.parquet import ParquetFiles
from lakeflow_cdc.lake.files.table import FileTable, StoredFile, TableFiles
from lakeflow_cdc.lake.iceberg import avro, deletes, handles, properties, schemas, statistics
from lakeflow_cdc.lake.iceberg.deletes import DeleteIndex, PositionDeletes, is_full_list
from lakeflow_cdc.lake.iceberg.manifests import (
    BOUND_FIELDS,
    DATA,
    EQUALITY_DELETES,
    PATH_ID,
    POSITION_DELETES,
    ContentFile,
    Entry,
    Manifest,
    by_field_id,
)
from lakeflow_cdc.lake.iceberg.metadata import Json, Metadata
from lakeflow_cdc.lake.iceberg.operations import TableOperations
from lakeflow_cdc.lake.iceberg.partitioning import Spec, spec_id_in
from lakeflow_cdc.lake.iceberg.snapshot_writer import SnapshotWriter, summary_of
from lakeflow_cdc.lake.iceberg.statistics import MetricsMode
from lakeflow_cdc.lake.locations import FolderAt
from lakeflow_cdc.lake.protocol import LostRaceError
from lakeflow_cdc.lake.sql.datetimes import as_stored
from lakeflow_cdc.model.log.bounds import Bounds
from lakeflow_cdc.model.schema.table import TableSchema
from lakeflow_cdc.telemetry.failpoints import failpoint

_Columns = tuple[tuple[str, int, str], ...]  # the name, field id and lake type of each


@dataclass(frozen=True)
class IcebergFiles:
    """One version of a table. A commit lands on top of that version, or else raises LostRaceError."""

    operations: TableOperations
    metadata: Metadata

    def require_appendable(self, only_asks: bool = False) -> None:
        """Raise NeedsSparkError, with the reason, if only Spark may add rows to this version of the table."""
        self.require_supported()
        self.operations.require_writable(self.metadata)
        if not only_asks:  # This comes before the first read, since it finds out whether Python reaches the files.
            self.operations.prepare_writes(self.metadata)
        _ = self._manifests  # An earlier partition spec is refused here, before any row is written.

    def require_supported(self) -> None:
        """Do the checks that need only the table's definition."""
        if (version := self.metadata.head["format-version"]) != 2:
            raise NeedsSparkError(f"It has version {version} of Iceberg's format, and the fast path writes version 2.")
        if reason := properties.why_not_writable(self.metadata.properties):
            raise NeedsSparkError(reason)
        if unknown := [name for name, lake_type in self._lake_types.items() if not lake_type]:
            raise NeedsSparkError(f"Its column {unknown[0]} is required, or has a type that only Spark writes.")
        _ = self._spec, schemas.sort_columns(self.metadata.head)  # These refuse what the fast path cannot work out.

    @cached_property
    def data(self) -> ParquetFiles:
        return ParquetFiles(
            self._folder_at(self._root),
            statistics.describe,
            self._prefix,
            properties.codec(self.metadata.properties),
            {field["name"]: schemas.arrow_field(field) for field in self._fields},
            partitioner=self._spec if self._spec.fields else None,
            sort_by=schemas.sort_columns(self.metadata.head),
        )

    def append(self, files: Sequence[DataFile], written_for: "IcebergFiles", more_summary: Mapping[str, str]) -> None:
        """Commit files that were written for an earlier version, unless a commit has added them already."""
        if self._definition != written_for._definition:
            raise LostRaceError(f"The table at {self.metadata.location} was defined anew while rows were added to it.")
        paths = {self._deletes.path(file.name) for file in files}
        if not any(entry.file.path in paths for entry in self._live):
            self._commit([self._content_file(file) for file in files], set(), more_summary=more_summary)

    def file_table(self, schema: TableSchema) -> FileTable:
        """Return the files, or raise NeedsSparkError. Changing rows asks more of a table than appending does."""
        if self.has_equality_deletes:
            raise NeedsSparkError("It has equality deletes.")
        return FileTable(self._table_files(schema), self._commit_edit)

    def without_equality_deletes(self, schema: TableSchema) -> FileTable:
        """Return the files as if there were no equality deletes. An edit must list their rows, as they go."""
        return FileTable(self._table_files(schema), partial(self._commit_edit, replaced=self._equality_deletes))

    @property
    def has_equality_deletes(self) -> bool:
        return bool(self._equality_deletes)

    def path_of(self, file: StoredFile) -> str:
        return self._deletes.path(file.name)

    @cached_property
    def _equality_deletes(self) -> frozenset[str]:
        return frozenset(file.path for file, *_ in self._live if file.content == EQUALITY_DELETES)

    def _table_files(self, schema: TableSchema) -> TableFiles:
        stored = as_stored(schema, self.metadata.properties).landed_columns
        if self._lake_types != {column.name: column.lake_type for column in stored}:
            raise NeedsSparkError("Its columns are not just those of its source.")
        for file in (file for file, *_ in self._live if file.content != EQUALITY_DELETES):
            if not file.is_parquet:
                raise NeedsSparkError("It has files in another format than Parquet.")
            if not file.path.startswith(self._root + "/"):
                raise NeedsSparkError(f"It has files outside {self._root}.")
        return TableFiles(schema, list(self._stored_files(schema)), self.data, self._deletes)

    def put(self, rows: pa.Table, partition: str, replace: bool) -> None:
        """Add rows that share one value of the column `partition`. With `replace`, that value's other rows go."""
        if (
            self._lake_types != {column.name: column.lake_type for column in schemas.columns_of(rows)}
            or [(field.column, field.transform) for field in self._spec.fields] != [(partition, "identity")]
            or any(manifest.spec.id != self._spec.id for manifest in self._manifests)
        ):
            raise NeedsSparkError("Its columns or partitions have been changed.")
        [file] = self.data.write_all([rows])
        removed = {entry.file.path for entry in self._live if replace and entry.file.partition == file.partition}
        self._commit([self._content_file(file)], removed, delete_if_lost=[file])

    @property
    def _definition(self) -> object:
        """What a new data file depends on."""
        head = self.metadata.head
        return head["table-uuid"], head["format-version"], self._declared_root, self._spec

    @cached_property
    def _folder_at(self) -> FolderAt:
        return cache(partial(self.operations.folder_at, self.metadata))

    @cached_property
    def _root(self) -> str:
        """The location within which data files and delete files have their names, as the files' paths spell it.

        A position delete must repeat a path exactly, and Hadoop's writers shorten `file:///` to `file:/`.
        """
        short = re.sub("^file:/+", "file:/", declared := self._declared_root)
        is_shortened = short != declared and any(file.path.startswith(f"{short}/") for file, *_ in self._live)
        return short if is_shortened else declared

    @property
    def _declared_root(self) -> str:
        table, data = self.metadata.location, self.metadata.data_location
        return table if data.startswith(f"{table}/") else data

    @property
    def _prefix(self) -> str:
        return f"{self.metadata.data_location}/".removeprefix(f"{self._declared_root}/")

    @cached_property
    def _spec_of(self) -> Callable[[int], Spec]:
        return cache(partial(Spec.of, self.metadata.head))

    @property
    def _spec(self) -> Spec:
        return self._spec_of(self.metadata.head["default-spec-id"])

    @cached_property
    def _fields(self) -> Sequence[Json]:
        return list(schemas.current_schema(self.metadata.head)["fields"])

    @cached_property
    def _lake_types(self) -> dict[str, str | None]:
        return {field["name"]: schemas.lake_type_of(field) for field in self._fields}

    @cached_property
    def _metrics_modes(self) -> Mapping[int, MetricsMode]:
        settings = self.metadata.properties
        return {
            field["id"]: MetricsMode(properties.metrics_mode(settings, field["name"]), str(schemas.lake_type_of(field)))
            for field in self._fields
        }

    @cached_property
    def _manifests(self) -> Sequence[Manifest]:
        return handles.manifests_of(self.operations.key, self.metadata, self._folder_at)

    @cached_property
    def _live(self) -> Sequence[Entry]:
        return [entry for manifest in self._manifests for entry in manifest.entries]

    @cached_property
    def _deletes(self) -> PositionDeletes:
        settings = self.metadata.properties
        codec, can_write = properties.codec(settings, of_deletes=True), properties.takes_delete_files(settings)
        return PositionDeletes(self.data.folder, self._root, self._prefix, codec, can_write)

    @cached_property
    def _delete_index(self) -> DeleteIndex:
        entries = [entry for entry in self._live if entry.file.content == POSITION_DELETES]
        data_files = frozenset(file.path for file, *_ in self._live if file.content == DATA)
        return DeleteIndex(self._deletes, entries, data_files)

    @cached_property
    def _no_partition(self) -> str:
        """The text of the partition that `DataFile` leaves empty. It fits only a default spec that has no fields."""
        return self._spec.text_of(())

    def _stored_files(self, schema: TableSchema) -> Iterator[StoredFile]:
        ids, names = {field["name"]: field["id"] for field in self._fields}, self.data.order(schema.key_names)
        columns = tuple((name, ids[name], str(self._lake_types[name])) for name in names)
        for file in (file for file, *_ in self._live if file.content == DATA):
            delete_files, deleted = self._delete_index.delete_files_of(file.path)
            name, partition = (
                self._deletes.name(file.path),
                file.partition if file.partition != self._no_partition else "",
            )
            yield StoredFile(
                name, file.size, _bounds(file, columns), file.rows, min(deleted, file.rows), delete_files, partition
            )

    def _commit_edit(self, edit: Edit, replaced: frozenset[str] = frozenset()) -> None:
        """Commit the edit. `replaced` has the paths of delete files that it makes needless."""
        added = [self._content_file(file) for file in edit.added]
        if not (edit.removed or edit.delete_files or replaced):
            # Joining delete files would make this an overwrite, which incremental readers skip or refuse.
            self._commit(added, set(), edit.changes_rows, delete_if_lost=edit.added)
            return
        delete_files: dict[DataFile, list[str]] = defaultdict(list)  # each with the paths of its data files
        for name, file in edit.delete_files.items():
            delete_files[file].append(self._deletes.path(name))
        removed = set(map(self._deletes.path, edit.removed))
        settled = removed.union(*(paths for file, paths in delete_files.items() if is_full_list(file.name)))
        obsolete, joined = self._delete_index.plan_cleanup(frozenset(settled))
        recent = in_threads(lambda text: self._deletes.write_recent(joined[text], text), [*joined], self.data.threads)
        delete_files |= {file: list(joined[file.partition]) for file in recent}
        added += [self._content_file(file, paths) for file, paths in delete_files.items()]
        gone = removed | obsolete | replaced
        self._commit(added, gone, edit.changes_rows, delete_if_lost=[*edit.added, *delete_files])
        deletes.forget(obsolete)

    def _commit(
        self,
        added: Sequence[ContentFile],
        removed_paths: Collection[str],
        changes_rows: bool = True,
        more_summary: Mapping[str, str] | None = None,
        delete_if_lost: Sequence[DataFile] = (),
    ) -> None:
        """Commit a snapshot. If it can never land, delete its manifests and the files in `delete_if_lost`."""
        folder = self._folder_at(self.metadata.metadata_location)
        writer = SnapshotWriter(folder, self.metadata)
        manifests = writer.write_manifests(self._manifests, added, removed_paths)
        failpoint("iceberg.manifests", table=self.operations.key)
        removed = [file for file, *_ in self._live if file.path in removed_paths]
        live = (entry.file for manifest in manifests for entry in manifest.entries)
        summary = {**summary_of(added, removed, live, changes_rows), **(more_summary or {})}
        snapshot = writer.write_list(manifests, summary)
        try:
            self.operations.add_snapshot(self.metadata, snapshot)
        except (LostRaceError, NeedsSparkError):
            # As orphans they would stay for a day, and `erase` could not remove them until then.
            with suppress(PermissionError):  # A catalog's keys may not allow deletes.
                folder.delete_files(writer.written, in_order=False)
                self.data.folder.delete_files([file.name for file in delete_if_lost], in_order=False)
            raise
        handles.remember_manifests(self.operations.key, self.metadata, snapshot["manifest-list"], manifests)

    def _content_file(self, file: DataFile, deletes_from: Sequence[str] = ()) -> ContentFile:
        """Describe a new file for a manifest. A delete file comes with the paths of its data files."""
        metrics = statistics.metrics(file.rows, file.statistics, self._metrics_modes)
        if deletes_from:  # Readers skip a delete file for every data file outside these bounds.
            for name, end in zip(BOUND_FIELDS, (min, max), strict=True):
                metrics[name][PATH_ID] = end(deletes_from).encode()
        record = {
            "content": POSITION_DELETES if deletes_from else DATA,
            "file_path": self._deletes.path(file.name),
            "file_format": "PARQUET",
            "record_count": file.rows,
            "file_size_in_bytes": file.size,
            **{name: [{"key": key, "value": value} for key, value in pairs.items()] for name, pairs in metrics.items()},
        }
        partition = file.partition or self._no_partition
        spec = self._spec_of(spec_id_in(partition))
        return ContentFile.of(record, spec, spec.values_in(partition))


def _bounds(file: ContentFile, columns: _Columns) -> Bounds:
    if columns not in file.bounds:
        record = avro.data_file_codec(file.spec.avro_type).decode(file.encoded)
        sides = [by_field_id(record, name) for name in BOUND_FIELDS]
        pairs: dict[str, Any] = {
            name: tuple(statistics.decoded(lake_type, side.get(field_id)) for side in sides)
            for name, field_id, lake_type in columns
        }
        file.bounds[columns] = {name: pair for name, pair in pairs.items() if None not in pair}
    return file.bounds[columns]
