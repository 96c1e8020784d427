"""Decides whether the fast path may write a version of a Delta table."""

from functools import lru_cache

from deltalake import Schema

from lakeflow_cdc.lake.sql.datetimes import as_stored
from lakeflow_cdc.model.schema.table import Column, TableSchema, arrow_schema
from lakeflow_cdc.storage.delta.features import MAPPING_MODE, MAX_COLUMN_ID
from lakeflow_cdc.storage.delta.snapshot import FILES_KEPT, LOG_KEPT, VECTORS_ENABLED, Snapshot, parse_columns

INDEXED_COLUMNS, STATISTICS_COLUMNS = "delta.dataSkippingNumIndexedCols", "delta.dataSkippingStatsColumns"
# With any value, these properties ask nothing more of a writer. Most are hints, or concern only Spark's own commands.
_HARMLESS = {
    key.lower()
    for key in (
        *(FILES_KEPT, LOG_KEPT, VECTORS_ENABLED, INDEXED_COLUMNS, STATISTICS_COLUMNS, MAPPING_MODE, MAX_COLUMN_ID),
        *("delta.checkpointInterval", "delta.enableExpiredLogCleanup", "delta.dataSkippingStringPrefixLength"),
        *("delta.checkpointRetentionDuration", "delta.setTransactionRetentionDuration"),
        *("delta.sampleRetentionDuration", "delta.dropFeatureTruncateHistory.retentionDuration"),
        *("delta.autoOptimize", "delta.autoOptimize.autoCompact", "delta.autoOptimize.optimizeWrite"),
        *("delta.targetFileSize", "delta.tuneFileSizesForRewrites", "delta.isolationLevel"),
        *("delta.randomizeFilePrefixes", "delta.randomPrefixLength", "delta.enableFullRetentionRollback"),
        *("delta.minReaderVersion", "delta.minWriterVersion", "delta.ignoreProtocolDefaults"),
        "delta.enableTypeWidening",
    )
}
# These are harmless with one value, which turns their feature off.
_HARMLESS_VALUES = {
    key.lower(): value
    for value, keys in {
        "false": (
            *("delta.appendOnly", "delta.enableChangeDataFeed", "delta.enableChangeDataCapture"),
            *("delta.enableRowTracking", "delta.enableInCommitTimestamps"),
            *("delta.enableIcebergCompatV1", "delta.enableIcebergCompatV2", "delta.writePartitionColumnsToParquet"),
            *("delta.checkpoint.writeStatsAsStruct", "delta.compatibility.symlinkFormatManifest.enabled"),
        ),
        "true": ("delta.checkpoint.writeStatsAsJson",),
        "classic": ("delta.checkpointPolicy",),
    }.items()
    for key in keys
}
# These keys of a column's metadata ask nothing of a writer. Spark's JDBC reader leaves all but the first two.
_NOTES = {
    *("comment", "delta.typeChanges"),
    *("name", "scale", "isSigned", "isTimestampNTZ", "jdbcClientType", "binarylong", "logical_time_type"),
}
# These ask more even of a writer that only appends. Spark renews only the manifests of the partitions that it changes.
_ABOUT_NEW_FILES = (
    "delta.compatibility.symlinkformatmanifest.enabled",
    "delta.writepartitioncolumnstoparquet",
    "delta.universalformat.enabledformats",  # UniForm for Hudi has no table feature.
)


def why_not_fast_path(snapshot: Snapshot, schema: TableSchema | None = None) -> str | None:
    """Return why only Spark may write this version of the table, or None if the fast path may.

    With no `schema`, the question is only whether files may be appended, which asks less than changing rows does.
    """
    if reason := snapshot.why_not_writable or _why_not_by_columns(snapshot):
        return reason
    for key, value in sorted(snapshot.properties.items()):
        if _asks_more(key.lower(), value.lower()) and (schema is not None or key.lower() in _ABOUT_NEW_FILES):
            return f"Its property {key} asks more of a writer."
    columns = None if schema is None else as_stored(schema, snapshot.properties).landed_columns
    if columns is not None and not _has_exactly(snapshot.metadata["schemaString"], columns):
        return "Its columns are not just those of its source."
    return None


def _asks_more(key: str, value: str) -> bool:
    return key.startswith("delta.") and key not in _HARMLESS and _HARMLESS_VALUES.get(key) != value


def _why_not_by_columns(snapshot: Snapshot) -> str | None:
    if required := next((column["name"] for column in snapshot.columns if not column["nullable"]), None):
        return f"Its column {required} is NOT NULL."
    types = {column["name"]: column["type"] for column in snapshot.columns}
    for name in snapshot.clustering_columns:
        if name not in types:
            return f"It is clustered by {name}, a field within a column."
        # A clustering column must have limits. Parquet's leave out NaN, which for Spark is the greatest number.
        if types[name] in ("float", "double"):
            return f"It is clustered by {name}, a floating-point number."
    return None


@lru_cache(2048)
def _has_exactly(schema_string: str, columns: tuple[Column, ...]) -> bool:
    return _shape(schema_string) == _shape(Schema.from_arrow(arrow_schema(columns)).to_json())


def _shape(schema_string: str) -> dict[str, object]:
    """Return each column's type, and the keys of its metadata that may mean something to a writer."""
    return {
        column["name"]: (
            column["type"],
            {key for key in column["metadata"] if key not in _NOTES and not key.startswith("delta.columnMapping.")},
        )
        for column in parse_columns(schema_string)
    }
