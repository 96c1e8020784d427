"""The control table that commands such as `pause`, `resume` and `resnapshot` append to. The jobs only read it."""

import uuid
from collections import Counter
from collections.abc import Collection, Iterable
from datetime import UTC, datetime
from typing import Literal

import pyarrow as pa

from lakeflow_cdc.control.tables.fields import NAME_FIELDS, name_record, route_in
from lakeflow_cdc.control.tables.store import Record, Store
from lakeflow_cdc.model.names import Route
from lakeflow_cdc.model.schema.table import arrow_type
from lakeflow_cdc.model.state.approval import approval_of
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.model.state.route_state import Pause, Requests

Kind = Literal["resnapshot", "resume", "erase", "repair", "accept_loss"]
FIELDS = [
    ("recorded_at", arrow_type("timestamp")),
    *NAME_FIELDS,
    *((name, pa.string()) for name in ("kind", "copy_id", "subject")),
]


class RequestLog:
    """An append-only log of requests. A pause applies to a route, and any other request to one copy."""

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
        self._append((copy.route, {"kind": kind, "copy_id": copy.id}) for copy, kind in requests)

    def pause(self, routes: Iterable[Route]) -> None:
        self._append((route, {"kind": "pause", "subject": uuid.uuid4().hex}) for route in routes)

    def unpause(self, routes: Collection[Route]) -> None:
        """End the routes' pauses. Each is named by its id, so the clocks of two machines need not agree."""
        pauses = (pause for pause in self.read().pauses.values() if pause.route in routes)
        self._append((pause.route, {"kind": "unpause", "subject": pause.id}) for pause in pauses)

    def approve(self, reasons: Iterable[tuple[Copy, str]]) -> None:
        """Approve what each copy waits for, given the reason of its stop."""
        self._append(
            (copy.route, {"kind": "approve", "copy_id": copy.id, "subject": approval_of(reason)})
            for copy, reason in reasons
        )

    def _append(self, requests: Iterable[tuple[Route, Record]]) -> None:
        now = datetime.now(UTC)
        if records := [name_record(route) | {"recorded_at": now} | fields for route, fields in requests]:
            self._store.write(records, "append")


def _summarize(records: list[Record]) -> Requests:
    recopies = frozenset(record["copy_id"] for record in records if record["kind"] == "resnapshot")
    resumes = Counter(record["copy_id"] for record in records if record["kind"] == "resume")
    erasures = sorted(
        (route_in(record).target, record["recorded_at"]) for record in records if record["kind"] == "erase"
    )
    repairs = Counter(record["copy_id"] for record in records if record["kind"] == "repair")
    accepted = frozenset(record["copy_id"] for record in records if record["kind"] == "accept_loss")
    approvals: dict[str, frozenset[str]] = {}
    for record in (record for record in records if record["kind"] == "approve"):
        approvals[record["copy_id"]] = approvals.get(record["copy_id"], frozenset()) | {record["subject"]}
    return Requests(recopies, resumes, dict(erasures), repairs, accepted, _pauses(records), approvals)


def _pauses(records: list[Record]) -> dict[str, Pause]:
    ended = {record["subject"] for record in records if record["kind"] == "unpause"}
    pauses = (
        Pause(record["subject"], route_in(record), record["recorded_at"])
        for record in records
        if record["kind"] == "pause" and record["subject"] not in ended
    )
    return {pause.id: pause for pause in sorted(pauses, key=lambda pause: pause.since, reverse=True)}
