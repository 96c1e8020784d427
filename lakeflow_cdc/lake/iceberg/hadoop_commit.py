"""The metadata files of an Iceberg table in a folder, kept as Iceberg's Hadoop catalog keeps them.

A commit edits the JSON itself, so that nothing that another engine has put there is lost.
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
_Pieces = Sequence[bytes | memoryview]

DELETES_OLD_VERSIONS = "write.metadata.delete-after-commit.enabled"
OLD_VERSIONS = "write.metadata.previous-versions-max"
KEPT_VERSIONS = 20
_HINT = "version-hint.text"
_MOST_TRIES = 5
_OPENING_BYTES = 4096  # in which every writer names the table's UUID and the time of the commit
_SNAPSHOTS, _LOG, _END = b',"snapshots":[', b'],"snapshot-log":[', b"]}"


@dataclass(frozen=True)
class Metadata:
    """One metadata file. Its history, which is nearly all of it, stays in the file."""

    number: int
    name: str
    fingerprint: int  # of its opening, since a table that is made anew repeats the names
    head: Json  # all but the snapshots and their log
    current: Json | None  # the snapshot
    snapshot_count: int
    history_at: tuple[slice, slice] | None = None  # the items of those two lists, in a file that this process wrote

    @property
    def properties(self) -> Mapping[str, str]:
        return dict(self.head.get("properties", {}))

    @property
    def is_compressed(self) -> bool:
        return ".gz." in self.name


def newest(table: Folder, known: Metadata | None = None) -> Metadata | None:
    """It gives `known` itself if that is still the newest. The folder is listed only if the hint is of no use."""
    folder = table / "metadata"
    if known and _is_newest(folder, known):
        return known
    number = _hinted(folder)
    while _name_of(folder, number + 1):  # the hint is written after a commit, so a crash leaves it stale
        number += 1
    for _ in range(_MOST_TRIES):
        if name := _name_of(folder, number):
            with suppress(FileNotFoundError):  # later commits have just removed it
                content = folder.read_file(name)
                return _described(number, name, content, _parsed(name, content))
        if not (number := _last_listed(folder)):
            return None
    raise OSError(f"Version {number} of {table.location} is listed, but cannot be opened.")


def document(table: Folder, metadata: Metadata) -> dict[str, Any]:
    """The whole of it."""
    return _parsed(metadata.name, _content(table, metadata))


def create(table: Folder, head: Json) -> Metadata:
    (table / "metadata").make()
    return _publish(table, None, head, [], [], None, 0)


def add_snapshot(table: Folder, base: Metadata, snapshot: Json) -> Metadata:
    snapshots: bytes | memoryview
    log: bytes | memoryview
    if base.history_at:
        content = memoryview(_content(table, base))
        snapshots, log = (content[part] for part in base.history_at)
    else:
        whole = document(table, base)
        snapshots, log = (_items(whole.get(key, [])) for key in ("snapshots", "snapshot-log"))
    now, snapshot_id, refs = _time_after(base), snapshot["snapshot-id"], base.head.get("refs", {})
    head = {
        **base.head,
        "last-updated-ms": now,
        "last-sequence-number": snapshot["sequence-number"],
        "current-snapshot-id": snapshot_id,
        "refs": refs | {"main": refs.get("main", {"type": "branch"}) | {"snapshot-id": snapshot_id}},
    }
    snapshot = {**snapshot, "timestamp-ms": now}
    logged = _with_item(log, {"timestamp-ms": now, "snapshot-id": snapshot_id})
    return _publish(table, base, head, _with_item(snapshots, snapshot), logged, snapshot, base.snapshot_count + 1)


def refs_of(head: Json) -> dict[str, int]:
    """The snapshot of each branch and tag. An old writer lists none."""
    current = head.get("current-snapshot-id")
    refs = {name: ref["snapshot-id"] for name, ref in head.get("refs", {}).items()}
    return refs if current in (None, -1) else refs | {MAIN: head["current-snapshot-id"]}


def remove_snapshots(table: Folder, base: Metadata, whole: Json, ids: Collection[int], tagged: int | None) -> Metadata:
    """`whole` is the document of `base`, but for its properties and refs. Our tag goes to `tagged`, or is dropped."""
    kept = [snapshot for snapshot in whole.get("snapshots", ()) if snapshot["snapshot-id"] not in ids]
    # The log loses all before a gap, or a read as of a time within the gap would get an earlier version.
    log = whole.get("snapshot-log", [])
    start = max((index + 1 for index, entry in enumerate(log) if entry["snapshot-id"] in ids), default=0)
    statistics = {
        key: [file for file in base.head[key] if file["snapshot-id"] not in ids]
        for key in ("statistics", "partition-statistics")
        if key in base.head
    }
    refs = {name: ref for name, ref in whole.get("refs", {}).items() if name != GAPS_TAG}
    if tagged is not None:
        age = int(GAPS_TAG_AGE.total_seconds()) * 1000
        refs[GAPS_TAG] = {"snapshot-id": tagged, "type": "tag", "max-ref-age-ms": age}
    changed = {"refs": refs, "properties": whole.get("properties", {}), "last-updated-ms": _time_after(base)}
    head = {**base.head, **statistics, **changed}
    return _publish(table, base, head, [_items(kept)], [_items(log[start:])], base.current, len(kept))


def checksum_of(name: str) -> str:
    """Hadoop writes one beside each file, and refuses a file that differs from it."""
    parent, slash, last = name.rpartition("/")
    return f"{parent}{slash}.{last}.crc"


def _publish(
    table: Folder, base: Metadata | None, head: Json, snapshots: _Pieces, log: _Pieces, current: Json | None, count: int
) -> Metadata:
    folder, number = table / "metadata", base.number + 1 if base else 1
    name, old = f"v{number}.metadata.json", list[str]()
    if base:
        logged = {"timestamp-ms": base.head["last-updated-ms"], "metadata-file": (folder / base.name).location}
        earlier, most = [*head.get("metadata-log", ()), logged], max(int(base.properties.get(OLD_VERSIONS, 100)), 1)
        head = {**head, "metadata-log": earlier[-most:]}
        if base.properties.get(DELETES_OLD_VERSIONS, "").lower() == "true":
            old = [entry["metadata-file"].rpartition("/")[2] for entry in earlier[:-most]]
    opening = _encoded(head)[:-1] + _SNAPSHOTS
    content = b"".join([opening, *snapshots, _LOG, *log, _END])
    failpoint("iceberg.commit", table=table.location)
    # The name is free again once that version has been removed as old, so the name alone does not tell.
    is_on_top = _is_newest(folder, base) if base else not _last_listed(folder)
    if not (is_on_top and (folder.create_if_absent(name, content) or _holds(folder, name, content))):
        raise LostRaceError(f"Another writer made version {number} of {table.location}.")
    failpoint("iceberg.committed", table=table.location)
    hinted = _hinted(folder)
    # After a long pause since the check above, other writers may have used this name and removed it again.
    if base and hinted > number and _opening(folder, base.name) is None:
        raise TimeoutError(f"Other writers have overtaken version {number} of {table.location}, so it may be lost.")
    folder.delete_files([checksum_of(_HINT)])
    folder.replace_file(_HINT, str(max(number, hinted)).encode())
    failpoint("iceberg.hinted", table=table.location)
    folder.delete_files([*old, *map(checksum_of, old)])
    middle = len(opening) + sum(map(len, snapshots))
    history_at = slice(len(opening), middle), slice(middle + len(_LOG), -len(_END))
    return Metadata(number, name, hash(content[:_OPENING_BYTES]), head, current, count, history_at)


def _holds(folder: Folder, name: str, content: bytes) -> bool:
    """NFS repeats a request whose answer was lost, and then reports that the file exists."""
    with suppress(FileNotFoundError):
        return folder.read_file(name) == content
    return False


def _is_newest(folder: Folder, known: Metadata) -> bool:
    """A later version may have been removed as old while this one was left behind, and then the hint is past it."""
    if _name_of(folder, known.number + 1) or _hinted(folder) > known.number:
        return False
    return hash(_opening(folder, known.name)) == known.fingerprint


def _opening(folder: Folder, name: str) -> bytes | None:
    with suppress(FileNotFoundError, NotADirectoryError):
        return folder.read_file(name, range(_OPENING_BYTES))
    return None


def _hinted(folder: Folder) -> int:
    with suppress(OSError, ValueError):
        return int(folder.read_file(_HINT))
    return 0


def _name_of(folder: Folder, number: int) -> str | None:
    names = f"v{number}.metadata.json", f"v{number}.gz.metadata.json"
    return next((name for name in names if _opening(folder, name) is not None), None)


def _last_listed(folder: Folder) -> int:
    found = (re.fullmatch(r"v(\d+)(\.gz)?\.metadata\.json", name) for name in folder.names())
    return max((int(version[1]) for version in found if version), default=0)


def _content(table: Folder, metadata: Metadata) -> bytes:
    with suppress(FileNotFoundError):
        content = (table / "metadata").read_file(metadata.name)
        if hash(content[:_OPENING_BYTES]) == metadata.fingerprint:
            return content
    raise LostRaceError(f"Version {metadata.number} of {table.location} is gone.")


def _parsed(name: str, content: bytes) -> dict[str, Any]:
    return dict(json.loads(gzip.decompress(content) if ".gz." in name else content))


def _described(number: int, name: str, content: bytes, whole: Json) -> Metadata:
    head = {key: value for key, value in whole.items() if key not in ("snapshots", "snapshot-log")}
    snapshots = whole.get("snapshots", ())
    current = next((item for item in snapshots if item["snapshot-id"] == head.get("current-snapshot-id")), None)
    return Metadata(number, name, hash(content[:_OPENING_BYTES]), head, current, len(snapshots))


def _time_after(base: Metadata) -> int:
    return max(time.time_ns() // 10**6, int(base.head["last-updated-ms"]) + 1)


def _encoded(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _items(values: list[Json]) -> bytes:
    return _encoded(values)[1:-1]


def _with_item(items: bytes | memoryview, item: Json) -> _Pieces:
    return [items, b",", _encoded(item)] if items else [_encoded(item)]
