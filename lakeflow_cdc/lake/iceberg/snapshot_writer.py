"""Writes the manifests and the manifest list of a new snapshot. pyiceberg's own commits cannot add position deletes."""

import json
import secrets
import uuid
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from lakeflow_cdc.lake.iceberg import avro
from lakeflow_cdc.lake.iceberg.hadoop_commit import Json, Metadata
from lakeflow_cdc.lake.iceberg.manifests import (
    ADDED,
    DATA,
    DELETED,
    EQUALITY_DELETES,
    EXISTING,
    POSITION_DELETES,
    ContentFile,
    Entry,
    Manifest,
    partition_field,
)
from lakeflow_cdc.lake.iceberg.schemas import current_schema, current_spec
from lakeflow_cdc.storage.folder import Folder

MIN_FILES = 16  # A smaller manifest is merged into the next, since every reader opens all manifests.
MAX_FILES = 256  # A manifest is written again whenever one of its files leaves, so it must not be large.
_STATUS_NAMES = {ADDED: "added", EXISTING: "existing", DELETED: "deleted"}


def manifests_to_rewrite(manifests: Sequence[Manifest], added: int, removed: Collection[str]) -> list[Manifest]:
    """Choose the manifests that lose a file, and the small ones that a merge would at least double in size.

    The manifests must all be of data files, or all of delete files.
    """
    chosen = [manifest for manifest in manifests if any(entry.file.path in removed for entry in manifest.entries)]
    if not (chosen or added):
        return []
    count = added + sum(len(manifest.entries) for manifest in chosen)
    others = [manifest for manifest in manifests if manifest not in chosen]
    for manifest in sorted(others, key=lambda manifest: len(manifest.entries)):
        if len(manifest.entries) > min(max(count, MIN_FILES), MAX_FILES // 2):
            break
        chosen.append(manifest)
        count += len(manifest.entries)
    return chosen


class SnapshotWriter:
    """Writes the files of the snapshot that follows `base`. It commits nothing."""

    def __init__(self, table: Folder, base: Metadata) -> None:
        self._table, self._base, self._partition = table, base, partition_field(base)
        self._id, self._sequence = secrets.randbits(63), base.head["last-sequence-number"] + 1
        self._stem = f"metadata/{uuid.uuid4()}"
        self.written: list[str] = []  # the names of its files

    def write_manifests(
        self, before: Sequence[Manifest], added: Sequence[ContentFile], removed_paths: Collection[str]
    ) -> list[Manifest]:
        """Return all manifests of the new snapshot, with those of `before` that stay as they are."""
        after = []
        for holds_deletes in (False, True):
            new = [
                (ADDED, Entry(file, self._id, self._sequence, self._sequence))
                for file in added
                if (file.content != DATA) == holds_deletes
            ]
            earlier = [manifest for manifest in before if manifest.holds_deletes == holds_deletes and manifest.entries]
            rewritten = manifests_to_rewrite(earlier, len(new), removed_paths)
            carried = [
                (DELETED if entry.file.path in removed_paths else EXISTING, entry)
                for manifest in rewritten
                for entry in manifest.entries
            ]
            # A new file is the likeliest to leave soon, so it stays apart from many old ones.
            for group in (carried, new) if len(carried) > 2 * MIN_FILES else (new + carried,):
                starts = range(0, len(group), MAX_FILES)
                after += [self._write_manifest(group[start : start + MAX_FILES], holds_deletes) for start in starts]
            after += [manifest for manifest in earlier if manifest not in rewritten]
        return after

    def write_list(self, manifests: Sequence[Manifest], summary: Mapping[str, str]) -> Json:
        """Write the manifest list, and return the snapshot's entry for the table's metadata."""
        parent = {"parent-snapshot-id": self._base.current["snapshot-id"]} if self._base.current else {}
        ids = {"sequence-number": self._sequence, "snapshot-id": self._id, **parent}
        header = {"parent-snapshot-id": "null"} | {key: str(value) for key, value in ids.items()}
        path = self._write("list", avro.MANIFEST_FILE.file_of([manifest.encoded for manifest in manifests], header))
        return {**ids, "summary": summary, "manifest-list": path, "schema-id": self._base.head["current-schema-id"]}

    @cached_property
    def _manifest_header(self) -> dict[str, str]:
        spec = current_spec(self._base.head)
        return {
            "schema": json.dumps(current_schema(self._base.head), separators=(",", ":")),
            "schema-id": str(self._base.head["current-schema-id"]),
            "partition-spec": json.dumps(spec["fields"]),
            "partition-spec-id": str(spec["spec-id"]),
        }

    def _write_manifest(self, entries: Sequence[tuple[int, Entry]], holds_deletes: bool) -> Manifest:
        """Write one manifest. Each entry comes with its status."""
        records = [self._encoded_status(status, entry) + entry.file.encoded for status, entry in entries]
        header = self._manifest_header | {"content": "deletes" if holds_deletes else "data"}
        content = avro.entry_codec(self._partition).file_of(records, header)
        live = [entry for status, entry in entries if status != DELETED]
        listed: dict[str, Any] = {
            "manifest_path": self._write(f"m{len(self.written)}", content),
            "manifest_length": len(content),
            "partition_spec_id": self._base.head["default-spec-id"],
            "content": int(holds_deletes),
            "sequence_number": self._sequence,
            "min_sequence_number": min((entry.sequence for entry in live), default=self._sequence),
            "added_snapshot_id": self._id,
            "partitions": [_partition_summary([entry.file for _, entry in entries])] if self._partition else [],
        }
        for counted, name in _STATUS_NAMES.items():
            rows = [entry.file.rows for status, entry in entries if status == counted]
            listed |= {f"{name}_files_count": len(rows), f"{name}_rows_count": sum(rows)}
        return Manifest(listed["manifest_path"], holds_deletes, avro.MANIFEST_FILE.encode(listed), live)

    def _encoded_status(self, status: int, entry: Entry) -> bytes:
        record = {"status": status, "snapshot_id": entry.snapshot_id if status == EXISTING else self._id}
        # A new entry inherits its sequence numbers from the manifest list.
        numbers = {"sequence_number": entry.sequence, "file_sequence_number": entry.file_sequence}
        return avro.STATUS.encode(record if status == ADDED else record | numbers)

    def _write(self, suffix: str, content: bytes) -> str:
        self.written.append(name := f"{self._stem}-{suffix}.avro")
        with self._table.create_file(name) as file:
            file.write(content)
        return f"{self._table.location}/{name}"


def _partition_summary(files: Sequence[ContentFile]) -> avro.Record:
    values = [file.partition.encode() for file in files if file.partition is not None]
    return {
        "contains_null": len(values) < len(files),
        "contains_nan": False,
        "lower_bound": min(values, default=None),
        "upper_bound": max(values, default=None),
    }


def summary_of(
    added: Sequence[ContentFile], removed: Sequence[ContentFile], live: Iterable[ContentFile], changes_rows: bool
) -> dict[str, str]:
    """Return a snapshot's summary. Other writers read its operation to tell whether it conflicts with their commits."""
    only_adds = not removed and all(file.content == DATA for file in added)
    counts = {f"added-{name}": count for name, count in _counts(added).items() if count}
    for name, count in _counts(removed).items():
        if count:
            counts[f"{'deleted' if name in ('data-files', 'records') else 'removed'}-{name}"] = count
    counts |= {f"total-{name}": count for name, count in _counts(live).items()}
    operation = "replace" if not changes_rows else "append" if only_adds else "overwrite"
    return {"operation": operation} | {name: str(count) for name, count in counts.items()}


def _counts(files: Iterable[ContentFile]) -> dict[str, int]:
    count, rows, size = Counter[int](), Counter[int](), 0
    for file in files:
        count[file.content] += 1
        rows[file.content] += file.rows
        size += file.size
    return {
        "data-files": count[DATA],
        "delete-files": count[POSITION_DELETES] + count[EQUALITY_DELETES],
        "files-size": size,
        "records": rows[DATA],
        "position-deletes": rows[POSITION_DELETES],
        "equality-deletes": rows[EQUALITY_DELETES],
    }
