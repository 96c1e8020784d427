"""The apply job's control table: a row for each table, rewritten whole so that it stays one small file."""

from collections.abc import Mapping

import pyarrow as pa

from lakeflow_cdc.control.names import NAME_FIELDS, name_record, named_in
from lakeflow_cdc.control.store import Record, Store
from lakeflow_cdc.model.position import Position
from lakeflow_cdc.model.schema import arrow_type
from lakeflow_cdc.model.state import Applied
from lakeflow_cdc.model.tables import SourceTable

_VACUUM_EVERY = 500
FIELDS = [
    *NAME_FIELDS,
    *((name, pa.string()) for name in ("copy_id", "position", "merging_to", "reason")),
    ("topic_offset", pa.int64()),
    ("merging_from", pa.int64()),
    ("complete_through", arrow_type("timestamp")),
]


class AppliedLog:
    def __init__(self, store: Store) -> None:
        self._store, self._writes = store, 0

    def read(self) -> dict[SourceTable, Applied]:
        return {named_in(record): _applied(record) for record in self._store.read()}

    def write(self, tables: Mapping[SourceTable, Applied]) -> None:
        self._store.write([name_record(table) | _record(applied) for table, applied in tables.items()], "overwrite")
        self._writes += 1
        if self._writes % _VACUUM_EVERY == 0:  # this table would fill a disk if maintenance were off
            self.trim()

    def trim(self) -> None:
        self._store.vacuum()


def _record(applied: Applied) -> Record:
    return {
        "copy_id": applied.copy_id,
        "position": str(applied.position),
        "topic_offset": applied.topic_offset,
        "complete_through": applied.complete_through,
        "merging_to": applied.merging_to and str(applied.merging_to),
        "merging_from": applied.merging_from,
        "reason": applied.stopped,
    }


def _applied(record: Record) -> Applied:
    merging_to = record["merging_to"] and Position.parse(record["merging_to"])
    position = Position.parse(record["position"])
    details = record["topic_offset"], record["complete_through"], merging_to, record["reason"], record["merging_from"]
    return Applied(record["copy_id"], position, *details)
