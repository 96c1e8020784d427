"""A Delta table that does through its log whatever needs no Spark, and the rest through Spark.

The work is the same wherever the table lies. A subclass only says how the log is found: `path` knows the folder, and
`catalog` asks for it.
"""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial

import pyarrow as pa

from lakeflow_cdc.lake.delta import files as delta_files
from lakeflow_cdc.lake.delta.definition import expected_snapshot, lake_type_of
from lakeflow_cdc.lake.delta.fast_path import why_not_fast_path
from lakeflow_cdc.lake.delta.table import DeltaSqlTable, commit_metadata_in
from lakeflow_cdc.lake.files.edits import NeedsSparkError
from lakeflow_cdc.lake.files.table import FileTable
from lakeflow_cdc.lake.protocol import DamagedError, DirectWrites
from lakeflow_cdc.lake.sql.table import OURS, ownership_properties
from lakeflow_cdc.model.schema.layout import Layout, Partition
from lakeflow_cdc.model.schema.table import Column, TableSchema
from lakeflow_cdc.storage.delta import cleanup, small_tables
from lakeflow_cdc.storage.delta.log import DeltaLog, VersionTakenError
from lakeflow_cdc.storage.delta.snapshot import FILES_KEPT, LOG_KEPT, Snapshot, duration_of, with_properties
from lakeflow_cdc.storage.file_ids import now_millis

_QUIET_MILLIS = 3_600_000
_LONGEST_WRITE = timedelta(days=1)  # A younger file may belong to a merge that has not committed yet.


@dataclass(frozen=True)
class OpenLog:
    """A table's log, with the version that was the newest when it was opened."""

    log: DeltaLog
    newest: Snapshot | None  # None if the log has no commit

    @property
    def snapshot(self) -> Snapshot:
        if not self.newest:
            raise DamagedError(f"The table at {self.log.folder.location} has no log.")
        return self.newest


