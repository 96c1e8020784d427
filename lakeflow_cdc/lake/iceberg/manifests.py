"""Reads the manifest lists and manifests of an Iceberg table in a folder."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from lakeflow_cdc.lake.files.edits import NeedsSparkError
from lakeflow_cdc.lake.iceberg import avro
from lakeflow_cdc.lake.iceberg.hadoop_commit import Json, Metadata
from lakeflow_cdc.lake.iceberg.schemas import current_spec
from lakeflow_cdc.lake.locations import normalized_location
from lakeflow_cdc.model.log.bounds import Bounds
from lakeflow_cdc.storage.folder import Folder

DATA, POSITION_DELETES, EQUALITY_DELETES = range(3)  # the content of a file
EXISTING, ADDED, DELETED = range(3)  # the status of an entry
PATH_ID, POSITION_ID = 2147483546, 2147483545  # the field ids of the columns of a delete file
BOUND_FIELDS = ("lower_bounds", "upper_bounds")


@dataclass(frozen=True, eq=False, slots=True)
class ContentFile:
    """A data file or a delete file, as a manifest describes it."""

    content: int
    path: str
    is_parquet: bool
    rows: int
    size: int
    partition: str | None
    referenced_data_file: str | None  # the path of the data file, if this file deletes from only one
    encoded: bytes  # the manifest's whole record of the file
    bounds: dict[object, Bounds] = field(default_factory=dict)  # a cache of decoded bounds, by the key's columns

    @classmethod
    def of(cls, record: avro.Record, partition: avro.PartitionField) -> "ContentFile":
        least, greatest = (by_field_id(record, name).get(PATH_ID) for name in BOUND_FIELDS)
        return cls(
            record.setdefault("content", DATA),
            record["file_path"],
            record["file_format"].upper() == "PARQUET",
            record["record_count"],
            record["file_size_in_bytes"],
            next(iter(record["partition"].values()), None),
            record.get("referenced_data_file") or (least.decode() if least and least == greatest else None),
            avro.data_file_codec(partition).encode(record),
        )


class Entry(NamedTuple):
    """A manifest's entry for one live file."""

    file: ContentFile
    snapshot_id: int  # of the commit that added the file
    sequence: int
    file_sequence: int | None


@dataclass(frozen=True, eq=False, slots=True)
class Manifest:
    path: str
    holds_deletes: bool
    encoded: bytes  # the manifest list's whole record of the manifest
    entries: Sequence[Entry]  # only those of the files that are still part of the table


def by_field_id(record: avro.Record, name: str) -> dict[int, bytes]:
    """Return one of a file's maps of statistics, which Avro holds as a list of pairs."""
    return {pair["key"]: pair["value"] for pair in record.get(name) or ()}


def name_in(table: Folder, path: str) -> str | None:
    """Return a file's name within the table's folder, or None if it lies elsewhere."""
    location, prefix = path if path.startswith("/") else normalized_location(path), f"{table.location}/"
    return location[len(prefix) :] if location.startswith(prefix) else None


def manifest_paths(table: Folder, snapshot: Json) -> list[str]:
    return [record["manifest_path"] for record in _records_at(table, snapshot["manifest-list"])]


def file_paths(table: Folder, manifest: str) -> list[str]:
    """Return the paths of a manifest's live files."""
    return [entry["data_file"]["file_path"] for entry in _records_at(table, manifest) if entry["status"] != DELETED]


def partition_field(metadata: Metadata) -> avro.PartitionField:
    return next(((part["name"], part["field-id"]) for part in current_spec(metadata.head)["fields"]), None)


def read_manifests(table: Folder, metadata: Metadata, cached: Sequence[Manifest]) -> list[Manifest]:
    """Return the manifests of the current snapshot. A manifest never changes, so those in `cached` are not read."""
    if not metadata.current:
        return []
    by_path, partition = {manifest.path: manifest for manifest in cached}, partition_field(metadata)
    return [
        by_path.get(record["manifest_path"]) or _read_manifest(table, record, partition)
        for record in _records_at(table, metadata.current["manifest-list"])
    ]


def _read_manifest(table: Folder, listed: avro.Record, partition: avro.PartitionField) -> Manifest:
    """Read a manifest. Its entries inherit snapshot ids and sequence numbers from `listed`, its record in the list."""
    # A list from version 1 of the format lacks three fields, and older writers give the counts other names.
    listed = {"content": DATA, "sequence_number": 0, "min_sequence_number": 0} | {
        key.replace("_data_files_", "_files_"): value for key, value in listed.items()
    }

    def entry(record: avro.Record) -> Entry:
        sequence, file_sequence = record.get("sequence_number"), record.get("file_sequence_number")
        return Entry(
            ContentFile.of(record["data_file"], partition),
            listed["added_snapshot_id"] if record["snapshot_id"] is None else record["snapshot_id"],
            listed["sequence_number"] if sequence is None else sequence,
            listed["sequence_number"] if file_sequence is None and record["status"] == ADDED else file_sequence,
        )

    entries = [entry(record) for record in _records_at(table, listed["manifest_path"]) if record["status"] != DELETED]
    return Manifest(listed["manifest_path"], listed["content"] != DATA, avro.MANIFEST_FILE.encode(listed), entries)


def _records_at(table: Folder, path: str) -> Iterable[avro.Record]:
    if (name := name_in(table, path)) is None:
        raise NeedsSparkError("It has manifests in another folder.")
    return avro.read_records(table, name)
