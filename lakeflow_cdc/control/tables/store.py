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
    """Another job's commit to a control table came first."""

    def __init__(self, location: str) -> None:
        super().__init__(f"Another job wrote to {location} at the same time.")


class Store(ABC):
    """The storage of one control table. It caches the records until the table's version changes."""

    # Raises if this job may no longer write. It is called after the table's version has been read, and the write
    # then lands before any other job's or not at all.
    fence: Callable[[], None] | None = None
    can_remove_parts = False

    def __init__(self, location: str, fields: Fields) -> None:
        self._location = location
        self._schema = pa.schema([("format_version", pa.int32()), *fields])
        self._cached: tuple[object, list[Record]] = None, []

    def read(self) -> list[Record]:
        """Return the records, as the same list for as long as the table does not change."""
        version, cached = self._version(), self._cached
        if version != cached[0]:
            records = self._records() if version else []
            if any(record["format_version"] > FORMAT_VERSION for record in records):
                raise LakeflowError(f"{self._location} was written by a newer lakeflow-cdc. Upgrade this one.")
            names = self._schema.names
            for record in records:
                if len(record) < len(names):  # An earlier release wrote it, without the columns that came later.
                    record.update(dict.fromkeys(names) | record)
            self._cached = cached = version, records
        return cached[1]

    @property
    def was_found(self) -> bool:
        """Whether the last `read` found a table."""
        return self._cached[0] is not None

    def write(self, records: list[Record], mode: Mode) -> list[Record]:
        """Write the records, and return them as stored. After an overwrite, `read` returns that same list."""
        stamped = self._stamped(records)
        version = self._write(pa.Table.from_pylist(stamped, self._schema), mode)
        if mode == "overwrite":  # so a job need not read what it has just written
            self._cached = version, stamped
        return stamped

    def add_part(self, records: list[Record], kept: list[Record], first_removed: int) -> list[Record]:
        """Append to the table as it was last read, and return the list that `read` then returns.

        The records supersede all rows except `kept`, which are the rows with a serial below `first_removed`.
        """
        stamped = self._stamped(records)
        version = self._add_part(pa.Table.from_pylist(stamped, self._schema), first_removed)
        self._cached = cached = version, kept + stamped
        return cached[1]

    def _stamped(self, records: list[Record]) -> list[Record]:
        blank = dict.fromkeys(self._schema.names) | {"format_version": 1}
        return [blank | record for record in records]

    def seal(self) -> None:
        """Make an empty commit, so that no fenced write that is under way can land afterwards."""
        if self._version():
            with suppress(OvertakenError):  # the other job's commit has the same effect
                self.write([], "append")

    def vacuum(self) -> None:
        """Remove old files. This is safe while the table's writer is running."""
        if self._version():
            self._vacuum()

    @abstractmethod
    def _version(self) -> object:
        """Return the table's version, or None if there is no table. A recreated table repeats no earlier value."""

    @abstractmethod
    def _records(self) -> list[Record]: ...

    @abstractmethod
    def _write(self, rows: pa.Table, mode: Mode) -> object:
        """Write the rows, and return what `_version` returns until the next write."""

    @abstractmethod
    def _add_part(self, rows: pa.Table, first_removed: int) -> object:
        """Like `_write`, but never create the table, which would then lack its other parts."""

    @abstractmethod
    def _vacuum(self) -> None: ...


class FolderStore(Store):
    """A control table in a folder, which is read and written without Spark."""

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
        if not small_tables.has_directly_readable_files(snapshot):
            return list(small_tables.read(self._log, snapshot).to_pylist())
        cached = self._by_file
        self._by_file = by_file = {
            name: cached.get(name) or small_tables.read_file(self._log, snapshot, name).to_pylist()
            for name in snapshot.files
        }
        return [record for records in by_file.values() for record in records]

    def _write(self, rows: pa.Table, mode: Mode) -> object:
        return self._commit(lambda base: small_tables.write(self._log, base, rows, mode == "overwrite", PROPERTIES))

    def _add_part(self, rows: pa.Table, first_removed: int) -> object:
        def write(base: Snapshot | None) -> Snapshot:
            assert base
            kept = {name for name, file in base.files.items() if _min_serial(file) < first_removed}
            return small_tables.write(self._log, base, rows, True, PROPERTIES, kept=kept)

        return self._commit(write, only_on=self._cached[0])

    def _commit(self, write: Callable[[Snapshot | None], Snapshot], only_on: object = None) -> object:
        """Call `write` on the latest snapshot, and return the new version.

        A lost race is retried, unless the store is fenced or the write is valid `only_on` one version.
        """
        while True:
            base = self._log.snapshot()
            if self.fence:
                self.fence()
            if only_on and only_on != (base and base.identity):
                raise OvertakenError(self._location)
            failpoint("control.write", store=self)
            try:
                if base and (action := _adding_columns(base, self._schema)):
                    base = self._log.commit(base, [action], "ADD COLUMNS")
                return write(base).identity
            except VersionTakenError as error:
                if self.fence:
                    self.fence()
                    raise OvertakenError(self._location) from error

    def _vacuum(self) -> None:
        cleanup.vacuum(self._log)
        cleanup.clean_log(self._log)


def _min_serial(file: LiveFile) -> int:
    """Return the file's lowest serial according to its statistics, or 0 if they do not show it."""
    stats = json.loads(file.add.get("stats") or "{}")
    return int(stats.get("minValues", {}).get(SERIAL, 0)) if stats.get("nullCount", {}).get(SERIAL) == 0 else 0


def _adding_columns(snapshot: Snapshot, schema: pa.Schema) -> Action | None:
    """Return the action that adds the columns which a table of an earlier release lacks, if there are any."""
    present = {column["name"] for column in snapshot.columns}
    if present.issuperset(schema.names):
        return None
    lacking = pa.schema([column for column in schema if column.name not in present])
    columns = [*snapshot.columns, *json.loads(Schema.from_arrow(lacking).to_json())["fields"]]
    return {"metaData": {**snapshot.metadata, "schemaString": json.dumps({"type": "struct", "fields": columns})}}
