"""The text form of the value that a new column has in the rows from before it: an `Origin.value`."""

import json
from datetime import date, datetime
from decimal import Decimal


def origin_text(value: object) -> str | None:
    """Return the text of a landed value. That of an array is a JSON list of its elements' texts."""
    match value:
        case None:
            return None
        case list():
            return json.dumps([origin_text(element) for element in value])
        case datetime():
            return value.replace(tzinfo=None).isoformat()
        case date():
            return value.isoformat()
        case bytes():
            return value.hex()
        case Decimal():
            return f"{value:f}"
        case bool():
            return str(int(value))
    return str(value)
