"""Reads and commits the metadata files of an Iceberg table in a folder, in the layout of Iceberg's Hadoop catalog.

A commit edits the JSON itself, so that it keeps whatever another engine has put there. The snapshots and their log are
nearly all of that JSON. They are written last, so that the next commit can copy them as bytes and need not parse them.
"""

import gzip
import json
import re
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from lakeflow_cdc.lake.iceberg.history import GAPS_TAG, GAPS_TAG_AGE, MAIN
from lakeflow_cdc.lake.protocol import LostRaceError
from lakeflow_cdc.storage.folder import Folder
from lakeflow_cdc.telemetry.failpoints import failpoint

Json = Mapping[str, Any]
_Bytes = bytes | memoryview

DELETES_OLD_VERSIONS = "write.metadata.delete-after-commit.enabled"
OLD_VERSIONS = "write.metadata.previous-versions-max"
KEPT_VERSIONS = 20
VERSION_HINT = "version-hint.text"
_MAX_TRIES = 5
_PREFIX_BYTES = 4096  # Every writer puts the table's UUID and the time of the commit this near the start.
_HISTORY_KEYS = ("snapshots", "snapshot-log")
_SNAPSHOTS_START, _LOG_START, _END = b',"snapshots":[', b'],"snapshot-log":[', b"]}"


@dataclass(frozen=True)
class Metadata:
    """One metadata file, without its snapshots and their log. `read_document` gives those too."""

    number: int
    name: str
    fingerprint: int  # of the file's first bytes, since a table that is made anew repeats the names
    head: Json  # all other keys of the file
    current: Json | None  # the current snapshot
    snapshot_count: int
    history_at: tuple[slice, slice] | None = None  # where the items of those two lists lie, if this process wrote them

    @property
    def properties(self) -> Mapping[str, str]:
        return dict(self.head.get("properties", {}))

    @property
    def is_compressed(self) -> bool:
        return ".gz." in self.name


def newest(table: Folder, cached: Metadata | None = None) -> Metadata | None:
    """Return the newest metadata, which may be `cached` itself. The folder is listed only if the hint is of no use."""
    folder = table / "metadata"
    if cached and _is_newest(folder, cached):
        return cached
    number = _hinted_number(folder)
    while _name_of(folder, number + 1):  # The hint is written after a commit, so a crash leaves it stale.
        number += 1
    for _ in range(_MAX_TRIES):
        if name := _name_of(folder, number):
            with suppress(FileNotFoundError):  # Later commits have just removed the file.
                return _metadata_of(number, name, folder.read_file(name))
        if not (number := _last_listed_number(folder)):
            return None
    raise OSError(f"Version {number} of {table.location} is listed, but cannot be opened.")


def read_document(table: Folder, metadata: Metadata) -> dict[str, Any]:
    """Read and parse the whole metadata file. Raise LostRaceError if it is gone."""
    return _parsed(metadata.name, _read_content(table, metadata))


def refs_of(head: Json) -> dict[str, int]:
    """Return the snapshot of each branch and tag. Old writers list no refs, and name only the current snapshot."""
    current = head.get("current-snapshot-id")
    refs = {name: ref["snapshot-id"] for name, ref in head.get("refs", {}).items()}
    return refs if current in (None, -1) else refs | {MAIN: head["current-snapshot-id"]}


def checksum_of(name: str) -> str:
    """Return the name of the checksum that Hadoop keeps beside a file. Hadoop refuses a file that differs from it."""
    parent, slash, last = name.rpartition("/")
    return f"{parent}{slash}.{last}.crc"


def create(table: Folder, head: Json) -> Metadata:
    (table / "metadata").make()
    return _commit(table, None, head, [], [], None, 0)


