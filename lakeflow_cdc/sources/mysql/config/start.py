"""The forms of `sources.NAME.start`."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal, cast

_UUID = "[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_GTIDS = rf"{_UUID}(?:(?::[a-z_]\w*)?:\d+(?:-\d+)?)+|\d+-\d+-\d+"


@dataclass(frozen=True)
class FileOffset:
    """A start at a binlog file and an offset in that file."""

    file: str
    offset: int


@dataclass(frozen=True)
class AfterGtids:
    """A start right after the transactions of a GTID set."""

    text: str


StartPoint = Literal["snapshot", "latest", "earliest"] | FileOffset | AfterGtids | datetime


def parse_start(value: object) -> StartPoint:
    if isinstance(value, Mapping) and set(value) == {"file", "offset"}:
        value = f"{value['file']}:{value['offset']}"
    text = str(value).strip()
    if text.lower() in ("snapshot", "latest", "earliest"):
        return cast(StartPoint, text.lower())
    if re.match(r"\d{4}-\d\d-\d\d", text):
        with suppress(ValueError):
            time = datetime.fromisoformat(text)
            return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
    elif all(re.fullmatch(_GTIDS, part, re.ASCII) for part in "".join(text.lower().split()).split(",")):
        return AfterGtids("".join(text.lower().split()))
    elif match := re.fullmatch(r"(.+\.\d+):(\d+)", text, re.ASCII):
        return FileOffset(match[1], int(match[2]))
    raise ValueError(
        f"{text!r} is not a place to start. Write snapshot, latest, earliest, a GTID set, "
        "a file and offset such as binlog.000042:157, or a time such as 2026-03-01T12:00:00Z"
    )