@dataclass(frozen=True, kw_only=True)
class DeltaDirectTable(DeltaSqlTable):
    """A table whose log and files this process may be able to read and write by itself."""

    @abstractmethod
    def open_log(self, to_write: bool = False) -> OpenLog:
        """Open the table's log, or raise NeedsSparkError with the reason why only Spark may read it or write it."""

    def find_log(self, to_write: bool = False) -> OpenLog | None:
        """Open the table's log, or return None if that is left to Spark."""
        try:
            return self.open_log(to_write)
        except NeedsSparkError:
            return None

    def missing_files(self) -> set[str]:
        if not (opened := self.find_log()):
            return super().missing_files()
        folder = opened.log.folder
        if not (snapshot := delta_files.newest_snapshot(opened.log, reload=True)):
            return {opened.log.entries.location}
        inside = set(filter(None, (delta_files.name_within(folder, name) for name in snapshot.needed_files())))
        return {(folder / name).location for name in folder.missing(inside)}

    def properties(self) -> Mapping[str, str]:
        """Return the table's properties, and its features as Spark shows them."""
        if not (opened := self.find_log()):
            return super().properties()
        if not (snapshot := opened.newest):
            return {}
        return {**snapshot.properties, **{f"delta.feature.{name}": "supported" for name in snapshot.features}}

    def stored_columns(self) -> tuple[Column, ...]:
        stored = opened.newest.columns if (opened := self.find_log()) and opened.newest else ()
        columns = tuple(Column(column["name"], kind) for column in stored if (kind := lake_type_of(column["type"])))
        return columns if stored and len(columns) == len(stored) else super().stored_columns()

    def version(self) -> int:
        return opened.snapshot.version if (opened := self.find_log()) else super().version()

    def size(self) -> int:
        return opened.snapshot.size if (opened := self.find_log()) else super().size()

    def count_written_bytes(self) -> Callable[[], int] | None:
        opened = self.find_log()
        return partial(opened.log.bytes_added_after, opened.snapshot.version) if opened else None

    def commit_infos(self, after: int, through: int) -> Sequence[tuple[int, Mapping[str, object]]]:
        opened = self.find_log()
        return list(opened.log.history(through, after)) if opened else super().commit_infos(after, through)

    def commit_metadata_history(self) -> list[str]:
        if not (opened := self.find_log()):
            return super().commit_metadata_history()
        return commit_metadata_in([info.get("userMetadata") for _, info in opened.log.history(opened.snapshot.version)])

    def open_for_appends(self) -> DirectWrites:
        self.require_fast_path_enabled()
        opened = self.open_log(to_write=True)
        return delta_files.direct_writes(opened.log, opened.snapshot)

    def file_table(self, schema: TableSchema) -> FileTable:
        self.require_fast_path_enabled()
        opened = self.open_log(to_write=True)
        return delta_files.file_table(opened.log, opened.snapshot, schema)

    def require_fast_path_for(self, schema: TableSchema, layout: Layout, merges: bool) -> None:
        expected = expected_snapshot(schema, layout, self.properties_when_new(schema, layout))
        if reason := why_not_fast_path(expected, schema if merges else None):
            raise NeedsSparkError(reason)

    def properties_when_new(self, schema: TableSchema, layout: Layout) -> dict[str, str]:
        return {**self.first_properties(layout), **self.default_properties(schema, layout), **layout.properties}

    def put(self, rows: pa.Table, partition: str, replace: bool) -> None:
        opened = self.find_log(to_write=True)
        if not opened or (opened.newest and not small_tables.takes_rows(opened.newest)):
            super().put(rows, partition, replace)
            return
        log, properties = opened.log, ownership_properties(OURS, Layout(partition_by=(Partition(partition),)))
        delta_files.commit_on_newest(
            log, lambda base: small_tables.write(log, base, rows, replace, properties, partition)
        )

    def set_properties(self, properties: Mapping[str, str]) -> None:
        """Set retentions without Spark. Spark must validate any other property, and act on it."""
        are_retentions = all(
            key in (FILES_KEPT, LOG_KEPT) and duration_of(text) is not None for key, text in properties.items()
        )
        if not (properties and are_retentions and (opened := self._log_to_maintain())):
            super().set_properties(properties)
            return
        log = opened.log

        def change(base: Snapshot | None) -> None:
            if base and not properties.items() <= base.properties.items():
                log.commit(base, with_properties(base, properties), "SET TBLPROPERTIES")

        delta_files.commit_on_newest(log, change)

    def remove_expired(self, unlock: Callable[[], None]) -> None:
        if not (opened := self._log_to_maintain()):
            super().remove_expired(unlock)
            return
        log, snapshot = opened.log, opened.snapshot
        # Spark cleans the log by when a version began, so a quiet table needs a new version now and then.
        if snapshot.commit_info.get("timestamp", 0) < now_millis() - _QUIET_MILLIS:
            with suppress(VersionTakenError):
                log.commit(snapshot, [], "VACUUM END")
        if (snapshot.retention(FILES_KEPT) or timedelta()) >= _LONGEST_WRITE:
            unlock()
        log.guard()
        cleanup.vacuum(log)
        unlock()
        cleanup.clean_log(log)

    def forget_log(self) -> list[str]:
        """Cut the log, which has each old file's least and greatest values. Delta would keep it until the next day."""
        if opened := self.find_log(to_write=True):
            opened.log.guard()
            cleanup.cut_log(opened.log.entries)
            cleanup.remove_unused_sidecars(opened.log.entries)
        return self.purge_limits()

    def purge_limits(self) -> list[str]:
        return [] if self.find_log(to_write=True) else super().purge_limits()

    def _log_to_maintain(self) -> OpenLog | None:
        """Open the log if this process may commit to it and clean it."""
        opened = None if self.spark_only else self.find_log(to_write=True)
        return opened if opened and opened.snapshot.is_writable else None
