"""Removes snapshots from a table in a folder, and the files that only they needed, with no JVM."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import groupby, pairwise
from math import inf

from lakeflow_cdc.lake.iceberg import hadoop_commit
from lakeflow_cdc.lake.iceberg.hadoop_commit import Json, Metadata, checksum_of, refs_of
from lakeflow_cdc.lake.iceberg.history import MAIN, named_by
from lakeflow_cdc.lake.iceberg.manifests import file_paths, manifest_paths, name_in
from lakeflow_cdc.lake.locations import as_ours
from lakeflow_cdc.storage.folder import Folder
from lakeflow_cdc.telemetry.failpoints import failpoint

# With one of the first, manifests may lie elsewhere, or be in a form that only Spark reads. With one of the second,
# data files may lie elsewhere, or be shared with another table.
_OF_MANIFESTS = ("encryption.", "write.avro.", "write.manifest.", "write.metadata.path")
_OF_DATA = ("gc.", "write.data.path", "write.location-provider", "write.folder-storage.", "write.object-storage.")
_MAX_REF_AGE = "history.expire.max-ref-age-ms"
_LAST_FORK = "lakeflow-cdc.last-fork"  # the sequence number of the newest snapshot that began one


def can_read_manifests(table: Folder, metadata: Metadata) -> bool:
    return as_ours(metadata.head["location"]) == table.location and not _has_any(metadata, _OF_MANIFESTS)


def can_expire(table: Folder, metadata: Metadata) -> bool:
    is_usual = metadata.head["format-version"] == 2 and not metadata.is_compressed
    return is_usual and can_read_manifests(table, metadata) and not _has_any(metadata, _OF_DATA)


def _has_any(metadata: Metadata, prefixes: tuple[str, ...]) -> bool:
    return any(key.startswith(prefixes) for key in metadata.properties)


def without_expired_refs(whole: Json, now: datetime) -> Json:
    """Drops the branches and tags whose snapshot is older than their `max-ref-age-ms`, as Iceberg's own expiry does."""
    default = float(whole.get("properties", {}).get(_MAX_REF_AGE, inf))
    ages = {item["snapshot-id"]: now.timestamp() * 1000 - item["timestamp-ms"] for item in whole.get("snapshots", ())}
    refs = {
        name: ref
        for name, ref in whole.get("refs", {}).items()
        if name == MAIN or ages.get(ref["snapshot-id"], 0) <= (ref.get("max-ref-age-ms") or default)
    }
    return {**whole, "refs": refs}


def with_last_fork(whole: Json) -> Json:
    """Notes it in a property, since a fork looks like a gap once the snapshots around it are gone."""
    last = _last_fork(whole)
    return {**whole, "properties": {**whole.get("properties", {}), _LAST_FORK: str(last)}} if last else whole


def _last_fork(whole: Json) -> int:
    snapshots = whole.get("snapshots", ())
    ids = {snapshot["snapshot-id"] for snapshot in snapshots}
    forks = [
        _sequence(later)
        for earlier, later in pairwise(snapshots)
        if (parent := later.get("parent-snapshot-id")) not in (None, earlier["snapshot-id"])
        and (parent in ids or _sequence(later) == _sequence(earlier) + 1)
    ]
    return max([int(whole.get("properties", {}).get(_LAST_FORK, 0)), *forks])


def _sequence(snapshot: Json) -> int:
    return int(snapshot.get("sequence-number", 0))


def delete_files_of(table: Folder, before: Json, removed: Collection[int]) -> None:
    """Once those snapshots have left the metadata. What a crash leaves undone is left to `delete_orphans`.

    A file is part of a table from one commit to another. So if a snapshot that stays needs a file of a run of removed
    ones, then so does a neighbour of that run, and no others need be read. A branch or a rollback breaks that rule.
    """
    snapshots, named = before["snapshots"], named_by(refs_of(before))
    # Those from before an upgrade of the format all have the number 0, which tells nothing.
    has_forks = len(named) > 1 or min(map(_sequence, snapshots)) < max(_last_fork(before), 1)
    kept = [snapshot for snapshot in snapshots if snapshot["snapshot-id"] not in removed]
    always = _needed_by(table, kept if has_forks else [item for item in kept if item["snapshot-id"] in named])
    runs = [list(run) for _, run in groupby(snapshots, lambda snapshot: snapshot["snapshot-id"] in removed)]
    for index, run in enumerate(runs):
        if run[0]["snapshot-id"] in removed:
            neighbours = [*(runs[index - 1][-1:] if index else ()), *(runs[index + 1][:1] if runs[index + 1 :] else ())]
            needed = always | _needed_by(table, neighbours, always)
            for paths in _files_of(table, run, needed):
                _delete(table, [name for path in paths if (name := name_in(table, path))])
                failpoint("iceberg.expiring", table=table.location)


def delete_orphans(table: Folder, metadata: Metadata, before: datetime) -> None:
    """Files from before that time which nothing names, as a write or an expiry that was cut short leaves them."""
    old = [
        f"{part}/{name}"
        for part in ("data", "metadata")
        for name, written in (table / part).dated_files(lambda _: True)
        if written < before.timestamp()
    ]
    if not old:
        return
    whole = hadoop_commit.document(table, metadata)
    paths = [
        *_needed_by(table, whole.get("snapshots", ())),
        *(entry["metadata-file"] for entry in whole.get("metadata-log", ())),
        *(file["statistics-path"] for key in ("statistics", "partition-statistics") for file in whole.get(key, ())),
    ]
    # By the last part alone, so that no way to spell a path makes a file look unused.
    used = {metadata.name, "version-hint.text", *(path.rpartition("/")[2] for path in paths)}
    used |= set(map(checksum_of, used))
    table.delete_files([name for name in old if name.rpartition("/")[2] not in used])


def _needed_by(table: Folder, snapshots: Iterable[Json], known: Collection[str] = ()) -> set[str]:
    """The paths of their lists, manifests and files. A manifest that is known is not read."""
    paths = set()
    for snapshot in snapshots:
        paths.add(snapshot["manifest-list"])
        for manifest in manifest_paths(table, snapshot):
            if manifest not in paths and manifest not in known:
                paths |= {manifest, *file_paths(table, manifest)}
    return paths


def _files_of(table: Folder, snapshots: Sequence[Json], needed: Collection[str]) -> Iterator[list[str]]:
    """For each snapshot, the paths that no earlier one has given. What another expiry has deleted is passed over."""
    seen = set[str]()
    for snapshot in snapshots:
        paths = []
        with suppress(FileNotFoundError):
            for manifest in manifest_paths(table, snapshot):
                if manifest not in needed and manifest not in seen:
                    with suppress(FileNotFoundError):
                        paths += [*file_paths(table, manifest), manifest]
        paths = [path for path in (*paths, snapshot["manifest-list"]) if path not in needed and path not in seen]
        seen.update(paths)
        yield paths


def _delete(table: Folder, names: Sequence[str]) -> None:
    table.delete_files([*names, *map(checksum_of, names)])
