"""Caches the metadata of each Iceberg table in a folder, so that a step reads only what is new.

A handle is checked against the folder before each use, so it is right after any other writer's commit.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lakeflow_cdc.lake.iceberg import hadoop_commit
from lakeflow_cdc.lake.iceberg.hadoop_commit import Metadata
from lakeflow_cdc.lake.iceberg.manifests import Manifest, read_manifests
from lakeflow_cdc.storage.cache import Cache
from lakeflow_cdc.storage.folder import Folder

_TABLE_BYTES, _COLUMN_BYTES, _FILE_BYTES = 30_000, 400, 1000  # about what each takes in memory


@dataclass(frozen=True)
class _Handle:
    """What is cached of one table."""

    metadata: Metadata
    manifests: Sequence[Manifest] = ()
    manifest_list: str | None = None  # the path of the list of those manifests, which may be an earlier snapshot's

    @property
    def bytes(self) -> int:
        files = sum(_FILE_BYTES + len(entry.file.encoded) for manifest in self.manifests for entry in manifest.entries)
        columns = sum(len(schema["fields"]) for schema in self.metadata.head.get("schemas", ()))
        return _TABLE_BYTES + _COLUMN_BYTES * columns + files


_handles: Cache[_Handle] = Cache(256 << 20)


def current_metadata(table: Folder) -> Metadata | None:
    """Return the table's newest metadata, or None if it has none."""
    handle = _handles.get(table.location)
    metadata = hadoop_commit.newest(table, handle.metadata if handle else None)
    if metadata and not (handle and handle.metadata is metadata):
        remember(table, metadata)
    return metadata


def manifests_of(table: Folder, metadata: Metadata) -> Sequence[Manifest]:
    """Return the manifests of that version's current snapshot."""
    handle, manifest_list = _handles.get(table.location) or _Handle(metadata), _manifest_list_of(metadata)
    if handle.manifest_list != manifest_list:
        handle = _Handle(handle.metadata, read_manifests(table, metadata, handle.manifests), manifest_list)
        _handles.put(table.location, handle, handle.bytes)
    return handle.manifests


def remember(table: Folder, metadata: Metadata, manifests: Sequence[Manifest] | None = None) -> None:
    """Cache a new version, and the manifests of its current snapshot if they are known."""
    if manifests is None:
        handle = replace(_handles.get(table.location) or _Handle(metadata), metadata=metadata)
    else:
        handle = _Handle(metadata, manifests, _manifest_list_of(metadata))
    _handles.put(table.location, handle, handle.bytes)


def _manifest_list_of(metadata: Metadata) -> str | None:
    return metadata.current["manifest-list"] if metadata.current else None
