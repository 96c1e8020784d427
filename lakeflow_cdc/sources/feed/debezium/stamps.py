"""Reads the ordering fields of each connector's `source` block."""

import json
from collections.abc import Mapping
from typing import Any

from lakeflow_cdc.sources.feed.message import Stamp

_UNREADABLE = (KeyError, TypeError, ValueError, AttributeError, IndexError)


def micros_of(source: Mapping[str, Any]) -> int | None:
    fine, coarse = source.get("ts_us"), source.get("ts_ms")
    return fine if isinstance(fine, int) else coarse * 1000 if isinstance(coarse, int) else None


def stamp_of(source: Mapping[str, Any], connector: str) -> Stamp | None:
    """Return the message's stamp, or None if its fields are missing. Kafka's order alone then counts."""
    time = micros_of(source) or 0
    try:
        match connector:
            case "mysql":  # `row` is left out: the events of a compressed transaction share a `pos`
                log_position = int(source["file"].rpartition(".")[2]), int(source["pos"])
                origin, _, number = (source.get("gtid") or "").replace("-", ":").rpartition(":")
                return Stamp(log_position, (time, int(number or 0)), f"{source.get('server_id')} {origin}")
            case "postgresql":  # `lsn` alone is not in commit order
                last_commit, lsn = json.loads(source["sequence"])
                return Stamp((int(last_commit or 0), int(lsn)), (time,), transaction=str(source.get("txId") or ""))
            case "oracle":  # `scn` is not in commit order either
                return Stamp((int(source["commit_scn"]),), (time,), str(source.get("redo_thread")))
            case "sqlserver":
                return Stamp(tuple(int(part, 16) for part in source["commit_lsn"].split(":")), (time,))
    except _UNREADABLE:
        pass
    return None
