"""Reads the key that Debezium puts in a header when a row's key changes."""

import json
import re
from decimal import Decimal
from typing import Any

# Kafka Connect's default converter for headers prints nearly JSON. But it leaves dates and times bare, and does not
# escape control characters.
_STRING_OR_TIME = re.compile(r'("(?:[^"\\]|\\.)*")|(\d{4,}-\d\d-\d\d(?:T[\d:.]+Z)?|\d\d:\d\d:\d\d\.\d+Z)', re.S)


def header_content(data: bytes) -> Any:
    """Return the header's parsed content, or None if it cannot be read."""
    try:
        text = _STRING_OR_TIME.sub(lambda match: match[1] or f'"{match[2]}"', data.decode())
        return json.loads(text, parse_float=Decimal, strict=False)
    except (ValueError, RecursionError):
        return None
