"""Translates between a table's columns and rules, and its definition in Delta's log."""

from collections.abc import Mapping
from dataclasses import replace

from lakeflow_cdc.model.schema.layout import Layout
from lakeflow_cdc.model.schema.table import TableSchema, array_of, arrow_schema
from lakeflow_cdc.storage.delta.snapshot import Action, Snapshot, creation

_LAKE_TYPES = {
    "integer": "int",
    "long": "bigint",
    **{name: name for name in ("boolean", "float", "double", "date", "timestamp", "timestamp_ntz", "string", "binary")},
}
# The features that Spark adds to a new table with such a property, and that the fast path does not know.
_FEATURE_OF = {
    ("delta.enablerowtracking", "true"): "rowTracking",
    ("delta.enableincommittimestamps", "true"): "inCommitTimestamp",
    ("delta.enableicebergcompatv1", "true"): "icebergCompatV1",
    ("delta.enableicebergcompatv2", "true"): "icebergCompatV2",
    ("delta.checkpointpolicy", "v2"): "v2Checkpoint",
}
_FEATURE_PREFIX = "delta.feature."


def lake_type_of(kind: object) -> str | None:
    """Return a type of the log as Spark SQL spells it, or None if no landed column has that type."""
    if isinstance(kind, dict):
        element = isinstance(kind.get("elementType"), str) and lake_type_of(kind["elementType"])
        return array_of(element) if element else None
    return str(kind) if str(kind).startswith("decimal(") else _LAKE_TYPES.get(str(kind))


def first_actions(schema: TableSchema, layout: Layout, properties: Mapping[str, str]) -> list[Action]:
    """Return the actions that create a table with the landed columns. A column that the schema lacks is ignored."""
    columns = arrow_schema(schema.landed_columns)
    partitions = [partition.column for partition in layout.partition_by if partition.column in columns.names]
    return creation(columns, properties, partitions, [name for name in layout.cluster_by if name in columns.names])


def expected_snapshot(schema: TableSchema, layout: Layout, properties: Mapping[str, str]) -> Snapshot:
    """Return the first version of a table that Spark would create, as far as its properties tell."""
    named = [key for key in properties if key.startswith(_FEATURE_PREFIX)]
    implied = filter(None, (_FEATURE_OF.get((key.lower(), value.lower())) for key, value in properties.items()))
    stored = {key: value for key, value in properties.items() if key not in named}
    snapshot = Snapshot().after(0, b"", first_actions(schema, layout, stored))
    features = [*snapshot.features, *implied, *(key.removeprefix(_FEATURE_PREFIX) for key in named)]
    return replace(snapshot, protocol={**snapshot.protocol, "writerFeatures": features})
