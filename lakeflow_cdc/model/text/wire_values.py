"""The forms that values have in the lake, and their kin on the wire."""

import base64
import re
from datetime import UTC, date, datetime, timedelta

import numpy as np

EPOCH, MICROSECOND = datetime(1970, 1, 1), timedelta(microseconds=1)
_JSON_TOKEN = re.compile(r'("(?:[^"\\]|\\.)*")|\s*([,:])\s*', re.S)


def b64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def micros_of(time: datetime) -> int:
    return ((time.astimezone(UTC).replace(tzinfo=None) if time.tzinfo else time) - EPOCH) // MICROSECOND


def days_of(day: date) -> int:
    return (day - EPOCH.date()).days


def time_micros(text: str) -> int:
    """Of a TIME, which may be negative or longer than a day."""
    if not (found := re.fullmatch(r"(-?)(\d+):(\d\d)(?::(\d\d)(?:\.(\d+))?)?Z?", text)):
        raise ValueError("it is not a time")
    seconds = int(found[2]) * 3600 + int(found[3]) * 60 + int(found[4] or 0)
    return (seconds * 10**6 + int((found[5] or "").ljust(6, "0")[:6])) * (-1 if found[1] else 1)


def time_text(nanos: int, digits: int | None) -> str:
    """As MySQL prints it. If the column's digits are not known, as many as the value needs."""
    seconds, fraction = divmod(abs(nanos), 10**9)
    after = f"{fraction:09}".rstrip("0").ljust(digits or 0, "0")
    whole = f"{'-' * (nanos < 0)}{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"
    return f"{whole}.{after}" if after else whole


def spaced_json(text: str, space: str) -> str:
    """MySQL prints a space after each comma and colon, and Debezium none. The values' own text stays."""
    return _JSON_TOKEN.sub(lambda found: found[1] or found[2] + space, text)


def shortest_float(value: float) -> float:
    """The double that prints with a FLOAT's own digits."""
    return float(str(np.float32(value)))
