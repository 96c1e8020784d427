"""Ids for the names of files, which tell when the file was begun: UUIDs of version 7."""

import re
import secrets
import time
from uuid import UUID

_TIME = re.compile(r"([0-9a-f]{8})-([0-9a-f]{4})-7[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}")


def now_millis() -> int:
    return time.time_ns() // 10**6


def new_file_id() -> UUID:
    return UUID(int=now_millis() << 80 | 7 << 76 | secrets.randbits(12) << 64 | 2 << 62 | secrets.randbits(62))


def begun_at(name: str) -> int | None:
    """Returns when a file was begun, in milliseconds since 1970. None if its name has no such id."""
    return int(found[1] + found[2], 16) if (found := _TIME.search(name)) else None
