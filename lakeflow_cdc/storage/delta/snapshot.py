"""One version of a Delta table, and the actions that lead from one version to the next. Nothing here does I/O."""

import json
import re
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import cached_property, lru_cache
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
from deltalake import Schema

from lakeflow_cdc.storage.delta.deletion_vectors import Descriptor, file_of, unique_id
from lakeflow_cdc.storage.delta.features import (
    CLUSTERING_DOMAIN,
    COLUMN_ID,
    MAX_COLUMN_ID,
    PHYSICAL_NAME,
    mapping_mode,
    protocol_for,
    why_not_writable,
)
from lakeflow_cdc.storage.file_ids import now_millis

Fields = Mapping[str, Any]
Action = Mapping[str, Fields]  # one line of a commit, as in {"add": {...}}

VECTORS_ENABLED = "delta.enableDeletionVectors"
FILES_KEPT, LOG_KEPT = "delta.deletedFileRetentionDuration", "delta.logRetentionDuration"
_DEFAULT_RETENTION = {FILES_KEPT: "1 week", LOG_KEPT: "30 days"}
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
    domains: Mapping[str, Fields] = field(default_factory=dict)  # the `domainMetadata` actions that are in force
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
        return parse_columns(self.metadata["schemaString"])

    @property
    def mapping_mode(self) -> str:
        return mapping_mode(self.properties)

    @cached_property
    def physical_names(self) -> Mapping[str, str]:
        """The name of each column in data files, statistics and partition values."""
        is_mapped = self.mapping_mode != "none"
        return {
            column["name"]: column["metadata"].get(PHYSICAL_NAME, column["name"]) if is_mapped else column["name"]
            for column in self.columns
        }

    @property
    def clustering_columns(self) -> Sequence[str]:
        """The columns of liquid clustering. A field within a column is given as its dotted path."""
        domain = json.loads(self.domains.get(CLUSTERING_DOMAIN, {}).get("configuration") or "{}")
        logical = {physical: name for name, physical in self.physical_names.items()}
        # The protocol's example has a name for each column, and Spark writes a path.
        names = (path if isinstance(path, str) else ".".join(path) for path in domain.get("clusteringColumns", ()))
        return [logical.get(name, name) for name in names]

    @cached_property
    def why_not_writable(self) -> str | None:
        """Why this package may neither commit to the table nor clean it, or None if it may."""
        return why_not_writable(self.protocol, self.properties, self.columns)

    @property
    def is_writable(self) -> bool:
        return not self.why_not_writable

    @property
    def takes_vectors(self) -> bool:
        """Whether a writer may add deletion vectors to the table."""
        return "deletionVectors" in self.features and _enables_vectors(self.properties)

    @property
    def size(self) -> int:
        """The size of the live data files."""
        return sum(file.add["size"] for file in self.files.values())

    @property
    def memory(self) -> int:
        """An estimate of the bytes that the snapshot takes."""
        actions = 4 + len(self.tombstones) + len(self.transactions) + len(self.domains)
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
        domains = {**self.domains, **{domain["domain"]: domain for domain in by_kind.get("domainMetadata", ())}}
        return replace(
            self,
            version=version,
            fingerprint=fingerprint,
            commit_info=by_kind.get("commitInfo", [{}])[-1],
            protocol=by_kind.get("protocol", [self.protocol])[-1],
            metadata=by_kind.get("metaData", [self.metadata])[-1],
            files=files | added,
            transactions={**self.transactions, **{txn["appId"]: txn for txn in by_kind.get("txn", ())}},
            domains={name: domain for name, domain in domains.items() if not domain.get("removed")},
            tombstones=tombstones,
            memory_of_files=memory,
        )


def creation(
    schema: pa.Schema,
    properties: Mapping[str, str],
    partition_columns: Sequence[str] = (),
    clustering_columns: Sequence[str] = (),
) -> list[Action]:
    """Return the actions that create a table. Of the table features, `properties` may ask for vectors and mapping."""
    struct, configuration = json.loads(Schema.from_arrow(schema).to_json()), dict(properties)
    if is_mapped := mapping_mode(properties) != "none":
        for number, column in enumerate(struct["fields"], 1):
            column["metadata"] = {COLUMN_ID: number, PHYSICAL_NAME: f"col-{uuid.uuid4()}"}
        configuration[MAX_COLUMN_ID] = str(len(schema))
    kinds = (kind.value_type if pa.types.is_list(kind) else kind for kind in schema.types)
    needs = {
        "columnMapping": is_mapped,
        "deletionVectors": _enables_vectors(properties),
        "timestampNtz": any(pa.types.is_timestamp(kind) and kind.tz is None for kind in kinds),
        "domainMetadata": clustering_columns,
        "clustering": clustering_columns,
    }
    metadata = {
        "id": str(uuid.uuid4()),
        "format": {"provider": "parquet", "options": {}},
        "schemaString": json.dumps(struct, separators=(",", ":")),
        "partitionColumns": list(partition_columns),
        "configuration": configuration,
        "createdTime": now_millis(),
    }
    actions: list[Action] = [
        {"protocol": protocol_for([name for name in needs if needs[name]])},
        {"metaData": metadata},
    ]
    if clustering_columns:
        physical = Snapshot(metadata=metadata).physical_names
        paths = json.dumps({"clusteringColumns": [[physical[name]] for name in clustering_columns]})
        actions.append({"domainMetadata": {"domain": CLUSTERING_DOMAIN, "configuration": paths, "removed": False}})
    return actions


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


@lru_cache(256)
def parse_columns(schema_string: str) -> Sequence[Fields]:
    """Parse a schema once for all the versions that have it."""
    return [{"metadata": {}, **column} for column in json.loads(schema_string)["fields"]]


def _enables_vectors(properties: Mapping[str, str]) -> bool:
    return properties.get(VECTORS_ENABLED, "").lower() == "true"
