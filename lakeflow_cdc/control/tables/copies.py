"""The snapshot job's control table: a record for each copy begun, each chunk finished and each copy halted."""

import json
from collections.abc import Iterable
from dataclasses import replace
from datetime import UTC, datetime
from types import MappingProxyType

import pyarrow as pa
from pydantic import TypeAdapter

from lakeflow_cdc.control.tables.fields import (
    HALT_FIELDS,
    NAME_FIELDS,
    SCHEMA,
    halt_in,
    halt_record,
    name_record,
    route_in,
    schema_in,
)
from lakeflow_cdc.control.tables.store import Record, Store
from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.model.names import Route
from lakeflow_cdc.model.rules.table_rule import TargetSpec
from lakeflow_cdc.model.schema.table import arrow_type
from lakeflow_cdc.model.state.chunks import Chunk, CopiedChunk, Key
from lakeflow_cdc.model.state.copy import Copy, RecopyHistory
from lakeflow_cdc.model.state.progress import Copied, Halt, with_waiting

_WATERMARKS = ("low", "high", "replay_after")
FIELDS = [
    ("record", pa.int64()),
    ("recorded_at", arrow_type("timestamp")),
    *NAME_FIELDS,
    *(
        (name, pa.string())
        for name in ("kind", "copy_id", "schema", "timeline", "start", "end", *_WATERMARKS, "succession", "landing")
    ),
    ("began_at", arrow_type("timestamp")),
    ("read_at", arrow_type("timestamp")),
    *(
        (name, pa.int64())
        for name in ("copy_number", "topic_offset", "estimated_chunks", "retention_seconds", "chunk", "rows")
    ),
    *HALT_FIELDS,
]
_BROKEN = Halt("recopy", "The records of its chunks do not join up, as if two jobs had written them at once.")
_RECOPY_HISTORY, _SPEC = TypeAdapter(RecopyHistory), TypeAdapter(TargetSpec)


class CopyLog:
    """An append-only log of records, from which the current copy of each route is rebuilt."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._cached: tuple[list[Record], MappingProxyType[Route, Copied]] = [], MappingProxyType({})
        self._by_route: dict[Route, tuple[list[Record], Copied | None]] = {}

    def read(self) -> MappingProxyType[Route, Copied]:
        """Return each route's copy. The mapping, and each of its values, stays the same object until it changes."""
        records, cached = self._store.read(), self._cached
        if records is not cached[0]:
            self._cached = cached = records, MappingProxyType(with_waiting(self._rebuild_changed(records)))
        return cached[1]

    def _rebuild_changed(self, records: list[Record]) -> dict[Route, Copied]:
        """Rebuild only the routes whose records have changed, since a wave adds records for just a few routes."""
        grouped: dict[Route, list[Record]] = {}
        for record in _in_order(records):
            grouped.setdefault(route_in(record), []).append(record)
        earlier, by_route = self._by_route, {}
        for route, route_records in grouped.items():
            cached = earlier.get(route)
            by_route[route] = (
                cached if cached and cached[0] == route_records else (route_records, _rebuild(route_records))
            )
        self._by_route = by_route
        return {route: copied for route, (_, copied) in by_route.items() if copied}

    def record(
        self,
        begun: Iterable[Copy] = (),
        chunks: Iterable[tuple[Copy, CopiedChunk]] = (),
        halted: Iterable[tuple[Route, Halt]] = (),
        refused: Iterable[tuple[Route, str]] = (),
        forgotten: Iterable[Route] = (),
        partial: Iterable[Copy] = (),
        widened: Iterable[Copy] = (),
        revised: Iterable[Copy] = (),
    ) -> None:
        """Record all of these events in one commit."""
        records = [_copy_record(copy) for copy in begun]
        records += [_chunk_record(copy, copied) for copy, copied in chunks]
        records += [_copy_record(copy) | {"kind": "texts"} for copy in widened]
        records += [_copy_record(copy) | {"kind": "spec"} for copy in revised]
        records += [name_record(route) | {"kind": "halt"} | halt_record(halt) for route, halt in halted]
        records += [name_record(route) | {"kind": "refusal", "reason": reason} for route, reason in refused]
        records += [name_record(copy.route) | {"kind": "partial", "copy_id": copy.id} for copy in partial]
        records += [name_record(route) | {"kind": "forget"} for route in forgotten]
        if records:
            first = max((record["record"] for record in self._store.read()), default=-1) + 1
            now = datetime.now(UTC)
            numbered = [record | {"record": number, "recorded_at": now} for number, record in enumerate(records, first)]
            self._store.write(numbered, "append")

    def trim(self) -> None:
        """Drop the records that later ones have replaced, and leave one file.

        The caller needs the snapshot job's lock.
        """
        records = _in_order(self._store.read())
        kept: dict[Route, list[Record]] = {}
        for record in records:
            route_records = kept.setdefault(route_in(record), [])
            if record["kind"] in ("copy", "forget"):
                route_records.clear()
            elif route_records and route_records[-1]["kind"] == record["kind"] == "refusal":
                route_records.pop()
            if record["kind"] == "copy":  # an earlier release stored the rule's expressions unsealed
                record = record | {"landing": _sealed(_SPEC.validate_json(record["landing"]), record["copy_id"])}
            route_records.append(record)
        if records:
            self._store.write(
                [record for route_records in kept.values() for record in route_records if record["kind"] != "forget"],
                "overwrite",
            )
            self._store.vacuum()


