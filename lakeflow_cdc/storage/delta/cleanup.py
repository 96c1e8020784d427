"""Removes what a Delta table no longer needs, by its own retention. It commits nothing, so it disturbs no writer."""

import re
import time
from urllib.parse import unquote

from lakeflow_cdc.storage.delta import checkpoint as delta_checkpoint
from lakeflow_cdc.storage.delta.deletion_vectors import file_of
from lakeflow_cdc.storage.delta.log import COMMIT, DeltaLog
from lakeflow_cdc.storage.delta.snapshot import FILES_KEPT, LOG_KEPT
from lakeflow_cdc.storage.disk import DRAFT_PREFIX
from lakeflow_cdc.storage.file_ids import begun_at
from lakeflow_cdc.storage.folder import Folder

_ENTRY = re.compile(r"\.?(\d{20})\.")  # also matches Hadoop's checksum of an entry
_TABLE_FILE = re.compile(r"[^_.].*\.parquet|deletion_vector_.*\.bin")


def clean_log(log: DeltaLog) -> None:
    """Every version that ended within the retention stays. Only the expired beginning of the log is listed."""
    snapshot = log.snapshot()
    if not (snapshot and snapshot.is_writable) or (retention := snapshot.retention(LOG_KEPT)) is None:
        return
    if snapshot.properties.get("delta.enableExpiredLogCleanup", "").lower() == "false":
        return
    oldest, expired = time.time() - retention.total_seconds(), list[str]()
    for name, modified in log.entries.dated_files():
        if COMMIT.fullmatch(name) and modified > oldest:
            break
        expired.append(name)
    last = max((name for name in expired if COMMIT.fullmatch(name)), default="")
    _cut(log.entries, [name for name in expired if (found := _ENTRY.match(name)) and found[1] <= last])


def cut_log(entries: Folder) -> None:
    """Deletes the log before its last checkpoint, whatever the retention. The table's writer must be held off."""
    names = entries.names()
    _cut(entries, names)
    entries.delete_files([name for name in names if name.startswith(DRAFT_PREFIX)])


def remove_unused_sidecars(entries: Folder) -> None:
    """The sidecars of a V2 checkpoint outlast it, with their files' statistics. The table's writer must be held off."""
    sidecars = entries / delta_checkpoint.SIDECARS
    if names := sidecars.names():
        used = delta_checkpoint.sidecars_in_use(entries)
        sidecars.delete_files([name for name in names if _without_checksum(name) not in used], in_order=False)


def _cut(entries: Folder, names: list[str]) -> None:
    """Deletes the oldest first. A reader takes a commit that is still there as proof that no later one is gone."""
    if checkpoint := delta_checkpoint.newest_checkpoint(names):
        numbered = sorted((int(found[1]), name) for name in names if (found := _ENTRY.match(name)))
        entries.delete_files([name for version, name in numbered if version < checkpoint.version])


def vacuum(log: DeltaLog) -> None:
    """Deletes the data files and vectors that are older than the retention, and that no version within it needs."""
    started = time.time()
    snapshot = log.reload()  # what is deleted must rest on the log itself
    if not (snapshot and snapshot.is_writable) or (retention := snapshot.retention(FILES_KEPT)) is None:
        return
    removes = delta_checkpoint.tombstones(log.entries, snapshot)
    kept = snapshot.needed_files() | set(map(unquote, removes.field("path").unique().to_pylist()))
    kept.update(filter(None, map(file_of, removes.field("deletionVector").drop_null().to_pylist())))
    needed = {name.rpartition("/")[2] for name in kept}  # the log may have a file's whole location
    oldest, margin = started - retention.total_seconds(), delta_checkpoint.short_life(retention).total_seconds()
    unneeded = []
    for path, modified in log.folder.dated_files(within=_may_hold_data):
        name = _without_checksum(path.rpartition("/")[2])
        if _TABLE_FILE.fullmatch(name) and name not in needed and modified < oldest - (margin if begun_at(name) else 0):
            unneeded.append(path)
    log.folder.delete_files(unneeded, in_order=False)


def _without_checksum(name: str) -> str:
    """For Hadoop's checksum of a file, the name of that file."""
    return name[1:].removesuffix(".crc") if name.startswith(".") and name.endswith(".crc") else name


def _may_hold_data(folder_name: str) -> bool:
    return "=" in folder_name or not folder_name.startswith(("_", "."))
