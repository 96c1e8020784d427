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
    named_in,
    schema_in,
)
from lakeflow_cdc.control.tables.store import Record, Store
from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.model.names import Route
from lakeflow_cdc.model.rules.table_rule import TargetSpec
from lakeflow_cdc.model.schema.table import arrow_type
from lakeflow_cdc.model.state.chunks import Chunk, CopiedChunk, Key
from lakeflow_cdc.model.state.copy import Copy, RecopyHistory
from lakeflow_cdc.model.state.progress import Copied, Halt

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
    def __init__(self, store: Store) -> None:
        self._store = store
        self._folded: tuple[list[Record], MappingProxyType[Route, Copied]] = [], MappingProxyType({})
        self._by_route: dict[Route, tuple[list[Record], Copied | None]] = {}

    def read(self) -> MappingProxyType[Route, Copied]:
        """Returns the same object for as long as the table does not change, and likewise for each route."""
        records, folded = self._store.read(), self._folded
        if records is not folded[0]:
            self._folded = folded = records, MappingProxyType(self._fold_changed(records))
        return folded[1]

    def _fold_changed(self, records: list[Record]) -> dict[Route, Copied]:
        """A wave adds records for a few routes, and the others are not parsed again."""
        grouped: dict[Route, list[Record]] = {}
        for record in _in_order(records):
            grouped.setdefault(named_in(record), []).append(record)
        earlier, by_route = self._by_route, {}
        for route, of_route in grouped.items():
            known = earlier.get(route)
            by_route[route] = known if known and known[0] == of_route else (of_route, _fold(of_route))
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
    ) -> None:
        """Records all of that in one commit."""
        records = [_copy_record(copy) for copy in begun]
        records += [_chunk_record(copy, copied) for copy, copied in chunks]
        records += [_copy_record(copy) | {"kind": "texts"} for copy in widened]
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
        """Drop the records that later ones have replaced, and leave one file. Needs the snapshot job's lock."""
        records = _in_order(self._store.read())
        kept: dict[Route, list[Record]] = {}
        for record in records:
            of_route = kept.setdefault(named_in(record), [])
            if record["kind"] in ("copy", "forget"):
                of_route.clear()
            elif of_route and of_route[-1]["kind"] == record["kind"] == "refusal":
                of_route.pop()
            if record["kind"] == "copy":  # an earlier release stored its expressions as they are
                record = record | {"landing": _sealed(_SPEC.validate_json(record["landing"]), record["copy_id"])}
            of_route.append(record)
        if records:
            self._store.write(
                [record for of_route in kept.values() for record in of_route if record["kind"] != "forget"], "overwrite"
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
        route=named_in(record),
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


def _fold(records: list[Record]) -> Copied | None:
    """Takes one route's records in order. A record that came late may be of a copy that is replaced or forgotten."""
    known: Copied | None = None
    chunks: list[CopiedChunk] = []
    for record in records:
        kind, copy = record["kind"], known.copy if known else None
        if kind == "copy":
            known, chunks = Copied(_copy_in(record)), []
        elif kind == "forget":
            known = None
        elif kind == "refusal":
            known = replace(known or Copied(None), refused=record["reason"])
        elif known and kind == "halt":
            known = replace(known, halt=halt_in(record), refused=None)
        elif not (known and copy and copy.id == record["copy_id"]):
            continue
        elif kind == "chunk":
            chunk = Chunk(record["chunk"], _key(record["start"]), _key(record["end"]))
            low, high, replay_after = (Position.parse(record[name]) for name in _WATERMARKS)
            if (chunk.number, chunk.start) != (len(chunks), chunks[-1].chunk.end if chunks else None):
                known = replace(known, halt=_BROKEN)
            chunks.append(CopiedChunk(chunk, record["rows"], low, high, replay_after, record["read_at"]))
        elif kind == "texts":
            known = replace(known, copy=replace(copy, schema=schema_in(record["schema"])))
        elif kind == "partial":
            known = replace(known, is_partial=True)
    return replace(known, copy=replace(known.copy, chunks=tuple(chunks))) if known and known.copy else known