def add_snapshot(table: Folder, base: Metadata, snapshot: Json) -> Metadata:
    """Commit the snapshot as the current one. Raise LostRaceError unless `base` is the newest version."""
    snapshots, log = _history_bytes(table, base)
    now, snapshot_id, refs = _time_after(base), snapshot["snapshot-id"], base.head.get("refs", {})
    head = {
        **base.head,
        "last-updated-ms": now,
        "last-sequence-number": snapshot["sequence-number"],
        "current-snapshot-id": snapshot_id,
        "refs": refs | {MAIN: refs.get(MAIN, {"type": "branch"}) | {"snapshot-id": snapshot_id}},
    }
    snapshot = {**snapshot, "timestamp-ms": now}
    longer_log = _with_item(log, {"timestamp-ms": now, "snapshot-id": snapshot_id})
    return _commit(table, base, head, _with_item(snapshots, snapshot), longer_log, snapshot, base.snapshot_count + 1)


def remove_snapshots(
    table: Folder, base: Metadata, document: Json, ids: Collection[int], gaps_tag: int | None
) -> Metadata:
    """Commit `document` without the snapshots `ids`. The document is `base`'s, except for its properties and refs.

    The gaps tag moves to the snapshot `gaps_tag`, or is dropped if that is None.
    """
    kept = [snapshot for snapshot in document.get("snapshots", ()) if snapshot["snapshot-id"] not in ids]
    # The log loses all entries before a gap. Otherwise a read as of a time within the gap would get an earlier version.
    log = document.get("snapshot-log", [])
    start = max((index + 1 for index, entry in enumerate(log) if entry["snapshot-id"] in ids), default=0)
    statistics = {
        key: [file for file in base.head[key] if file["snapshot-id"] not in ids]
        for key in ("statistics", "partition-statistics")
        if key in base.head
    }
    refs = {name: ref for name, ref in document.get("refs", {}).items() if name != GAPS_TAG}
    if gaps_tag is not None:
        age = int(GAPS_TAG_AGE.total_seconds()) * 1000
        refs[GAPS_TAG] = {"snapshot-id": gaps_tag, "type": "tag", "max-ref-age-ms": age}
    changed = {"refs": refs, "properties": document.get("properties", {}), "last-updated-ms": _time_after(base)}
    head = {**base.head, **statistics, **changed}
    return _commit(table, base, head, [_items(kept)], [_items(log[start:])], base.current, len(kept))


def _commit(
    table: Folder,
    base: Metadata | None,
    head: Json,
    snapshots: Sequence[_Bytes],
    log: Sequence[_Bytes],
    current: Json | None,
    snapshot_count: int,
) -> Metadata:
    """Write the version after `base`. `snapshots` and `log` are the JSON items of those lists, in pieces."""
    folder, number = table / "metadata", base.number + 1 if base else 1
    name, old_versions = f"v{number}.metadata.json", list[str]()
    if base:
        metadata_log, old_versions = _metadata_log_after(folder, base)
        head = {**head, "metadata-log": metadata_log}
    start = _encoded(head)[:-1] + _SNAPSHOTS_START
    content = b"".join([start, *snapshots, _LOG_START, *log, _END])
    failpoint("iceberg.commit", table=table.location)
    # A free name alone proves nothing, since it is free again once that version has been removed as old.
    is_next = _is_newest(folder, base) if base else not _last_listed_number(folder)
    if not (is_next and (folder.create_if_absent(name, content) or _has_content(folder, name, content))):
        raise LostRaceError(f"Another writer made version {number} of {table.location}.")
    failpoint("iceberg.committed", table=table.location)
    hinted = _hinted_number(folder)
    # After a long pause since the check above, other writers may have used this name and removed it again.
    if base and hinted > number and _read_prefix(folder, base.name) is None:
        raise TimeoutError(f"Other writers have overtaken version {number} of {table.location}, so it may be lost.")
    folder.delete_files([checksum_of(VERSION_HINT)])
    folder.replace_file(VERSION_HINT, str(max(number, hinted)).encode())
    failpoint("iceberg.hinted", table=table.location)
    folder.delete_files([*old_versions, *map(checksum_of, old_versions)])
    snapshots_end = len(start) + sum(map(len, snapshots))
    history_at = slice(len(start), snapshots_end), slice(snapshots_end + len(_LOG_START), -len(_END))
    return Metadata(number, name, _fingerprint(content), head, current, snapshot_count, history_at)


