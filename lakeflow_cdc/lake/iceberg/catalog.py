"""Iceberg tables in a catalog. Where pyiceberg can open the catalog, reading their metadata needs no Spark."""

import os
import sqlite3
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pyiceberg.catalog import Catalog
from pyiceberg.exceptions import BadRequestError, ForbiddenError, NoSuchNamespaceError, NoSuchTableError, RESTError
from pyiceberg.io import load_file_io
from pyiceberg.table import Table, snapshots

from lakeflow_cdc.config.schema import SQLITE_PREFIX
from lakeflow_cdc.lake.iceberg.history import IcebergSnapshot
from lakeflow_cdc.lake.iceberg.table import IcebergSqlTable
from lakeflow_cdc.lake.locations import FolderAt, reach
from lakeflow_cdc.lake.protocol import TableStats
from lakeflow_cdc.lake.sql.catalog import SparkCatalog, unreachable
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.problems import Problem
from lakeflow_cdc.model.schema.table import RESERVED_PREFIX
from lakeflow_cdc.storage.cache import Cache
from lakeflow_cdc.storage.folder import Folder
from lakeflow_cdc.storage.s3.access import S3Access

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


@dataclass(frozen=True)
class _Summary:
    """The few facts of a metadata file that each step asks for."""

    metadata_file: str
    location: str
    properties: Mapping[str, str]
    stats: TableStats | None
    snapshot_count: int

    @classmethod
    def of(cls, table: Table) -> "_Summary":
        current = table.current_snapshot()
        stats = _snapshot(current).stats if current else None
        return cls(table.metadata_location, table.location(), table.properties, stats, len(table.snapshots()))


def _snapshot(snapshot: snapshots.Snapshot) -> IcebergSnapshot:
    summary = snapshot.summary
    values = {"operation": summary.operation.value, **summary.additional_properties} if summary is not None else {}
    return IcebergSnapshot(snapshot.snapshot_id, snapshot.parent_snapshot_id, snapshot.timestamp_ms, values)


@dataclass(frozen=True, kw_only=True)
class OpenedCatalogTable(IcebergSqlTable):
    """A table whose metadata pyiceberg reads. Spark still makes all of its commits."""

    load: Callable[[], Table | None]
    summary: Callable[[], _Summary | None]
    unregister: Callable[[], bool]

    def exists(self) -> bool:
        return self.summary() is not None

    @property
    def needs_spark(self) -> bool:
        return False

    def unregister_if_lost(self) -> bool:
        return self.unregister()

    def direct_folder(self) -> Folder | None:
        # An object store may accept writes only with the keys that the catalog hands out.
        summary = self.summary()
        folder = reach(summary.location, self.folder_at) if summary else None
        return folder if folder and folder.is_local else None

    def missing_files(self) -> set[str]:
        if not (table := self.load()):
            return {f"{self.display_name}/metadata"}
        if not (snapshot := table.current_snapshot()):
            return set()
        paths, reading = list[str](), snapshot.manifest_list
        try:
            for manifest in snapshot.manifests(table.io):
                reading = manifest.manifest_path
                paths += (entry.data_file.file_path for entry in manifest.fetch_manifest_entry(table.io))
        except FileNotFoundError:
            return {reading}
        except OSError:
            return set()  # A catalog may deny us its files.
        return self.missing_among(table.location(), paths)

    def properties(self) -> Mapping[str, str]:
        summary = self.summary()
        return summary.properties if summary else {}

    def stats(self) -> TableStats | None:
        summary = self.summary()
        return summary.stats if summary else None

    def snapshots(self) -> list[IcebergSnapshot]:
        table = self.load()
        return sorted(map(_snapshot, table.snapshots() if table else ()), key=lambda snapshot: snapshot.millis)

    def snapshot_count(self) -> int:
        summary = self.summary()
        return summary.snapshot_count if summary else 0

    def refs(self) -> dict[str, int]:
        table = self.load()
        return {name: ref.snapshot_id for name, ref in table.refs().items()} if table else {}


