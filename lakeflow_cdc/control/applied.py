"""The apply job's control table: a row for each route, rewritten whole so that it stays one small file."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType

import pyarrow as pa
from pydantic import TypeAdapter

from lakeflow_cdc.control.fields import (
    HALT_FIELDS,
    NAME_FIELDS,
    SCHEMA,
    halt_in,
    halt_record,
    name_record,
    named_in,
    schema_in,
)
from lakeflow_cdc.control.store import Record, Store
from lakeflow_cdc.model.masks import Mask
from lakeflow_cdc.model.position import Position
from lakeflow_cdc.model.schema import arrow_type
from lakeflow_cdc.model.state import Applied
from lakeflow_cdc.model.tables import Route

_VACUUM_EVERY = 500
_HELD = "held"
_MASK = TypeAdapter(Mask)
_POSITIONS = ("position", "merging_to", "emptied_at", "replaces", "changed")
FIELDS = [
    *NAME_FIELDS,
    *((name, pa.string()) for name in ("copy_id", "schema", "mask", *_POSITIONS)),
    *HALT_FIELDS,
    ("topic_offset", pa.int64()),
    ("merging_from", pa.int64()),
    ("complete_through", arrow_type("timestamp")),
]


@dataclass(frozen=True)
class _Parsed:
    records: list[Record]
    routes: MappingProxyType[Route, Applied]


class AppliedLog:
    def __init__(self, store: Store) -> None:
        self._store, self._writes, self._parsed = store, 0, _Parsed([], MappingProxyType({}))

    def read(self) -> MappingProxyType[Route, Applied]:
        """The same object for as long as the table does not change."""
        records, parsed = self._store.read(), self._parsed
        if records is not parsed.records:
            routes = {named_in(record): _applied(record) for record in records}
            self._parsed = parsed = _Parsed(records, MappingProxyType(routes))
        return parsed.routes

    @property
    def was_found(self) -> bool:
        return self._store.was_found

    def write(self, routes: Mapping[Route, Applied]) -> None:
        """The next `read` gives the same objects, so an unchanged route keeps its state."""
        routes = {route: _as_stored(applied) for route, applied in routes.items()}
        records = [name_record(route) | _record(applied) for route, applied in routes.items()]
        self._parsed = _Parsed(self._store.write(records, "overwrite"), MappingProxyType(routes))
        self._writes += 1
        if self._writes % _VACUUM_EVERY == 0:  # this table would fill a disk if maintenance were off
            self.trim()

    def trim(self) -> None:
        self._store.vacuum()


def _as_stored(applied: Applied) -> Applied:
    """A halt and a hold share their columns."""
    return replace(applied, held=None) if applied.halt and applied.held else applied


def _record(applied: Applied) -> Record:
    return {
        "copy_id": applied.copy_id,
        "position": str(applied.position),
        "topic_offset": applied.topic_offset,
        "complete_through": applied.complete_through,
        "merging_to": applied.merging_to and str(applied.merging_to),
        "merging_from": applied.merging_from,
        "schema": applied.schema and SCHEMA.dump_json(applied.schema).decode(),
        "emptied_at": applied.emptied_at and str(applied.emptied_at),
        "replaces": applied.replaces and str(applied.replaces),
        "changed": applied.changed and str(applied.changed),
        "mask": applied.mask and _MASK.dump_json(applied.mask).decode(),
        **(halt_record(applied.halt) or ({"halt": _HELD, "reason": applied.held} if applied.held else {})),
    }


def _applied(record: Record) -> Applied:
    def position(column: str) -> Position | None:
        return Position.parse(record[column]) if record[column] else None

    is_held = record["halt"] == _HELD
    return Applied(
        copy_id=record["copy_id"],
        position=Position.parse(record["position"]),
        topic_offset=record["topic_offset"],
        complete_through=record["complete_through"],
        merging_to=position("merging_to"),
        merging_from=record["merging_from"],
        schema=record["schema"] and schema_in(record["schema"]),
        emptied_at=position("emptied_at"),
        replaces=position("replaces"),
        changed=position("changed"),
        mask=record["mask"] and _MASK.validate_json(record["mask"]),
        halt=None if is_held else halt_in(record),
        held=record["reason"] if is_held else None,
    )