def _metadata_log_after(folder: Folder, base: Metadata) -> tuple[list[Json], list[str]]:
    """Return the log of earlier metadata files for the version after `base`, and the names of the files to delete."""
    latest = {"timestamp-ms": base.head["last-updated-ms"], "metadata-file": (folder / base.name).location}
    entries, max_entries = (
        [*base.head.get("metadata-log", ()), latest],
        max(int(base.properties.get(OLD_VERSIONS, 100)), 1),
    )
    deletes_old = base.properties.get(DELETES_OLD_VERSIONS, "").lower() == "true"
    return entries[-max_entries:], [
        entry["metadata-file"].rpartition("/")[2] for entry in entries[:-max_entries] if deletes_old
    ]


def _history_bytes(table: Folder, metadata: Metadata) -> list[_Bytes]:
    """Return the JSON items of the snapshots, and those of their log."""
    if metadata.history_at:
        content = memoryview(_read_content(table, metadata))
        return [content[part] for part in metadata.history_at]
    document = read_document(table, metadata)
    return [_items(document.get(key, [])) for key in _HISTORY_KEYS]


def _has_content(folder: Folder, name: str, content: bytes) -> bool:
    # NFS repeats a request whose answer was lost, and then reports that our own file exists.
    with suppress(FileNotFoundError):
        return folder.read_file(name) == content
    return False


def _is_newest(folder: Folder, cached: Metadata) -> bool:
    # A crash may leave this version behind while the next is removed as old. The hint is then past both.
    if _name_of(folder, cached.number + 1) or _hinted_number(folder) > cached.number:
        return False
    prefix = _read_prefix(folder, cached.name)
    return prefix is not None and _fingerprint(prefix) == cached.fingerprint


def _fingerprint(content: bytes) -> int:
    return hash(content[:_PREFIX_BYTES])


def _read_prefix(folder: Folder, name: str) -> bytes | None:
    with suppress(FileNotFoundError, NotADirectoryError):
        return folder.read_file(name, range(_PREFIX_BYTES))
    return None


def _hinted_number(folder: Folder) -> int:
    with suppress(OSError, ValueError):
        return int(folder.read_file(VERSION_HINT))
    return 0


def _name_of(folder: Folder, number: int) -> str | None:
    names = f"v{number}.metadata.json", f"v{number}.gz.metadata.json"
    return next((name for name in names if _read_prefix(folder, name) is not None), None)


def _last_listed_number(folder: Folder) -> int:
    matches = (re.fullmatch(r"v(\d+)(\.gz)?\.metadata\.json", name) for name in folder.names())
    return max((int(match[1]) for match in matches if match), default=0)


def _read_content(table: Folder, metadata: Metadata) -> bytes:
    with suppress(FileNotFoundError):
        content = (table / "metadata").read_file(metadata.name)
        if _fingerprint(content) == metadata.fingerprint:
            return content
    raise LostRaceError(f"Version {metadata.number} of {table.location} is gone.")


def _parsed(name: str, content: bytes) -> dict[str, Any]:
    return dict(json.loads(gzip.decompress(content) if ".gz." in name else content))


def _metadata_of(number: int, name: str, content: bytes) -> Metadata:
    document = _parsed(name, content)
    head = {key: value for key, value in document.items() if key not in _HISTORY_KEYS}
    snapshots, current_id = document.get("snapshots", ()), head.get("current-snapshot-id")
    current = next((snapshot for snapshot in snapshots if snapshot["snapshot-id"] == current_id), None)
    return Metadata(number, name, _fingerprint(content), head, current, len(snapshots))


def _time_after(base: Metadata) -> int:
    return max(time.time_ns() // 10**6, int(base.head["last-updated-ms"]) + 1)


def _encoded(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _items(values: list[Json]) -> bytes:
    return _encoded(values)[1:-1]


def _with_item(items: _Bytes, item: Json) -> list[_Bytes]:
    return [items, b",", _encoded(item)] if items else [_encoded(item)]
