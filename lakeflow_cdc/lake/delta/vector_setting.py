"""Decides which tables get deletion vectors, and warns about the tables that lack them.

Vectors shut some readers out, so a table gets them only when it is created, or when its user asks for them.
"""

from collections.abc import Mapping

from lakeflow_cdc.lake.protocol import TableStats
from lakeflow_cdc.model.problems import Problem
from lakeflow_cdc.model.schema.layout import Layout
from lakeflow_cdc.storage.delta.snapshot import VECTORS_ENABLED

# Delta refuses vectors beside these, whose purpose is to serve readers that lack them.
_FOR_OTHER_READERS = (
    "delta.compatibility.symlinkformatmanifest.enabled",
    "delta.enableicebergcompatv1",
    "delta.enableicebergcompatv2",
    "delta.universalformat.enabledformats",
)


def default_for(layout: Layout) -> dict[str, str]:
    """Return the property that turns vectors on in a new table, unless its rules decide otherwise."""
    return {} if _rules_decide(layout) else {VECTORS_ENABLED: "true"}


def can_be_turned_on(properties: Mapping[str, str], layout: Layout) -> bool:
    """Return whether an existing table lacks vectors, and neither its rules nor its other properties rule them out."""
    given = _lowered(properties)
    is_on = given.pop(VECTORS_ENABLED.lower(), None) == "true"
    return not (is_on or _rules_decide(layout) or _properties_decide(given))


def rewrite_warning(properties: Mapping[str, str], layout: Layout, stats: TableStats | None) -> Problem | None:
    """Warn that batches rewrite files, unless the table has vectors or its user has chosen to do without."""
    current, wanted = (_lowered(settings).get(VECTORS_ENABLED.lower()) for settings in (properties, layout.properties))
    if current == "true" or (wanted != "true" and (_properties_decide(properties) or _rules_decide(layout))):
        return None
    extent = f", up to all {stats.bytes / 1e6:,.1f} MB" if stats else ""
    cause = f"It has no deletion vectors, so each batch rewrites every file that holds a changed row{extent}."
    if wanted == "true":
        return Problem("warning", cause, "Its next maintenance turns them on. Run `maintain` to do that now.")
    remedy = f"Set `{VECTORS_ENABLED}` in its `table_properties`: true if all its readers take vectors, or else false."
    return Problem("warning", cause, remedy)


def _rules_decide(layout: Layout) -> bool:
    return _properties_decide(layout.properties) or _lowered(layout.properties).get("delta.minreaderversion") in (
        "1",
        "2",
    )


def _properties_decide(properties: Mapping[str, str]) -> bool:
    """Return whether the properties set vectors on or off, or rule them out."""
    given = _lowered(properties)
    return VECTORS_ENABLED.lower() in given or any(
        given.get(key, "false") not in ("false", "") for key in _FOR_OTHER_READERS
    )


def _lowered(properties: Mapping[str, str]) -> dict[str, str]:
    """Return the properties in lower case, since Delta reads its own keys in any case."""
    return {key.lower(): value.lower() for key, value in properties.items()}