def _copy_record(copy: Copy) -> Record:
    return name_record(copy.route) | {
        "kind": "copy",
        "copy_id": copy.id,
        "copy_number": copy.number,
        "schema": SCHEMA.dump_json(copy.schema).decode(),
        "timeline": copy.timeline,
        "topic_offset": copy.topic_offset,
        "estimated_chunks": copy.estimated_chunks,
        "succession": _RECOPY_HISTORY.dump_json(copy.recopy_history).decode(),
        "landing": _sealed(copy.spec, copy.id),
        "began_at": copy.began_at,
        "retention_seconds": copy.retention_seconds,
    }


def _sealed(spec: TargetSpec, copy_id: str) -> str:
    return _SPEC.dump_json(replace(spec, rule=spec.rule.sealed(copy_id))).decode()


def _chunk_record(copy: Copy, copied: CopiedChunk) -> Record:
    chunk = copied.chunk
    return name_record(copy.route) | {
        "kind": "chunk",
        "copy_id": copy.id,
        "chunk": chunk.number,
        "start": chunk.start and json.dumps(chunk.start),
        "end": chunk.end and json.dumps(chunk.end),
        "rows": copied.rows,
        "read_at": copied.read_at,
        "low": str(copied.low),
        "high": str(copied.high),
        "replay_after": str(copied.replay_after),
    }


def _copy_in(record: Record) -> Copy:
    return Copy(
        route=route_in(record),
        id=record["copy_id"],
        number=record["copy_number"],
        schema=schema_in(record["schema"]),
        timeline=record["timeline"],
        topic_offset=record["topic_offset"],
        estimated_chunks=record["estimated_chunks"],
        recopy_history=_RECOPY_HISTORY.validate_json(record["succession"]),
        began_at=record["began_at"],
        retention_seconds=record["retention_seconds"],
        spec=_SPEC.validate_json(record["landing"]),
    )


def _key(text: str | None) -> Key | None:
    return tuple(json.loads(text)) if text else None


def _in_order(records: list[Record]) -> list[Record]:
    return sorted(records, key=lambda record: (record["record"], record["recorded_at"]))


def _rebuild(records: list[Record]) -> Copied | None:
    """Rebuild a route's copy from its records, given in order.

    A late record may belong to a replaced or forgotten copy.
    """
    copied: Copied | None = None
    chunks: list[CopiedChunk] = []
    for record in records:
        kind, copy = record["kind"], copied.copy if copied else None
        if kind == "copy":
            copied, chunks = Copied(_copy_in(record)), []
        elif kind == "forget":
            copied = None
        elif kind == "refusal":
            copied = replace(copied or Copied(None), refused=record["reason"])
        elif copied and kind == "halt":
            copied = replace(copied, halt=halt_in(record), refused=None)
        elif not (copied and copy and copy.id == record["copy_id"]):
            continue
        elif kind == "chunk":
            chunk = Chunk(record["chunk"], _key(record["start"]), _key(record["end"]))
            low, high, replay_after = (Position.parse(record[name]) for name in _WATERMARKS)
            if (chunk.number, chunk.start) != (len(chunks), chunks[-1].chunk.end if chunks else None):
                copied = replace(copied, halt=_BROKEN)
            chunks.append(CopiedChunk(chunk, record["rows"], low, high, replay_after, record["read_at"]))
        elif kind == "texts":
            copied = replace(copied, copy=replace(copy, schema=schema_in(record["schema"])))
        elif kind == "spec":
            copied = replace(copied, copy=replace(copy, spec=_SPEC.validate_json(record["landing"])), refused=None)
        elif kind == "partial":
            copied = replace(copied, is_partial=True)
    return replace(copied, copy=replace(copied.copy, chunks=tuple(chunks))) if copied and copied.copy else copied
