"""Delta tables in folders. Only the MERGE needs Spark."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa
from deltalake import CommitProperties, DeltaTable
from deltalake.exceptions import DeltaError
from deltalake.transaction import AddAction

from lakeflow_cdc.lake import merge, parquet
from lakeflow_cdc.lake.folders import folder_name, folder_problems
from lakeflow_cdc.lake.protocol import FOREIGN, DataFile
from lakeflow_cdc.model.bounds import Bounds
from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.schema import TableSchema, arrow_schema
from lakeflow_cdc.model.spark_sql import quote
from lakeflow_cdc.model.state import Problem
from lakeflow_cdc.model.tables import TableName

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

_COPY_PROPERTY, _NOTE = "lakeflow-cdc.copy", "lakeflow-cdc.wave"
_NEED_COLUMN_MAPPING = set(" ,;{}()\n\t=")


@dataclass(frozen=True)
class DeltaLake:
    path: Path

    def table(self, name: TableName) -> "DeltaLakeTable":
        return DeltaLakeTable(self.path / folder_name(name.database) / folder_name(name.table))

    def problems(self) -> list[Problem]:
        return folder_problems(self.path, "sink.path")


@dataclass(frozen=True)
class DeltaLakeTable:
    path: Path

    @property
    def location(self) -> str:
        return str(self.path)

    @property
    def sql_name(self) -> str:
        return f"delta.{quote(self.location)}"

    def require_fit(self, schema: TableSchema) -> None:
        for column in schema.columns:
            if _NEED_COLUMN_MAPPING & set(column.name):
                raise TableError(
                    f"The name of column {column.name!r} needs Delta's column mapping, which is not supported yet. "
                    "Rename the column, or exclude the table."
                )

    def exists(self) -> bool:
        """A `create` that was killed leaves a log with no commit, and that counts as nothing."""
        if not self.path.is_dir():
            return self.path.exists()
        log = self.path / "_delta_log"
        return any(entry != log for entry in self.path.iterdir()) or any(log.glob("*.json"))

    def owner(self) -> str | None:
        if not self.exists():
            return None
        try:
            return DeltaTable(self.path).metadata().configuration.get(_COPY_PROPERTY, FOREIGN)
        except (DeltaError, OSError):
            if any((self.path / "_delta_log").glob("*.json")):
                raise  # it may well be ours, and only unreadable for the moment
            return FOREIGN

    def create(self, schema: TableSchema, copy_id: str) -> None:
        columns = arrow_schema(schema.landed_columns)
        DeltaTable.create(self.path, columns, configuration={_COPY_PROPERTY: copy_id}, raise_if_key_not_exists=False)

    def write(self, batches: Iterable[pa.Table]) -> DataFile | None:
        return parquet.write_file(self.path, batches)

    def append(self, files: Sequence[DataFile], note: str) -> None:
        table, now = DeltaTable(self.path), time.time_ns() // 10**6
        table.create_write_transaction(
            [AddAction(file.name, file.size, {}, now, True, file.statistics) for file in files],
            "append",
            table.schema(),
            commit_properties=CommitProperties(custom_metadata={_NOTE: note}),
        )

    def last_note(self) -> str | None:
        return next((str(commit[_NOTE]) for commit in DeltaTable(self.path).history() if _NOTE in commit), None)

    def merge(self, changes: "DataFrame", schema: TableSchema, bounds: Bounds) -> None:
        merge.merge(self.sql_name, changes, schema, bounds)
