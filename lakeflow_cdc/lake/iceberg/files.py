"""The fast path's view of an Iceberg table in a folder: its live files, and commits that change them with no JVM."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa

from lakeflow_cdc.lake.files.edits import DataFile, Edit, NeedsSparkError
from lakeflow_cdc.lake.files.parquet import ParquetFiles
from lakeflow_cdc.lake.files.table import FileTable, StoredFile, TableFiles
from lakeflow_cdc.lake.iceberg import avro, deletes, hadoop_commit, handles, schemas, statistics
from lakeflow_cdc.lake.iceberg.deletes import DeleteIndex, PositionDeletes, is_full_list
from lakeflow_cdc.lake.iceberg.hadoop_commit import Json, Metadata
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
    partition_field,
)
from lakeflow_cdc.lake.iceberg.snapshot_writer import SnapshotWriter, summary_of
from lakeflow_cdc.lake.iceberg.table import METRICS, PROPERTIES, SMALL_ROW_GROUPS
from lakeflow_cdc.lake.protocol import LostRaceError
from lakeflow_cdc.model.log.bounds import Bounds
from lakeflow_cdc.model.schema.table import Column, TableSchema
from lakeflow_cdc.storage.folder import Folder
from lakeflow_cdc.telemetry.failpoints import failpoint

_COMPRESSION = {"write.parquet.compression-codec": "zstd"}  # Iceberg gives this to each new table.
_WRITER_PREFIXES = ("write.", "schema.", "encryption.")  # of the properties that a writer must honour
_OUR_SETTINGS = {key: value for key, value in (PROPERTIES | _COMPRESSION).items() if key.startswith(_WRITER_PREFIXES)}
_KeyColumns = tuple[tuple[str, int, str], ...]  # the name, field id and lake type of each


def create(folder: Folder, columns: Sequence[Column], properties: Mapping[str, str], partition: str = "") -> None:
    """Create an empty table in the folder, partitioned by the values of the column `partition` if one is given."""
    head = schemas.new_table(folder.location, columns, {**_COMPRESSION, **properties}, partition)
    handles.remember(folder, hadoop_commit.create(folder, head), manifests=())


@dataclass(frozen=True)
class IcebergFiles:
    """One version of a table. A commit lands on top of that version, or else raises LostRaceError."""

    folder: Folder
    metadata: Metadata

    def why_not_fast_path(self, schema: TableSchema | None = None, partition_columns: Sequence[str] = ()) -> str | None:
        """Return why only Spark may write this version of the table, or None if the fast path may.

        With no `schema`, the question is only whether files may be appended, which asks less than changing rows does.
        The table must be partitioned by the values of exactly `partition_columns`.
        """
        head = self.metadata.head
        if head["format-version"] != 2 or self.metadata.is_compressed:
            return "Its metadata is compressed, or is not in version 2 of the format."
        if head["location"] != self.folder.location:
            return "Its metadata names another location."
        if not self._has_our_writer_settings:
            return "It has a property that asks more of a writer."
        if not self._is_partitioned_by(partition_columns):
            return "It has partitions, or has had some."
        if head["default-sort-order-id"]:
            return "It has a sort order."
        if not all(self._lake_types.values()):
            return "It has a required column, or one of a type that only Spark writes."
        if schema is None:
            return None
        if self._lake_types != {column.name: column.lake_type for column in schema.landed_columns}:
            return "Its columns are not just those of its source."
        prefix = self._path("")
        if not all(
            file.is_parquet and file.content != EQUALITY_DELETES and file.path.startswith(prefix)
            for file, *_ in self._live
        ):
            return "It has equality deletes, or files of another type or in another folder."
        return None

    @cached_property
    def data(self) -> ParquetFiles:
        (self.folder / "data").make()
        fields = {field["name"]: schemas.arrow_field(field) for field in self._fields}
        return ParquetFiles(self.folder, statistics.describe, "data/", "zstd", fields)

    def append(self, files: Sequence[DataFile], more_summary: Mapping[str, str]) -> None:
        self._commit([self._content_file(file) for file in files], set(), more_summary=more_summary)

    def file_table(self, schema: TableSchema) -> FileTable:
        if reason := self.why_not_fast_path(schema):
            raise NeedsSparkError(reason)
        files = TableFiles(schema, list(self._stored_files(schema)), self.data, self._delete_index.deletes)
        return FileTable(files, self._commit_edit)

    def accepts_put(self, rows: pa.Table, partition: str) -> bool:
        lake_types = {column.name: column.lake_type for column in schemas.columns_of(rows)}
        return not self.why_not_fast_path(partition_columns=[partition]) and self._lake_types == lake_types

    def put(self, rows: pa.Table, partition: str, replace: bool) -> None:
        """Add rows that share one value of the column `partition`. With `replace`, that value's other rows go."""
        value = rows[partition][0].as_py()
        removed = {entry.file.path for entry in self._live if replace and entry.file.partition == value}
        file = self.data.write([rows])
        assert file
        self._commit([self._content_file(file, partition=value)], removed, delete_if_lost=[file])

    @property
    def _has_our_writer_settings(self) -> bool:
        settings = {
            key: value
            for key, value in self.metadata.properties.items()
            if key.startswith(_WRITER_PREFIXES) and key not in SMALL_ROW_GROUPS  # Our row groups are always small.
        }
        return settings == _OUR_SETTINGS | {key: "full" for key in settings if key.startswith(METRICS)}

    def _is_partitioned_by(self, columns: Sequence[str]) -> bool:
        """Return whether the table has only one partition spec, and that spec is the values of these columns."""
        names = {field["id"]: field["name"] for field in self._fields}
        specs = [
            [(field["name"], names.get(field["source-id"]), field["transform"]) for field in spec["fields"]]
            for spec in self.metadata.head["partition-specs"]
        ]
        return specs == [[(name, name, "identity") for name in columns]]

    @cached_property
    def _fields(self) -> Sequence[Json]:
        return list(schemas.current_schema(self.metadata.head)["fields"])

    @cached_property
    def _lake_types(self) -> dict[str, str | None]:
        return {field["name"]: schemas.lake_type_of(field) for field in self._fields}

    @cached_property
    def _manifests(self) -> Sequence[Manifest]:
        return handles.manifests_of(self.folder, self.metadata)

    @cached_property
    def _live(self) -> Sequence[Entry]:
        return [entry for manifest in self._manifests for entry in manifest.entries]

    @cached_property
    def _delete_index(self) -> DeleteIndex:
        entries = [entry for entry in self._live if entry.file.content == POSITION_DELETES]
        data_files = frozenset(file.path for file, *_ in self._live if file.content == DATA)
        return DeleteIndex(PositionDeletes(self.folder), entries, data_files)

    def _stored_files(self, schema: TableSchema) -> Iterator[StoredFile]:
        ids, name_start = {field["name"]: field["id"] for field in self._fields}, len(self._path(""))
        key = tuple((name, ids[name], str(self._lake_types[name])) for name in schema.key_names)
        for file in (file for file, *_ in self._live if file.content == DATA):
            delete_files, deleted = self._delete_index.delete_files_of(file.path)
            name, bounds = file.path[name_start:], _key_bounds(file, key)
            yield StoredFile(name, file.size, bounds, file.rows, min(deleted, file.rows), delete_files)

    def _commit_edit(self, edit: Edit) -> None:
        added = [self._content_file(file) for file in edit.added]
        if not (edit.removed or edit.delete_files):
            # Joining delete files would make this an overwrite, which incremental readers skip or refuse.
            self._commit(added, set(), edit.changes_rows, delete_if_lost=edit.added)
            return
        delete_files: dict[DataFile, list[str]] = defaultdict(list)  # each with the paths of its data files
        for name, file in edit.delete_files.items():
            delete_files[file].append(self._path(name))
        removed = {self._path(name) for name in edit.removed}
        settled = removed.union(*(paths for file, paths in delete_files.items() if is_full_list(file.name)))
        obsolete, joined = self._delete_index.plan_cleanup(frozenset(settled))
        if joined:
            delete_files[self._delete_index.deletes.write_recent(joined)] = list(joined)
        added += [self._content_file(file, paths) for file, paths in delete_files.items()]
        self._commit(added, removed | obsolete, edit.changes_rows, delete_if_lost=[*edit.added, *delete_files])
        deletes.forget(obsolete)

    def _commit(
        self,
        added: Sequence[ContentFile],
        removed_paths: Collection[str],
        changes_rows: bool = True,
        more_summary: Mapping[str, str] | None = None,
        delete_if_lost: Sequence[DataFile] = (),
    ) -> None:
        """Commit a snapshot. If another writer comes first, delete its manifests and the files in `delete_if_lost`."""
        writer = SnapshotWriter(self.folder, self.metadata)
        manifests = writer.write_manifests(self._manifests, added, removed_paths)
        failpoint("iceberg.manifests", table=self.folder.location)
        removed = [file for file, *_ in self._live if file.path in removed_paths]
        live = (entry.file for manifest in manifests for entry in manifest.entries)
        summary = {**summary_of(added, removed, live, changes_rows), **(more_summary or {})}
        try:
            metadata = hadoop_commit.add_snapshot(self.folder, self.metadata, writer.write_list(manifests, summary))
        except LostRaceError:
            # As orphans they would stay for a day, and `erase` could not remove them until then.
            self.folder.delete_files([*writer.written, *(file.name for file in delete_if_lost)])
            raise
        handles.remember(self.folder, metadata, manifests)

    def _content_file(
        self, file: DataFile, deletes_from: Sequence[str] = (), partition: str | None = None
    ) -> ContentFile:
        """Describe a new file for a manifest. A delete file comes with the paths of its data files."""
        metrics: dict[str, Any] = statistics.metrics(file.rows, file.statistics)
        if deletes_from:  # Readers skip a delete file for every data file outside these bounds.
            for name, end in zip(BOUND_FIELDS, (min, max), strict=True):
                metrics[name][PATH_ID] = end(deletes_from).encode()
        field = partition_field(self.metadata)
        record = {
            "content": POSITION_DELETES if deletes_from else DATA,
            "file_path": self._path(file.name),
            "file_format": "PARQUET",
            "partition": {field[0]: partition} if field else {},
            "record_count": file.rows,
            "file_size_in_bytes": file.size,
            **{name: [{"key": key, "value": value} for key, value in pairs.items()] for name, pairs in metrics.items()},
        }
        return ContentFile.of(record, field)

    def _path(self, name: str) -> str:
        return f"{self.folder.location}/{name}"


def _key_bounds(file: ContentFile, key: _KeyColumns) -> Bounds:
    if key not in file.bounds:
        record = avro.data_file_codec(None).decode(file.encoded)
        sides = [by_field_id(record, name) for name in BOUND_FIELDS]
        pairs: dict[str, Any] = {
            name: tuple(statistics.decoded(lake_type, side.get(field_id)) for side in sides)
            for name, field_id, lake_type in key
        }
        file.bounds[key] = {name: pair for name, pair in pairs.items() if None not in pair}
    return file.bounds[key]
