"""One version of a Delta table, and the actions that lead from one version to the next. Nothing here does I/O."""

import json
import re
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import cached_property
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
from deltalake import Schema

from lakeflow_cdc.storage.delta.deletion_vectors import Descriptor, file_of, unique_id
from lakeflow_cdc.storage.file_ids import now_millis

Fields = Mapping[str, Any]
Action = Mapping[str, Fields]  # one line of a commit, as in {"add": {...}}

VECTORS_ENABLED = "delta.enableDeletionVectors"
FILES_KEPT, LOG_KEPT = "delta.deletedFileRetentionDuration", "delta.logRetentionDuration"
_DEFAULT_RETENTION = {FILES_KEPT: "1 week", LOG_KEPT: "30 days"}
# The table features that ask no more of a commit or a checkpoint than this package does.
_KNOWN_FEATURES = {"appendOnly", "invariants", "timestampNtz", "deletionVectors", "vacuumProtocolCheck"}
_DURATION_PART = r"\s*(\d+)\s+(week|day|hour|minute|second|millisecond|microsecond)s?"
_BYTES_OF_AN_ACTION = 1500  # in memory, without its statistics


@dataclass(frozen=True, eq=False, slots=True)
class LiveFile:
    """A data file of a snapshot, with the `add` action that describes it."""

    add: Fields
    derived: dict[object, Any] = field(default_factory=dict)  # caches what readers work out from `add`

    @property
    def vector(self) -> Descriptor | None:
        return self.add.get("deletionVector")

    @property
    def memory(self) -> int:
        """An estimate of the bytes that this object takes, including `derived`."""
        return 2 * _BYTES_OF_AN_ACTION + len(self.add.get("stats") or "")

    def removal(self, changes_rows: bool = True) -> Action:
        """Return the action that removes this file."""
        kept = {key: self.add[key] for key in ("path", "partitionValues", "size", "deletionVector") if key in self.add}
        return {
            "remove": {
                **kept,
                "deletionTimestamp": now_millis(),
                "dataChange": changes_rows,
                "extendedFileMetadata": True,
            }
        }


@dataclass(frozen=True)
class DeltaCheckpoint:
    """A checkpoint in a table's log."""

    version: int
    names: tuple[str, ...]  # the files of its parts, within the log
    actions: int = 0  # how many it has, including tombstones


