"""Makes and changes a plain Iceberg table in a folder, with no JVM."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa

from lakeflow_cdc.lake.files.edits import DataFile, Edit, NeedsSparkError
from lakeflow_cdc.lake.files.parquet import ParquetFiles
from lakeflow_cdc.lake.files.table import FileTable, StoredFile, TableFiles
from lakeflow_cdc.lake.iceberg import avro, deletes, hadoop_commit, schemas, statistics
from lakeflow_cdc.lake.iceberg.deletes import DeleteIndex, PositionDeletes, is_full_list
from lakeflow_cdc.lake.iceberg.hadoop_commit import Json, Metadata
from lakeflow_cdc.lake.iceberg.manifests import (
    DATA,
    EQUALITY_DELETES,
    PATH_ID,
    POSITION_DELETES,
    ContentFile,
    Entry,
    Manifest,
    SnapshotWriter,
    ends_in,
    partition_field,
    read_manifests,
    summary_of,
)
from lakeflow_cdc.lake.iceberg.table import METRICS, PROPERTIES, SMALL_ROW_GROUPS
from lakeflow_cdc.lake.protocol import LostRaceError
from lakeflow_cdc.model.bounds import Bounds
from lakeflow_cdc.model.schema import Column, TableSchema
from lakeflow_cdc.storage.cache import Cache
from lakeflow_cdc.storage.folder import Folder
from lakeflow_cdc.telemetry.failpoints import failpoint

_CODEC = {"write.parquet.compression-codec": "zstd"}  # which Iceberg gives each new table
_BEAR_ON_WRITERS = ("write.", "schema.", "encryption.")
_OUR_SETTINGS = {key: value for key, value in (PROPERTIES | _CODEC).items() if key.startswith(_BEAR_ON_WRITERS)}
_SIDES = ("lower_bounds", "upper_bounds")
_Key = tuple[tuple[str, int, str], ...]  # the name, id and lake type of each column


@dataclass(frozen=True)
class _Handle:
    """What this process last saw of a table."""

    metadata: Metadata
    manifests: Sequence[Manifest] = ()
    manifest_list: str | None = None  # that has just those manifests. It may be of an earlier snapshot.

    def keep(self, folder: Folder) -> None:
        files = sum(1000 + len(entry.file.encoded) for manifest in self.manifests for entry in manifest.entries)
        columns = sum(len(schema["fields"]) for schema in self.metadata.head.get("schemas", ()))
        _handles.put(folder.location, self, 30_000 + 400 * columns + files)


_handles: Cache[_Handle] = Cache(256 << 20)


def current_metadata(folder: Folder) -> Metadata | None:
    known = _handles.get(folder.location)
    metadata = hadoop_commit.newest(folder, known.metadata if known else None)
    if metadata and not (known and known.metadata is metadata):
        remember(folder, metadata)
    return metadata


def remember(folder: Folder, metadata: Metadata) -> None:
    known = _handles.get(folder.location) or _Handle(metadata)
    _Handle(metadata, known.manifests, known.manifest_list).keep(folder)


def create(folder: Folder, columns: Sequence[Column], properties: Mapping[str, str], partition: str = "") -> None:
    head = schemas.new_table(folder.location, columns, {**_CODEC, **properties}, partition)
    _Handle(hadoop_commit.create(folder, head)).keep(folder)


@dataclass(frozen=True)
class IcebergFiles:
    """One version of a table. A commit lands on top of that version, or not at all."""

    folder: Folder
    metadata: Metadata

    @property
    def is_plain(self) -> bool:
        return self._takes_our_files([])

    def takes_put(self, rows: pa.Table, partition: str) -> bool:
        lake_types = {column.name: column.lake_type for column in schemas.columns_of(rows)}
        return self._takes_our_files([partition]) and self._lake_types == lake_types

    def put(self, rows: pa.Table, partition: str, replace: bool) -> None:
        """As `LakeTable.put`."""
        value = rows[partition][0].as_py()
        removed = {entry.file.path for entry in self._live if replace and entry.file.partition == value}
        file = self.data.write([rows])
        assert file
        self._commit([self._described(file, partition=value)], removed, unused_if_lost=[file])

    def _takes_our_files(self, partitions: list[str]) -> bool:
        """Whether files may be written as we write them, given that the values of those columns partition it."""
        head, properties = self.metadata.head, self.metadata.properties
        if (head["format-version"], head["location"]) != (2, self.folder.location) or self.metadata.is_compressed:
            return False
        settings = {key: value for key, value in properties.items() if key.startswith(_BEAR_ON_WRITERS)}
        settings = {key: value for key, value in settings.items() if key not in SMALL_ROW_GROUPS}  # ours are small
        metrics = {key: "full" for key in settings if key.startswith(METRICS)}
        names = {field["id"]: field["name"] for field in self._fields}
        specs = [
            [(field["name"], names.get(field["source-id"]), field["transform"]) for field in spec["fields"]]
            for spec in head["partition-specs"]
        ]
        return (
            settings == _OUR_SETTINGS | metrics
            and specs == [[(name, name, "identity") for name in partitions]]
            and not head["default-sort-order-id"]
            and all(self._lake_types.values())
        )

    @cached_property
    def data(self) -> ParquetFiles:
        (self.folder / "data").make()
        fields = {field["name"]: schemas.arrow_field(field) for field in self._fields}
        return ParquetFiles(self.folder, statistics.describe, "data/", "zstd", fields)

    def append(self, files: Sequence[DataFile], notes: Mapping[str, str]) -> None:
        self._commit([self._described(file) for file in files], set(), notes=notes)

    def file_table(self, schema: TableSchema) -> FileTable:
        if self._lake_types != {column.name: column.lake_type for column in schema.landed_columns}:
            raise NeedsSparkError("Its columns are not just those of its source.")
        prefix = self._path("")
        if not all(
            file.is_parquet and file.content != EQUALITY_DELETES and file.path.startswith(prefix)
            for file, *_ in self._live
        ):
            raise NeedsSparkError("It has equality deletes, or files of another type or in another folder.")
        files = TableFiles(schema, list(self._stored(schema)), self.data, self._deletes.deletes)
        return FileTable(files, self._commit_edit)

    @cached_property
    def _fields(self) -> Sequence[Json]:
        return list(schemas.current_schema(self.metadata.head)["fields"])

    @cached_property
    def _lake_types(self) -> dict[str, str | None]:
        return {field["name"]: schemas.lake_type_of(field) for field in self._fields}

    @cached_property
    def _manifests(self) -> Sequence[Manifest]:
        known = _handles.get(self.folder.location) or _Handle(self.metadata)
        wanted = self.metadata.current["manifest-list"] if self.metadata.current else None
        if known.manifest_list != wanted:
            known = _Handle(known.metadata, read_manifests(self.folder, self.metadata, known.manifests), wanted)
            known.keep(self.folder)
        return known.manifests

    @cached_property
    def _live(self) -> Sequence[Entry]:
        return [entry for manifest in self._manifests for entry in manifest.entries]

    @cached_property
    def _deletes(self) -> DeleteIndex:
        entries = [entry for entry in self._live if entry.file.content == POSITION_DELETES]
        data_files = frozenset(file.path for file, *_ in self._live if file.content == DATA)
        return DeleteIndex(PositionDeletes(self.folder), entries, data_files)

    def _stored(self, schema: TableSchema) -> Iterator[StoredFile]:
        ids, start = {field["name"]: field["id"] for field in self._fields}, len(self._path(""))
        key = tuple((name, ids[name], str(self._lake_types[name])) for name in schema.key_names)
        for file in (file for file, *_ in self._live if file.content == DATA):
            names, deleted = self._deletes.files_of(file.path)
            yield StoredFile(
                file.path[start:], file.size, _bounds(file, key), file.rows, min(deleted, file.rows), names
            )

    def _commit_edit(self, edit: Edit) -> None:
        if not (edit.removed or edit.delete_files):
            # Joining delete files would make this an overwrite, which incremental readers skip or refuse.
            self._commit(list(map(self._described, edit.added)), set(), edit.changes_rows, unused_if_lost=edit.added)
            return
        listed = defaultdict(list)
        for name, file in edit.delete_files.items():
            listed[file].append(self._path(name))
        removed = {self._path(name) for name in edit.removed}
        settled = removed.union(*(paths for file, paths in listed.items() if is_full_list(file.name)))
        outdated, joined = self._deletes.tidied(frozenset(settled))
        if joined:
            listed[self._deletes.deletes.write_recent(joined)] = list(joined)
        added = [*map(self._described, edit.added), *(self._described(file, paths) for file, paths in listed.items())]
        self._commit(added, removed | outdated, edit.changes_rows, unused_if_lost=[*edit.added, *listed])
        deletes.forget(outdated)

    def _commit(
        self,
        added: Sequence[ContentFile],
        removed: Collection[str],
        changes_rows: bool = True,
        notes: Mapping[str, str] | None = None,
        unused_if_lost: Sequence[DataFile] = (),
    ) -> None:
        writer = SnapshotWriter(self.folder, self.metadata)
        manifests = writer.manifests(self._manifests, added, removed)
        failpoint("iceberg.manifests", table=self.folder.location)
        gone = [file for file, *_ in self._live if file.path in removed]
        live = (entry.file for manifest in manifests for entry in manifest.entries)
        snapshot = writer.snapshot(manifests, {**summary_of(added, gone, live, changes_rows), **(notes or {})})
        try:
            metadata = hadoop_commit.add_snapshot(self.folder, self.metadata, snapshot)
        except LostRaceError:  # `erase` could not remove them for a day
            self.folder.delete_files([*writer.written, *(file.name for file in unused_if_lost)])
            raise
        _Handle(metadata, manifests, snapshot["manifest-list"]).keep(self.folder)

    def _described(self, file: DataFile, deletes_from: Sequence[str] = (), partition: str | None = None) -> ContentFile:
        metrics: dict[str, Any] = statistics.metrics(file.rows, file.statistics)
        if deletes_from:  # if the two are equal, a reader knows that no other data file needs it
            for side, end in zip(_SIDES, (min, max), strict=True):
                metrics[side][PATH_ID] = end(deletes_from).encode()
        by = partition_field(self.metadata)
        record = {
            "content": POSITION_DELETES if deletes_from else DATA,
            "file_path": self._path(file.name),
            "file_format": "PARQUET",
            "partition": {by[0]: partition} if by else {},
            "record_count": file.rows,
            "file_size_in_bytes": file.size,
            **{name: [{"key": key, "value": value} for key, value in pairs.items()] for name, pairs in metrics.items()},
        }
        return ContentFile.of(record, by)

    def _path(self, name: str) -> str:
        return f"{self.folder.location}/{name}"


def _bounds(file: ContentFile, key: _Key) -> Bounds:
    if key not in file.bounds:
        record = avro.data_file_form(None).decode(file.encoded)
        sides = [ends_in(record, side) for side in _SIDES]
        pairs: dict[str, Any] = {
            name: tuple(statistics.decoded(lake_type, side.get(field_id)) for side in sides)
            for name, field_id, lake_type in key
        }
        file.bounds[key] = {name: pair for name, pair in pairs.items() if None not in pair}
    return file.bounds[key]
