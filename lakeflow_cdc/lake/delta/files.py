"""A Delta table's files as the fast path sees them, and its edits as commits."""

import json
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial

from deltalake import Schema

from lakeflow_cdc.lake.delta import statistics
from lakeflow_cdc.lake.delta.vectors import DeletionVectors
from lakeflow_cdc.lake.files.edits import DataFile, Edit, NeedsSparkError
from lakeflow_cdc.lake.files.parquet import ParquetFiles
from lakeflow_cdc.lake.files.table import FileTable, StoredFile, TableFiles
from lakeflow_cdc.lake.protocol import LostRaceError
from lakeflow_cdc.model.schema.table import Column, TableSchema, arrow_schema
from lakeflow_cdc.storage.delta.log import DeltaLog, VersionTakenError
from lakeflow_cdc.storage.delta.snapshot import (
    FILES_KEPT,
    LOG_KEPT,
    VECTORS_ENABLED,
    Action,
    Fields,
    LiveFile,
    Snapshot,
)
from lakeflow_cdc.storage.file_ids import now_millis
from lakeflow_cdc.storage.folder import Folder
from lakeflow_cdc.telemetry.failpoints import failpoint

_INDEXED_COLUMNS = "delta.dataSkippingNumIndexedCols"
# The table properties that ask nothing more of a writer.
_PROPERTIES = {
    *(FILES_KEPT, LOG_KEPT, VECTORS_ENABLED, _INDEXED_COLUMNS),
    *("delta.checkpointInterval", "delta.enableExpiredLogCleanup"),
}


def parquet_files(folder: Folder) -> ParquetFiles:
    return ParquetFiles(folder, statistics.describe)


def why_not_fast_path(snapshot: Snapshot, schema: TableSchema | None = None) -> str | None:
    """Return why only Spark may write this version of the table, or None if the fast path may.

    With no `schema`, the question is only whether files may be appended, which asks less than changing rows does.
    """
    unknown = sorted(key for key in snapshot.properties if key.startswith("delta.") and key not in _PROPERTIES)
    if schema is not None and unknown:
        return f"Its property {unknown[0]} asks more of a writer."
    if not snapshot.is_writable:
        return "It has a table feature that asks more of a writer."
    if snapshot.partition_columns:
        return "It has partitions."
    if schema is None:
        return None
    if not _has_exactly(snapshot.metadata["schemaString"], schema.landed_columns):
        return "Its columns are not just those of its source."
    if any("/" in name for name in snapshot.files):  # as in a shallow clone
        return "Some of its files lie in another folder."
    return None


def additions(files: Sequence[DataFile], changes_rows: bool = True) -> list[Action]:
    """Return the log's `add` action for each new file."""
    shared = {"partitionValues": {}, "modificationTime": now_millis(), "dataChange": changes_rows}
    return [{"add": {"path": file.name, "size": file.size, **shared, **json.loads(file.statistics)}} for file in files]


def file_table(log: DeltaLog, snapshot: Snapshot, schema: TableSchema) -> FileTable:
    if reason := why_not_fast_path(snapshot, schema):
        raise NeedsSparkError(reason)
    key = tuple((name, schema.lake_type(name)) for name in schema.key_names)
    stored = [file.derived.get(key) or _stored(name, file, key) for name, file in snapshot.files.items()]
    files = TableFiles(schema, stored, parquet_files(log.folder), DeletionVectors(log.folder, snapshot.takes_vectors))
    return FileTable(files, partial(_commit, log, snapshot, schema))


@lru_cache(2048)
def _has_exactly(schema_string: str, columns: tuple[Column, ...]) -> bool:
    return _shape(schema_string) == _shape(Schema.from_arrow(arrow_schema(columns)).to_json())


def _shape(schema_string: str) -> dict[str, object]:
    return {
        column["name"]: (column["type"], column["nullable"], column["metadata"].keys() - {"comment"})
        for column in json.loads(schema_string)["fields"]
    }


def _stored(name: str, file: LiveFile, key: tuple[tuple[str, str], ...]) -> StoredFile:
    """Describe a live file for the fast path, and cache the result with the file."""
    rows, bounds = statistics.rows_and_bounds(file.add, [Column(*part) for part in key])
    deleted, descriptors = (file.vector["cardinality"], (json.dumps(file.vector),)) if file.vector else (0, ())
    stored = file.derived[key] = StoredFile(name, file.add["size"], bounds, rows, deleted, descriptors)
    return stored


def _commit(log: DeltaLog, snapshot: Snapshot, schema: TableSchema, edit: Edit) -> None:
    """Commit the edit on top of the version that was read, or raises LostRaceError."""
    removals = [snapshot.files[name].removal(edit.changes_rows) for name in (*edit.removed, *edit.delete_files)]
    actions = [*removals, *_with_vectors(snapshot, schema, edit), *additions(edit.added, edit.changes_rows)]
    failpoint("delta.commit", location=log.folder.location)
    try:
        log.commit(snapshot, actions, "WRITE" if edit.changes_rows else "OPTIMIZE")
    except VersionTakenError as error:
        raise LostRaceError(str(error)) from error
    failpoint("delta.committed", location=log.folder.location)


def _with_vectors(snapshot: Snapshot, schema: TableSchema, edit: Edit) -> Iterator[Action]:
    """Add each file again with its new vector, unless the file has lost all its rows."""
    if edit.delete_files:
        count = int(snapshot.properties.get(_INDEXED_COLUMNS, 32))
        indexed = {column.name for column in schema.landed_columns[: None if count < 0 else count]}
        for name, vector in edit.delete_files.items():
            add: Fields = snapshot.files[name].add
            if vector.rows < json.loads(add["stats"])["numRecords"]:
                stats = statistics.with_vector(add, schema.key_names, indexed)
                changed = {"stats": stats, "deletionVector": json.loads(vector.statistics)}
                yield {"add": {**add, **changed, "dataChange": edit.changes_rows}}
