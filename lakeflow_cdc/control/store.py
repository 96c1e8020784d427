"""A small Delta table, read and written with no JVM."""

from pathlib import Path
from typing import Any, Literal

import pyarrow as pa
from deltalake import DeltaTable, write_deltalake

from lakeflow_cdc.model.errors import LakeflowError

FORMAT_VERSION = 1
Record = dict[str, Any]

# Only the latest version is ever read, and apply writes one for every batch.
_PROPERTIES = {
    "delta.logRetentionDuration": "interval 10 minutes",
    "delta.deletedFileRetentionDuration": "interval 10 minutes",
    "delta.checkpointInterval": "20",
}
_VACUUM_EVERY = 100


class Store:
    def __init__(self, path: Path, fields: list[tuple[str, pa.DataType]]) -> None:
        self._path = path
        self._schema = pa.schema([("format_version", pa.int32()), *fields])
        self._cached: tuple[tuple[str, int], list[Record]] | None = None

    def read(self) -> list[Record]:
        """The same list for as long as the table does not change."""
        if not any((self._path / "_delta_log").glob("*.json")):
            return []
        table = DeltaTable(self._path)
        version = (str(table.metadata().id), table.version())
        if self._cached is None or self._cached[0] != version:
            records = pa.table(table.scan()).to_pylist()
            if any(record["format_version"] > FORMAT_VERSION for record in records):
                raise LakeflowError(f"{self._path} was written by a newer lakeflow-cdc. Upgrade this one.")
            self._cached = version, records
        return self._cached[1]

    def write(self, records: list[Record], mode: Literal["append", "overwrite"]) -> None:
        rows = pa.Table.from_pylist([record | {"format_version": FORMAT_VERSION} for record in records], self._schema)
        write_deltalake(self._path, rows, mode=mode, configuration=_PROPERTIES)
        table = DeltaTable(self._path)
        if table.version() % _VACUUM_EVERY == _VACUUM_EVERY - 1:
            table.vacuum(dry_run=False, full=True)
