"""The changes to an adopted table that need its user's consent. The table keeps what was allowed, for later jobs."""

import json
from collections.abc import Iterable, Mapping
from typing import Literal, get_args

Consent = Literal[
    "deletion-vectors",
    "type-widening",
    "column-mapping",
    "timestamp-ntz",
    "format-version-2",
    "drop-columns",
    "rewrite",
]
CONSENTS: tuple[Consent, ...] = get_args(Consent)

_ALLOWED = "lakeflow-cdc.adopted"


def recorded(allowed: Iterable[Consent]) -> dict[str, str]:
    """Return the property of an adopted table."""
    return {_ALLOWED: json.dumps(sorted(set(allowed)))}


def allowed_in(properties: Mapping[str, str]) -> frozenset[Consent]:
    return frozenset(json.loads(properties.get(_ALLOWED, "[]")))


def is_adopted(properties: Mapping[str, str]) -> bool:
    return _ALLOWED in properties


def is_withheld(consent: Consent, properties: Mapping[str, str]) -> bool:
    """Return whether the table with these properties was adopted, and without that consent."""
    return is_adopted(properties) and consent not in allowed_in(properties)
