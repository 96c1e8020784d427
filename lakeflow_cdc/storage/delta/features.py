"""Decides which table features let this package write to a table, and which protocol a new table needs.

A protocol only says which features a table supports. A feature asks something of a writer once it is active, and writer
versions 2 to 6 support features that most of their tables never use.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

MAPPING_MODE, MAX_COLUMN_ID = "delta.columnMapping.mode", "delta.columnMapping.maxColumnId"
PHYSICAL_NAME, COLUMN_ID = "delta.columnMapping.physicalName", "delta.columnMapping.id"  # in a column's metadata
CLUSTERING_DOMAIN = "delta.clustering"

_WITH_NAMED_FEATURES = 7  # the writer version that lists its features
_FOR_READERS = ("columnMapping", "deletionVectors", "timestampNtz")
# This package does all that these features ask of a writer, or else refuses a table in which they are active.
_KNOWN = {
    *_FOR_READERS,
    *("appendOnly", "invariants", "vacuumProtocolCheck", "domainMetadata", "clustering", "typeWidening"),
    *("changeDataFeed", "checkConstraints", "generatedColumns", "identityColumns"),
}
_CHANGE_FEED = ("delta.enablechangedatafeed", "delta.enablechangedatacapture")
# The start of a key in a column's metadata, and what such a column has.
_COLUMN_RULES = {
    "delta.generationExpression": "is generated",
    "delta.identity.": "is an identity column",
    "delta.invariants": "has an invariant",
}


def why_not_writable(
    protocol: Mapping[str, Any], properties: Mapping[str, str], columns: Sequence[Mapping[str, Any]]
) -> str | None:
    """Return why this package may neither commit to the table nor clean it, or None if it may."""
    if (version := protocol["minWriterVersion"]) > _WITH_NAMED_FEATURES:
        return f"It needs version {version} of Delta's writer protocol."
    if unknown := set(protocol.get("writerFeatures") or ()) - _KNOWN:
        return f"Its table feature {min(unknown)} asks more of a writer."
    for key, value in properties.items():
        if key.lower() in _CHANGE_FEED and value.lower() == "true":
            return "It has a change data feed."
        if key.lower().startswith("delta.constraints."):
            return f"It has the constraint {key.split('.', 2)[2]}."
    for column in columns:
        if rule := rule_of_column(column):
            return f"Its column {column['name']} {rule}."
    mode = mapping_mode(properties)
    if mode != "none" and not (mode in ("name", "id") and _supports_mapping(protocol)):
        return f"Its protocol does not support the column mapping mode {mode}."
    return None


def rule_of_column(column: Mapping[str, Any]) -> str | None:
    """Return what binds a writer of the column, in words that follow its name, or None if nothing does."""
    rules = (rule for start, rule in _COLUMN_RULES.items() for key in column["metadata"] if key.startswith(start))
    return next(rules, None)


def mapping_mode(properties: Mapping[str, str]) -> str:
    """Return how data files know the table's columns: `name`, `id`, or `none` for the names that users see."""
    return properties.get(MAPPING_MODE, "none").lower()


def protocol_for(features: Collection[str]) -> dict[str, Any]:
    """Return the lowest protocol that has the features, because each step up shuts some readers out."""
    if not features:
        return {"minReaderVersion": 1, "minWriterVersion": 2}
    if set(features) == {"columnMapping"}:
        return {"minReaderVersion": 2, "minWriterVersion": 5}
    writers = {"minWriterVersion": _WITH_NAMED_FEATURES, "writerFeatures": ["appendOnly", "invariants", *features]}
    for_readers = [name for name in features if name in _FOR_READERS]
    if for_readers in ([], ["columnMapping"]):
        return {"minReaderVersion": 1 + len(for_readers), **writers}
    return {"minReaderVersion": 3, "readerFeatures": for_readers, **writers}


def _supports_mapping(protocol: Mapping[str, Any]) -> bool:
    for_readers = protocol["minReaderVersion"] == 2 or "columnMapping" in (protocol.get("readerFeatures") or ())
    for_writers = protocol["minWriterVersion"] in (5, 6) or "columnMapping" in (protocol.get("writerFeatures") or ())
    return for_readers and for_writers
