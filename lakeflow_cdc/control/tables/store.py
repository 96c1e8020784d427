"""A control table: a small Delta table that is read whole."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal

import pyarrow as pa
from deltalake import Schema

from lakeflow_cdc.model.errors import LakeflowError, TransientError
from lakeflow_cdc.storage.delta import cleanup, small_tables
from lakeflow_cdc.storage.delta.log import DeltaLog, VersionTakenError
from lakeflow_cdc.storage.delta.snapshot import Action, LiveFile, Snapshot
from lakeflow_cdc.storage.folder import Folder
from lakeflow_cdc.telemetry.failpoints import failpoint

FORMAT_VERSION = 2  # the newest. A record has 1 unless it says otherwise.
SERIAL = "serial"  # the column that tells which write a row is from, in a table that is written in parts
Record = dict[str, Any]
Fields = list[tuple[str, pa.DataType]]
Mode = Literal["append", "overwrite"]

# Only the latest version is ever read, and apply writes one for every batch.
PROPERTIES = {
    "delta.logRetentionDuration": "interval 10 minutes",
    "delta.deletedFileRetentionDuration": "interval 10 minutes",
    "delta.checkpointInterval": "20",
}


class OvertakenError(TransientError):
    def __init__(self, place: str) -> None:
        super().__init__(f"Another job wrote to {place} at the same time.")


class Store(ABC):
    # Raises if this job may no longer write. It is called after the table's version has been read, and the write
    # then lands before any other job's or not at all.
    fence: Callable[[], None] | None = None
    can_remove_parts = False

    def __init__(self, place: str, fields: Fields) -> None:
        self._place = place
        self._schema = pa.schema([("format_version", pa.int32()), *fields])
        self._cached: tuple[object, list[Record]] = None, []

    def read(self) -> list[Record]:
        """Returns the same list for as long as the table does not change."""
        version, cached = self._version(), self._cached
        if version != cached[0]:
            records = self._records() if version else []
            if any(record["format_version"] > FORMAT_VERSION for record in records):
                raise LakeflowError(f"{self._place} was written by a newer lakeflow-cdc. Upgrade this one.")
            self._cached = cached = version, records
        return cached[1]

    @property
    def was_found(self) -> bool:
        """Whether the last `read` found a table."""
        return self._cached[0] is not None

    def write(self, records: list[Record], mode: Mode) -> list[Record]:
        """Returns the records as stored. After an overwrite, that is the list that `read` gives."""
        stamped = self._stamped(records)
        version = self._write(pa.Table.from_pylist(stamped, self._schema), mode)
        if mode == "overwrite":  # so a job need not read what it has just written
            self._cached = version, stamped
        return stamped

    def add_part(self, records: list[Record], kept: list[Record], first_removed: int) -> list[Record]:
        """Appends to the table as it was last read, and returns the list that `read` then gives.

        The records supersede all rows but `kept`, which are those with a serial below `first_removed`.
        """
        stamped = self._stamped(records)
        version = self._add_part(pa.Table.from_pylist(stamped, self._schema), first_removed)
        self._cached = cached = version, kept + stamped
        return cached[1]

    def _stamped(self, records: list[Record]) -> list[Record]:
        blank = dict.fromkeys(self._schema.names) | {"format_version": 1}
        return [blank | record for record in records]

    def seal(self) -> None:
        """No fenced write that is under way lands after this."""
        if self._version():
            with suppress(OvertakenError):  # which has the same effect
                self.write([], "append")

    def vacuum(self) -> None:
        """Removes old files. It may run beside the table's writer."""
        if self._version():
            self._vacuum()

    @abstractmethod
    def _version(self) -> object:
        """Returns None if there is no table. A table that is made anew repeats no value."""

    @abstractmethod
    def _records(self) -> list[Record]: ...

    @abstractmethod
    def _write(self, rows: pa.Table, mode: Mode) -> object:
        """Returns what `_version` then gives, until another write."""

    @abstractmethod
    def _add_part(self, rows: pa.Table, first_removed: int) -> object:
        """Like `_write`. It never makes the table, which would then lack the other parts."""

    @abstractmethod
    def _vacuum(self) -> None: ...


class FolderStore(Store):
    can_remove_parts = True

    def __init__(self, folder: Folder, fields: Fields) -> None:
        super().__init__(folder.location, fields)
        self._log = DeltaLog(folder)
        self._by_file: dict[str, list[Record]] = {}  # so that an append costs a reader one file

    def _version(self) -> object:
        snapshot = self._log.snapshot()
        return snapshot and snapshot.identity

    def _records(self) -> list[Record]:
        if not (snapshot := self._log.snapshot()):
            return []
        if not small_tables.has_plain_files(snapshot):
            return list(small_tables.read(self._log, snapshot).to_pylist())
        known = self._by_file
        self._by_file = by_file = {
            name: known.get(name) or small_tables.read_file(self._log, snapshot, name).to_pylist()
            for name in snapshot.files
        }
        return [record for records in by_file.values() for record in records]

    def _write(self, rows: pa.Table, mode: Mode) -> object:
        return self._commit(lambda base: small_tables.write(self._log, base, rows, mode == "overwrite", PROPERTIES))

    def _add_part(self, rows: pa.Table, first_removed: int) -> object:
        def write(base: Snapshot | None) -> Snapshot:
            assert base
            kept = {name for name, file in base.files.items() if _least_serial(file) < first_removed}
            return small_tables.write(self._log, base, rows, True, PROPERTIES, kept=kept)

        return self._commit(write, only_on=self._cached[0])

    def _commit(self, write: Callable[[Snapshot | None], Snapshot], only_on: object = None) -> object:
        while True:
            base = self._log.snapshot()
            if self.fence:
                self.fence()
            if only_on and only_on != (base and base.identity):
                raise OvertakenError(self._place)
            failpoint("control.write", store=self)
            try:
                if base and (action := _adding_columns(base, self._schema)):
                    base = self._log.commit(base, [action], "ADD COLUMNS")
                return write(base).identity
            except VersionTakenError as error:
                if self.fence:
                    self.fence()
                    raise OvertakenError(self._place) from error

    def _vacuum(self) -> None:
        cleanup.vacuum(self._log)
        cleanup.clean_log(self._log)


def _least_serial(file: LiveFile) -> int:
    """0 unless the file's statistics show that each of its rows has a higher one."""
    stats = json.loads(file.add.get("stats") or "{}")
    return int(stats.get("minValues", {}).get(SERIAL, 0)) if stats.get("nullCount", {}).get(SERIAL) == 0 else 0


def _adding_columns(snapshot: Snapshot, schema: pa.Schema) -> Action | None:
    """The action that gives a table of an earlier release the columns that it lacks."""
    present = {column["name"] for column in snapshot.columns}
    if present.issuperset(schema.names):
        return None
    lacking = pa.schema([column for column in schema if column.name not in present])
    columns = [*snapshot.columns, *json.loads(Schema.from_arrow(lacking).to_json())["fields"]]
    return {"metaData": {**snapshot.metadata, "schemaString": json.dumps({"type": "struct", "fields": columns})}}
