"""The apply job's control table: a row for each route, and one for each source with the progress of its idle routes."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from threading import RLock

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
from lakeflow_cdc.control.tables.keyed_table import KeyedTable
from lakeflow_cdc.control.tables.store import SERIAL, Record, Store
from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.model.names import Route
from lakeflow_cdc.model.rules.masks import Mask
from lakeflow_cdc.model.schema.table import arrow_type
from lakeflow_cdc.model.state.applied_routes import Advance, AppliedRoutes, IdleProgress
from lakeflow_cdc.model.state.progress import Applied

_VACUUM_EVERY = 500
_HELD_BACK = "held"
_MASK = TypeAdapter(Mask)
_POSITIONS = ("position", "merging_to", "emptied_at", "replaces", "changed", "read_to")
FIELDS = [
    *NAME_FIELDS,
    *((name, pa.string()) for name in ("copy_id", "schema", "mask", "waits_for", "rewritten", *_POSITIONS)),
    *HALT_FIELDS,
    ("topic_offset", pa.int64()),
    ("merging_from", pa.int64()),
    ("postponed", pa.int64()),
    ("complete_through", arrow_type("timestamp")),
    (SERIAL, pa.int64()),
]
_NO_PROGRESS = dict.fromkeys(("position", "topic_offset", "complete_through"))  # in the row of an idle route
_BLANK = {name: None for name, _ in FIELDS if name != SERIAL}

_Key = Route | str  # a route, or the name of a source


class AppliedLog:
    """Reads and writes how far apply has brought each route. An instance is safe for threads."""

    def __init__(self, store: Store) -> None:
        self._store, self._table = store, KeyedTable(store, _key_of)
        self._lock, self._writes = RLock(), 0
        self._records: Mapping[_Key, Record] = {}
        self._routes = AppliedRoutes()  # the parsed form of `_records`
        self._kept_routes: Collection[Route] | None = None  # the last `to_keep`, which has every stored route

    def read(self) -> AppliedRoutes:
        """Return the routes' progress, as the same object for as long as the table does not change."""
        with self._lock:
            if (records := self._table.read()) is not self._records:
                self._records, self._routes, self._kept_routes = records, self._parsed(records), None
            return self._routes

    @property
    def was_found(self) -> bool:
        """Whether the last `read` found a table."""
        return self._store.was_found

    def write(self, routes: Mapping[Route, Applied]) -> None:
        """Replace the whole table, so that none of its files holds an earlier row."""
        rows = {route: _as_stored(applied) for route, applied in routes.items()}
        with self._lock:
            records = self._table.overwrite([name_record(route) | _record(row) for route, row in rows.items()])
            self._records, self._routes, self._kept_routes = records, AppliedRoutes(rows), None

    def update(
        self, changed: Mapping[Route, Applied], advances: Mapping[str, Advance], to_keep: Collection[Route]
    ) -> None:
        """Change the table as it was last read, in at most one commit. Remove the routes that are not in `to_keep`."""
        with self._lock:
            changed = {route: _as_stored(applied) for route, applied in changed.items() if route in to_keep}
            routes, touched = self._routes.updated(changed, advances)
            removed = {route for route in routes if route not in to_keep} if to_keep is not self._kept_routes else set()
            records: dict[_Key, Record] = {route: _route_record(route, routes) for route in touched}
            records |= {source: _source_record(source, routes.progress[source]) for source in advances}
            new = {key: record for key, record in records.items() if not _is_stored(record, self._records.get(key))}
            if new or removed:
                self._records = self._table.put(new, list(removed))
                self._writes += 1
            self._routes, self._kept_routes = routes.without(removed) if removed else routes, to_keep
        if new and self._writes % _VACUUM_EVERY == 0:  # this table would fill a disk if maintenance were off
            self.trim()

    def trim(self) -> None:
        self._store.vacuum()

    def _parsed(self, records: Mapping[_Key, Record]) -> AppliedRoutes:
        """Parse the records, except those that are the same objects as in the last read."""
        progress = {key: _progress(record) for key, record in records.items() if isinstance(key, str)}
        rows, idle = {}, {source: list[Route]() for source in progress}
        for route, record in records.items():
            if isinstance(route, Route):
                shared = None if record["position"] else progress[route.table.source]
                is_parsed = record is self._records.get(route)
                rows[route] = self._routes.rows[route] if is_parsed else _applied(record, shared or _progress(record))
                if shared:
                    idle[route.table.source].append(route)
        return AppliedRoutes(rows, {source: frozenset(routes) for source, routes in idle.items()}, progress)


def _key_of(record: Record) -> _Key:
    return record["source"] if record["table"] is None else route_in(record)


def _is_stored(record: Record, stored: Record | None) -> bool:
    return stored is not None and record.items() <= stored.items()


def _source_record(source: str, progress: IdleProgress) -> Record:
    return _BLANK | {"source": source} | _progress_record(progress)


def _route_record(route: Route, routes: AppliedRoutes) -> Record:
    return _BLANK | name_record(route) | _record(routes.rows[route]) | (_NO_PROGRESS if routes.is_idle(route) else {})


def _progress_record(progress: IdleProgress | Applied) -> Record:
    return {
        "position": str(progress.position),
        "topic_offset": progress.topic_offset,
        "complete_through": progress.complete_through,
    }


def _progress(record: Record) -> IdleProgress:
    return IdleProgress(Position.parse(record["position"]), record["topic_offset"], record["complete_through"])


def _as_stored(applied: Applied) -> Applied:
    """Forget that a halted route is held back, since the two reasons share their columns."""
    return replace(applied, held_back=None) if applied.halt and applied.held_back else applied


def _record(applied: Applied) -> Record:
    return {
        "copy_id": applied.copy_id,
        **_progress_record(applied),
        "merging_to": applied.merging_to and str(applied.merging_to),
        "merging_from": applied.merging_from,
        "schema": applied.schema and SCHEMA.dump_json(applied.schema).decode(),
        "emptied_at": applied.emptied_at and str(applied.emptied_at),
        "replaces": applied.replaces and str(applied.replaces),
        "changed": applied.changed and str(applied.changed),
        "read_to": applied.read_to and str(applied.read_to),
        "postponed": applied.postponed or None,
        "waits_for": applied.waits_for,
        "rewritten": applied.rewritten,
        "mask": applied.mask and _MASK.dump_json(applied.mask).decode(),
        **(
            halt_record(applied.halt)
            or ({"halt": _HELD_BACK, "reason": applied.held_back} if applied.held_back else {})
        ),
    }


def _applied(record: Record, progress: IdleProgress) -> Applied:
    def position(column: str) -> Position | None:
        return Position.parse(record[column]) if record[column] else None

    is_held_back = record["halt"] == _HELD_BACK
    return Applied(
        copy_id=record["copy_id"],
        position=progress.position,
        topic_offset=progress.topic_offset,
        complete_through=progress.complete_through,
        merging_to=position("merging_to"),
        merging_from=record["merging_from"],
        schema=record["schema"] and schema_in(record["schema"]),
        emptied_at=position("emptied_at"),
        replaces=position("replaces"),
        changed=position("changed"),
        read_to=position("read_to"),
        postponed=record["postponed"] or 0,
        waits_for=record["waits_for"],
        rewritten=record["rewritten"],
        mask=record["mask"] and _MASK.validate_json(record["mask"]),
        halt=None if is_held_back else halt_in(record),
        held_back=record["reason"] if is_held_back else None,
    )