@dataclass(frozen=True, eq=False)
class Snapshot:
    """The state of a Delta table at one version. The defaults describe a table before its first commit."""

    version: int = -1
    fingerprint: bytes = b""  # a hash of the start of this version's commit
    commit_info: Fields = field(default_factory=dict)
    protocol: Fields = field(default_factory=dict)
    metadata: Fields = field(default_factory=dict)
    files: Mapping[str, LiveFile] = field(default_factory=dict)  # by name, which is the decoded path
    transactions: Mapping[str, Fields] = field(default_factory=dict)
    checkpoint: DeltaCheckpoint | None = None
    # Only the tombstones since the checkpoint. Older ones stay in its file, so memory does not grow with age.
    tombstones: Mapping[tuple[str, str], Fields] = field(default_factory=dict)
    memory_of_files: int = 0

    @property
    def identity(self) -> tuple[int, bytes]:
        """A value that differs for every version, even from the same version of a table that was created again."""
        return self.version, self.fingerprint

    @property
    def properties(self) -> Mapping[str, str]:
        return self.metadata.get("configuration") or {}

    @property
    def features(self) -> Sequence[str]:
        return self.protocol.get("writerFeatures") or ()

    @property
    def partition_columns(self) -> Sequence[str]:
        return self.metadata.get("partitionColumns") or ()

    @cached_property
    def columns(self) -> Sequence[Fields]:
        return list(json.loads(self.metadata["schemaString"])["fields"])

    @property
    def is_writable(self) -> bool:
        """Whether the table's protocol lets this package commit to it and clean it."""
        return self.protocol["minWriterVersion"] in (1, 2, 7) and _KNOWN_FEATURES.issuperset(self.features)

    @property
    def takes_vectors(self) -> bool:
        """Whether a writer may add deletion vectors to the table."""
        return "deletionVectors" in self.features and _enables_vectors(self.properties)

    @property
    def memory(self) -> int:
        """An estimate of the bytes that the snapshot takes."""
        actions = 4 + len(self.tombstones) + len(self.transactions)
        return self.memory_of_files + actions * _BYTES_OF_AN_ACTION + len(self.metadata.get("schemaString", ""))

    def retention(self, key: str) -> timedelta | None:
        """Return the retention that the property FILES_KEPT or LOG_KEPT sets.

        Return None if it has a form that only Spark reads. Nothing may expire in that case.
        """
        return duration_of(self.properties.get(key, _DEFAULT_RETENTION[key]))

    def needed_files(self) -> set[str]:
        """Return the names of the live data files, and of the files that hold their vectors."""
        return {*self.files, *filter(None, (file_of(file.vector) for file in self.files.values()))}

    def after(self, version: int, fingerprint: bytes, actions: Iterable[Action]) -> "Snapshot":
        """Return the snapshot after one commit. The order of a commit's actions has no meaning."""
        by_kind: dict[str, list[Fields]] = {}
        for action in actions:
            for kind, fields in action.items():
                by_kind.setdefault(kind, []).append(fields)
        files, tombstones, memory = dict(self.files), dict(self.tombstones), self.memory_of_files
        added = {unquote(add["path"]): LiveFile(add) for add in by_kind.get("add", ())}
        for remove in by_kind.get("remove", ()):
            name, vector = unquote(remove["path"]), remove.get("deletionVector")
            if name in files and unique_id(files[name].vector) == unique_id(vector):
                memory -= files.pop(name).memory
            tombstone = {key: remove.get(key) for key in ("path", "deletionTimestamp", "deletionVector")}
            if name not in added:
                tombstones[name, unique_id(vector)] = tombstone
            elif vector and vector["storageType"] != "i":  # One tombstone protects a whole file of vectors.
                tombstones["", vector["pathOrInlineDv"]] = tombstone
        for name, file in added.items():
            memory += file.memory - (files[name].memory if name in files else 0)
        return replace(
            self,
            version=version,
            fingerprint=fingerprint,
            commit_info=by_kind.get("commitInfo", [{}])[-1],
            protocol=by_kind.get("protocol", [self.protocol])[-1],
            metadata=by_kind.get("metaData", [self.metadata])[-1],
            files=files | added,
            transactions={**self.transactions, **{txn["appId"]: txn for txn in by_kind.get("txn", ())}},
            tombstones=tombstones,
            memory_of_files=memory,
        )


def creation(schema: pa.Schema, properties: Mapping[str, str], partition_columns: Sequence[str] = ()) -> list[Action]:
    """Return the actions that create a table with the lowest protocol, because each feature shuts some readers out."""
    has_local_times = any(pa.types.is_timestamp(kind) and kind.tz is None for kind in schema.types)
    features = ["deletionVectors"] * _enables_vectors(properties) + ["timestampNtz"] * has_local_times
    protocol: dict[str, Any] = {"minReaderVersion": 1, "minWriterVersion": 2}
    if features:
        protocol = {"minReaderVersion": 3, "minWriterVersion": 7, "readerFeatures": features}
        protocol["writerFeatures"] = ["appendOnly", "invariants", *features]
    metadata = {
        "id": str(uuid.uuid4()),
        "format": {"provider": "parquet", "options": {}},
        "schemaString": Schema.from_arrow(schema).to_json(),
        "partitionColumns": list(partition_columns),
        "configuration": dict(properties),
        "createdTime": now_millis(),
    }
    return [{"protocol": protocol}, {"metaData": metadata}]


def with_properties(snapshot: Snapshot, properties: Mapping[str, str]) -> list[Action]:
    """Return the actions that set properties. None of the properties may need a table feature."""
    return [{"metaData": {**snapshot.metadata, "configuration": {**snapshot.properties, **properties}}}]


def duration_of(interval: str) -> timedelta | None:
    """Parse a text such as "interval 2 days 3 hours". Return None for any other form."""
    text = interval.strip().lower().removeprefix("interval")
    if not re.fullmatch(f"({_DURATION_PART})+", text):
        return None
    parts = re.findall(_DURATION_PART, text)
    return sum((timedelta(**{f"{unit}s": int(count)}) for count, unit in parts), timedelta())


def _enables_vectors(properties: Mapping[str, str]) -> bool:
    return properties.get(VECTORS_ENABLED, "").lower() == "true"