@dataclass(frozen=True)
class IcebergCatalogLake:
    """The Iceberg tables in `sink.catalog`."""

    catalog: SparkCatalog
    s3: S3Access
    folder_at: FolderAt
    _summaries: Cache[_Summary] = field(default_factory=lambda: Cache(16 << 20), compare=False)

    def table(self, name: TableName) -> IcebergSqlTable:
        if name.table.startswith(RESERVED_PREFIX) and self._refuses_underscores:
            database = name.database.removeprefix("_") if name.database.startswith(RESERVED_PREFIX) else name.database
            name = TableName(database, name.table.removeprefix("_"))
        details: dict[str, Any] = {
            "spark": self.session,
            "sql_name": self.catalog.sql_name(name.database, name.table),
            "display_name": f"{self.catalog.name}.{name}",
            "database": self.catalog.sql_name(name.database),
            "folder_at": self.folder_at,
            "name": name,
            "catalog": self.catalog.name,
        }
        if not self._has_client:
            return IcebergSqlTable(**details)
        return OpenedCatalogTable(
            **details,
            load=partial(self._load, name),
            summary=partial(self._summary, name),
            unregister=partial(self._unregister, name),
        )

    def session(self) -> "SparkSession":
        return self.catalog.session()

    def problems(self) -> list[Problem]:
        warehouse = self.catalog.properties.get("warehouse", "")
        is_direct = warehouse.startswith(("/", "s3a://")) and self.catalog.properties.get("type") != "rest"
        folder = Folder(warehouse, self.s3)
        problems = []
        if is_direct and not folder.needs_spark:
            problems = folder.problems("catalog_properties.warehouse", holds_delta=False)
        if not self._has_client:
            return problems + self.catalog.problems()
        if self._sqlite and not self._sqlite.parent.is_dir():
            return [*problems, Problem("error", f"The folder of the catalog {self._sqlite} is missing.", "Make it.")]
        if self._sqlite and not all(
            os.access(path, os.W_OK) for path in (self._sqlite, self._sqlite.parent) if path.exists()
        ):
            return [
                *problems,
                Problem("error", f"Cannot write to the catalog {self._sqlite}.", "Change its permissions."),
            ]
        try:
            if self._catalog_exists():
                self._client.list_namespaces()
        except Exception as error:  # pyiceberg's errors share no base
            problems.append(unreachable(self.catalog.name, error))
        return problems

    @property
    def _sqlite(self) -> Path | None:
        uri = self.catalog.properties.get("uri", "")
        return Path(uri.removeprefix(SQLITE_PREFIX).partition("?")[0]) if uri.startswith(SQLITE_PREFIX) else None

    @property
    def _has_client(self) -> bool:
        return (bool(self._sqlite) and self.s3.suits_pyiceberg) or self.catalog.properties.get("type") == "rest"

    @cached_property
    def _refuses_underscores(self) -> bool:
        """Whether the catalog refuses a name that starts with `_`, as S3 Tables does. Our own names then drop it."""
        try:
            if self.catalog.properties.get("type") == "rest":
                self._client.load_table((RESERVED_PREFIX, RESERVED_PREFIX))
        except (NoSuchTableError, NoSuchNamespaceError, ForbiddenError):
            pass
        except RESTError as error:
            if isinstance(error, BadRequestError) or "must start with" in str(error):
                return True
            raise
        return False

    def _catalog_exists(self) -> bool:
        """Return whether the catalog exists. Spark creates a SQLite catalog on first use, and a read must not."""
        if self._sqlite is None or not self._sqlite.exists():
            return self._sqlite is None
        with closing(sqlite3.connect(self._sqlite, timeout=60)) as database:
            tables = database.execute("SELECT 1 FROM sqlite_master WHERE type = 'table' AND name LIKE 'iceberg%'")
            return len(tables.fetchall()) > 1

    @cached_property
    def _client(self) -> Catalog:
        if self._sqlite:
            from pyiceberg.catalog.sql import SqlCatalog

            return SqlCatalog(
                self.catalog.name, uri=f"sqlite:///{self._sqlite}?timeout=60", init_catalog_tables="false"
            )
        from lakeflow_cdc.lake.iceberg.rest import TimedRestCatalog

        return TimedRestCatalog(self.catalog.name, **self.catalog.properties)  # Its answers hold the metadata.

    def _unregister(self, name: TableName) -> bool:
        """Drop the table from the catalog if its metadata is gone. Return whether it was dropped."""
        identifier = (name.database, name.table)
        # The listing comes before the load, so that a table which someone is just making is not taken for a lost one.
        if not self._catalog_exists() or identifier not in self._client.list_tables(name.database) or self._load(name):
            return False
        self._client.drop_table(identifier)
        return True

    def _summary(self, name: TableName) -> _Summary | None:
        if (cached := self._summaries.get(name)) and self._is_current(name, cached.metadata_file):
            return cached
        if not (table := self._load(name)):
            return None
        self._summaries.put(name, summary := _Summary.of(table), 4000)
        return summary

    def _is_current(self, name: TableName, metadata_file: str) -> bool:
        """Return whether the table still has that metadata file.

        A REST catalog is not asked, since it would send the whole file.
        """
        if not (self._sqlite and self._catalog_exists()):
            return False
        with closing(sqlite3.connect(self._sqlite, timeout=60)) as database:
            listed = database.execute(
                "SELECT metadata_location FROM iceberg_tables "
                "WHERE catalog_name = ? AND table_namespace = ? AND table_name = ?",
                (self.catalog.name, name.database, name.table),
            ).fetchall()
        return (
            listed == [(metadata_file,)]
            and load_file_io(dict(self.s3.for_pyiceberg()), metadata_file).new_input(metadata_file).exists()
        )

    def _load(self, name: TableName) -> Table | None:
        """Load the table, or return None if it or its metadata is gone.

        Try twice, since commits remove old metadata.
        """
        for _ in range(2):
            with suppress(FileNotFoundError):
                return self._load_once(name)
        return None

    def _load_once(self, name: TableName) -> Table | None:
        if self._sqlite and self._catalog_exists():
            self._client.properties |= self.s3.for_pyiceberg()  # A role's keys run out, so they are set each time.
        try:
            return self._client.load_table((name.database, name.table)) if self._catalog_exists() else None
        except (NoSuchTableError, NoSuchNamespaceError):
            return None
