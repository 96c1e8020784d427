"""Prints UUID, INET4 and INET6 values as MariaDB does."""

import struct
import uuid
from ipaddress import IPv4Address
from itertools import groupby


def address_text(kind: str, raw: bytes) -> str:
    if kind == "uuid":
        return str(uuid.UUID(bytes=raw))
    return str(IPv4Address(raw)) if kind == "inet4" else _inet6(raw)


def _inet6(raw: bytes) -> str:
    """Print an IPv6 address. Unlike Python, MariaDB shortens even a single zero, and prints embedded IPv4 with dots."""
    words = struct.unpack(">8H", raw)
    runs = [list(run) for zero, run in groupby(range(8), lambda index: not words[index]) if zero]
    gap = max(runs, key=len, default=[])
    if gap[:1] == [0] and (len(gap) == 6 or (len(gap) == 5 and words[5] == 0xFFFF)):
        return f"::{'ffff:' if words[5] else ''}{IPv4Address(raw[12:])}"
    sides = (words[: gap[0]], words[gap[-1] + 1 :]) if gap else (words,)
    return "::".join(":".join(f"{word:x}" for word in side) for side in sides)
