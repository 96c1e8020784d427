"""The control table that `resnapshot`, `resume`, `erase` and `verify --repair` append to. The jobs only read it."""

from collections import Counter
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Literal

import pyarrow as pa

from lakeflow_cdc.control.tables.fields import NAME_FIELDS, name_record, route_in
from lakeflow_cdc.control.tables.store import Record, Store
from lakeflow_cdc.model.schema.table import arrow_type
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.model.state.route_state import Requests

Kind = Literal["resnapshot", "resume", "erase", "repair", "accept_loss"]
FIELDS = [("recorded_at", arrow_type("timestamp")), *NAME_FIELDS, ("kind", pa.string()), ("copy_id", pa.string())]


class RequestLog:
    """An append-only log of requests. Each request applies to one copy."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._cached: tuple[list[Record], Requests] = [], Requests()

    def read(self) -> Requests:
        """Return all requests, as the same object for as long as the table does not change."""
        records, cached = self._store.read(), self._cached
        if records is not cached[0]:
            self._cached = cached = records, _summarize(records)
        return cached[1]

    def record(self, requests: Iterable[tuple[Copy, Kind]]) -> None:
        now = datetime.now(UTC)
        records = [
            name_record(copy.route) | {"recorded_at": now, "kind": kind, "copy_id": copy.id} for copy, kind in requests
        ]
        if records:
            self._store.write(records, "append")


def _summarize(records: list[Record]) -> Requests:
    recopies = frozenset(record["copy_id"] for record in records if record["kind"] == "resnapshot")
    resumes = Counter(record["copy_id"] for record in records if record["kind"] == "resume")
    erasures = sorted(
        (route_in(record).target, record["recorded_at"]) for record in records if record["kind"] == "erase"
    )
    repairs = Counter(record["copy_id"] for record in records if record["kind"] == "repair")
    accepted = frozenset(record["copy_id"] for record in records if record["kind"] == "accept_loss")
    return Requests(recopies, resumes, dict(erasures), repairs, accepted)
