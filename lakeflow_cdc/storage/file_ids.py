"""Ids for file names. Each is a version 7 UUID, so a name shows when the writing of its file began."""

import re
import secrets
import time
from uuid import UUID

_TIME_IN_ID = re.compile(r"([0-9a-f]{8})-([0-9a-f]{4})-7[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}")


def now_millis() -> int:
    return time.time_ns() // 10**6


def new_file_id() -> UUID:
    return UUID(int=now_millis() << 80 | 7 << 76 | secrets.randbits(12) << 64 | 2 << 62 | secrets.randbits(62))


def creation_millis(name: str) -> int | None:
    """Return when the writing of a file began, in milliseconds since 1970, or None if its name has no such id."""
    return int(match[1] + match[2], 16) if (match := _TIME_IN_ID.search(name)) else None
