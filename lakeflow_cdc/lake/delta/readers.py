"""Names the readers that a table shuts out when it gains a feature. The tests show this for the Python readers."""

from collections.abc import Mapping

from lakeflow_cdc.storage.delta.features import mapping_mode
from lakeflow_cdc.storage.delta.snapshot import VECTORS_ENABLED

_TO_ARROW = "deltalake's to_pandas() and to_pyarrow_table()"
LOST = {
    "column mapping": f"Polars and {_TO_ARROW} cannot read it, and DuckDB reads any partition column as NULL",
    "deletion vectors": f"{_TO_ARROW}, PrestoDB and the readers of symlink manifests cannot read it",
}


def lost_readers(before: Mapping[str, str], after: Mapping[str, str]) -> list[str]:
    """Return a sentence for each feature that a table gains when its properties change so."""
    return [
        f"It gains {feature}, so {LOST[feature]}. Use Spark or deltalake's scan()."
        for feature in sorted(_features(after) - _features(before))
    ]


def _features(properties: Mapping[str, str]) -> set[str]:
    has = {
        "column mapping": mapping_mode(properties) != "none",
        # A table whose vectors were turned off still has the feature.
        "deletion vectors": properties.get(VECTORS_ENABLED, "").lower() == "true"
        or "delta.feature.deletionVectors" in properties,
    }
    return {feature for feature in has if has[feature]}
