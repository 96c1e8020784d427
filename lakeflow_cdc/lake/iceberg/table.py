"""Iceberg tables, through Spark. A MERGE writes position deletes, which every reader applies cheaply."""

import re
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from math import inf
from typing import TYPE_CHECKING, Any

from lakeflow_cdc.lake.adoption.consent import is_adopted
from lakeflow_cdc.lake.compaction.plan import TARGET_BYTES, Piece
from lakeflow_cdc.lake.files.table import StoredFile
from lakeflow_cdc.lake.iceberg.hadoop_commit import KEPT_VERSIONS
from lakeflow_cdc.lake.iceberg.history import (
    BEFORE_ANY_SNAPSHOT,
    GAPS_TAG,
    GAPS_TAG_AGE,
    MAIN,
    BranchRetention,
    IcebergSnapshot,
    SnapshotGraph,
    SnapshotHistory,
    ancestry,
    count_row_commits,
    is_due_for_thinning,
)
from lakeflow_cdc.lake.iceberg.listing import FileListing, list_files
from lakeflow_cdc.lake.iceberg.metadata import DELETES_OLD_VERSIONS, OLD_VERSIONS
from lakeflow_cdc.lake.iceberg.properties import METRICS
from lakeflow_cdc.lake.iceberg.rewrites import rewrites_for
from lakeflow_cdc.lake.iceberg.stored_files import IcebergStoredFiles
from lakeflow_cdc.lake.names import require_catalog_name
from lakeflow_cdc.lake.schema_diff import SchemaDiff
from lakeflow_cdc.lake.sql.table import COMMIT_METADATA_KEY, SqlTable
from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.schema.layout import Layout
from lakeflow_cdc.model.schema.table import COMMITTED_AT, TableSchema, arrow_type, element_of
from lakeflow_cdc.model.text.spark_sql import literal, quote, text
from lakeflow_cdc.telemetry.logs import log

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

Choice = Callable[[SnapshotHistory], set[int]]  # chooses the snapshots to remove

PROPERTIES = {
    "format-version": "2",
    **{f"write.{operation}.mode": "merge-on-read" for operation in ("merge", "update", "delete")},
    DELETES_OLD_VERSIONS: "true",
    OLD_VERSIONS: str(KEPT_VERSIONS),
    "commit.manifest.min-count-to-merge": "10",  # each MERGE adds manifests, and the next must open them all
}
# Iceberg's reader in Spark skips only whole row groups, and by default a file has just one.
SMALL_ROW_GROUPS = {"write.parquet.row-group-size-bytes": str(2 << 20)}
_MANIFEST_BYTES = "commit.manifest.target-size-bytes"
_MIN_VERSIONS = {DELETES_OLD_VERSIONS: "true", OLD_VERSIONS: "1"}
_IS_TAGGED = "A tag or a branch keeps an earlier version. Drop it, and erase again."
_CANNOT_TAG = "Spark cannot tag %s, so its snapshots are not thinned. Add IcebergSparkSessionExtensions to Spark."
_METADATA_COLUMNS = {"_file", "_pos", "_spec_id", "_partition", "_deleted", "_row_id", "_last_updated_sequence_number"}
_TIMES = ("timestamp", "timestamp_ntz")
_TRANSFORMS = {
    **dict.fromkeys(("years", "months", "days"), ("date", *_TIMES)),
    "hours": _TIMES,
    "truncate": ("int", "bigint", "decimal", "string", "binary"),
    "bucket": ("int", "bigint", "decimal", "string", "binary", "date", *_TIMES),
}
# Iceberg's own floor is a day: a younger file may belong to a commit that is under way.
_YOUNGEST_ORPHAN = timedelta(hours=25)
_STRAY_SHARE = 0.25
_COMMIT_POLL_SECONDS = 2
_SWEEP_SECONDS = 86400
_swept_at: dict[str, float] = {}  # for each table, when its orphans were last removed
_NOT_FOUND = re.compile(r"iceberg\.exceptions\.NotFoundException\)?:? (?:[^:/\n]*: )?(.*)")


@dataclass(frozen=True, kw_only=True)
class IcebergSqlTable(SqlTable):
    """An Iceberg table that is read and written through Spark."""

    name: TableName
    catalog: str

    def require_fit(self, schema: TableSchema, layout: Layout) -> None:
        if self.location is None:
            require_catalog_name(self.name)
        super().require_fit(schema, layout)
        for column in schema.columns:
            if column.name.lower() in _METADATA_COLUMNS:
                raise TableError(f"Iceberg keeps the column name {column.name} for itself. Rename the column.")
        for name in (*layout.cluster_by, *(partition.column for partition in layout.partition_by)):
            if element_of(schema.lake_type(name)):
                raise TableError(f"Iceberg cannot arrange a table by {name}, an array. Correct the rule.")
        for partition in layout.partition_by:
            lake_type = schema.lake_type(partition.column)
            if partition.transform and lake_type.partition("(")[0] not in _TRANSFORMS[partition.transform]:
                raise TableError(
                    f"Iceberg has no {partition.transform}() of {partition.column}, a {lake_type}. Correct the rule."
                )

    def exists(self) -> bool:
        """A table whose metadata is gone does not exist, though its catalog lists it."""
        try:
            return super().exists()
        except Exception as error:  # py4j's, or Spark Connect's
            if not lost_file(error):
                raise
        return not self._is_lost()  # or commits have just replaced that file

    def _is_lost(self) -> bool:
        try:
            super().exists()
        except Exception as error:
            if lost_file(error):
                return True
            raise
        return False

    def unregister_if_lost(self) -> bool:
        if not self._is_lost():
            return False
        try:
            self.run(f"DROP TABLE {self.sql_name}")
        except Exception as error:
            if lost_file(error):
                raise TableError(
                    f"The files of {self.display_name} are gone, and Spark cannot drop it from its catalog without "
                    "them. Drop it with the catalog's own client."
                ) from error
            raise
        return True

    def using(self, layout: Layout) -> str:
        return "USING iceberg"

    def default_properties(self, schema: TableSchema, layout: Layout) -> Mapping[str, str]:
        # By default a file's least and greatest text are cut at 16 letters, and wide tables keep none.
        metrics = {METRICS + name: "full" for name in (*schema.key_names, *layout.cluster_by)}
        return PROPERTIES | SMALL_ROW_GROUPS | metrics

    def defaults_for(self, properties: Mapping[str, str], schema: TableSchema, layout: Layout) -> Mapping[str, str]:
        """An adopted table keeps its version of the format, and the ways to write that go with that version."""
        defaults = self.default_properties(schema, layout)
        return {key: value for key, value in defaults.items() if not (is_adopted(properties) and key in PROPERTIES)}

    def reshape(self, schema_diff: SchemaDiff, mark: str, layout: Layout) -> None:
        super().reshape(schema_diff, mark, layout)
        # A version is read with the columns that it was written with, so the new columns need a version.
        self.commit_nothing()

    def commit_nothing(self) -> None:
        self.run(f"INSERT INTO {self.sql_name} SELECT * FROM {self.sql_name} LIMIT 0")

    def promotes(self, old: str, new: str) -> bool:
        same_scale = old.startswith("decimal") and old.partition(",")[2] == new.partition(",")[2]
        wider = same_scale and arrow_type(new).precision > arrow_type(old).precision
        return wider or (old, new) in (("int", "bigint"), ("float", "double"))

    def features_for(self, schema: TableSchema) -> Mapping[str, str]:
        return {}

    def needs_to_alter(self, schema_diff: SchemaDiff, layout: Layout) -> Mapping[str, str]:
        return {}

    def must_repeat(self, key: str) -> bool:
        return key in PROPERTIES  # Iceberg keeps the others by itself

    def drop(self) -> None:
        if self.exists():
            self.run(f"DROP TABLE {self.sql_name} PURGE")

    def settle(self, schema: TableSchema, layout: Layout) -> None:
        columns = {METRICS + column.name for column in schema.landed_columns}
        if stale := [key for key in self.properties() if key.startswith(METRICS) and key not in columns]:
            self.run(f"ALTER TABLE {self.sql_name} UNSET TBLPROPERTIES ({', '.join(map(text, stale))})")
        if layout.cluster_by:
            self.run(f"ALTER TABLE {self.sql_name} WRITE LOCALLY ORDERED BY {', '.join(map(quote, layout.cluster_by))}")

    def append(self, rows: "DataFrame", commit_metadata: str) -> None:
        self.session()  # which defines the catalog
        # A shuffle would undo the order of the keys, and one by range would read the source twice.
        options = {"distribution-mode": "none", f"snapshot-property.{COMMIT_METADATA_KEY}": commit_metadata}
        self.to_store(rows).writeTo(self.sql_name).options(**options).append()

    def commit_metadata_history(self) -> list[str]:
        return [
            commit_metadata
            for snapshot in self.snapshots()
            if (commit_metadata := snapshot.summary.get(COMMIT_METADATA_KEY))
        ]

    def snapshots(self) -> list[IcebergSnapshot]:
        """Return the table's snapshots, from the oldest on."""
        columns = "snapshot_id, parent_id, UNIX_MILLIS(committed_at), operation, summary"
        rows = self.run(f"SELECT {columns} FROM {self.sql_name}.snapshots")
        snapshots = (
            IcebergSnapshot(row[0], row[1], row[2], {"operation": row.operation, **(row.summary or {})}) for row in rows
        )
        return sorted(snapshots, key=lambda snapshot: snapshot.millis)

    def snapshot_count(self) -> int:
        return int(self.run(f"SELECT COUNT(*) FROM {self.sql_name}.snapshots")[0][0])

    def refs(self) -> dict[str, int]:
        """Return the snapshot of each branch and tag."""
        return {row[0]: row[1] for row in self.run(f"SELECT name, snapshot_id FROM {self.sql_name}.refs")}

    def history(self) -> SnapshotHistory:
        limits = self.run(f"SELECT name, min_snapshots_to_keep, max_snapshot_age_in_ms FROM {self.sql_name}.refs")
        retentions = {name: BranchRetention.of(count, age, datetime.now(UTC)) for name, count, age in limits}
        return SnapshotHistory(self.snapshots(), self.refs(), self.properties(), retentions)

    def versions(self) -> set[int]:
        """Return the versions that can be read."""
        return {BEFORE_ANY_SNAPSHOT, *(snapshot.id for snapshot in self.snapshots())}

    def kept_versions(self) -> set[int] | None:
        return self.versions() if self.exists() else None

    def has_more_row_commits(self, after: int, through: int, than: int) -> bool:
        return count_row_commits(self._graph(), after, through) > than

    def descends_from(self, version: int) -> bool:
        current = self.version()  # It comes first, so that the graph has it.
        return version == BEFORE_ANY_SNAPSHOT or version in ancestry(self._graph(), current)

    def _graph(self) -> SnapshotGraph:
        return {snapshot.id: (snapshot.parent, snapshot.changes_rows) for snapshot in self.snapshots()}

    def version(self) -> int:
        if stats := self.stats():
            return stats.version
        current = self.run(f"SELECT snapshot_id FROM {self.sql_name}.refs WHERE name = 'main'")
        return int(current[0].snapshot_id) if current else BEFORE_ANY_SNAPSHOT

    def as_of(self, version: int) -> str:
        return f"(SELECT * FROM {self.sql_name} LIMIT 0)" if version == BEFORE_ANY_SNAPSHOT else super().as_of(version)

    def data_files(self, schema: TableSchema, layout: Layout) -> dict[str, list[StoredFile]]:
        return self._listing(schema, layout).partitions

    def rewrite(self, pieces: Sequence[Piece], schema: TableSchema, layout: Layout) -> None:
        if SMALL_ROW_GROUPS.keys() - self.properties().keys():  # the first release did not set it
            self.set_properties(SMALL_ROW_GROUPS)
        listing, order = self._listing(schema, layout), layout.cluster_by or schema.key_names
        stored = [file for files in listing.partitions.values() for file in files]
        column, lake_type = listing.first_column
        sorting = ("strategy => 'sort'", f"sort_order => {text(', '.join(map(quote, order)))}") if order else ()
        for rewrite in rewrites_for(pieces, stored, column, listing.latest):
            ranges = (_between(column, ends, lake_type) for ends in rewrite.ranges)
            conditions = [f"({' OR '.join(ranges)})"] if rewrite.ranges else []
            if rewrite.changed_since is not None:
                conditions.append(f"{COMMITTED_AT} >= {literal(rewrite.changed_since, 'timestamp')}")
            where = [f"where => {text(' AND '.join(conditions))}"] if conditions else []
            target = max(TARGET_BYTES, rewrite.below_bytes + 1)  # Iceberg wants it between the two limits
            options = {
                "min-file-size-bytes": rewrite.below_bytes,
                "target-file-size-bytes": target,
                "max-file-size-bytes": 64 * target,
                "min-input-files": 2,
                "delete-ratio-threshold": rewrite.deleted_share,
            }
            listed = ", ".join(f"{text(key)}, {text(str(value))}" for key, value in options.items())
            self._call("rewrite_data_files", *sorting, *where, f"options => map({listed})")
        # The delete files of what was rewritten stay, and Iceberg removes them only by rewriting all the others.
        if self._listing(schema, layout).stray_share > _STRAY_SHARE:
            self._call("rewrite_position_delete_files", "options => map('rewrite-all', 'true')")

    def _listing(self, schema: TableSchema, layout: Layout) -> FileListing:
        lake_types = {column.name: column.lake_type for column in self.stored_columns()}
        return list_files(self.run, self.sql_name, lake_types, layout.sort_columns(schema), bool(layout.partition_by))

    def expire(self, layout: Layout, retain: timedelta, unlock: Callable[[], None] = lambda: None) -> None:
        now, held_lock = datetime.now(UTC), ExitStack()
        held_lock.callback(unlock)
        self.remove_snapshots(lambda history: history.expired(now - retain), held_lock)
        # Looking for orphans lists the table and reads all of its manifests, so it is done once a day.
        if _swept_at.get(self.display_name, -inf) + _SWEEP_SECONDS < time.monotonic():
            self.remove_orphans(now - max(retain, _YOUNGEST_ORPHAN))
            _swept_at[self.display_name] = time.monotonic()

    def has_too_many_snapshots(self) -> bool:
        return self.exists() and is_due_for_thinning(self.snapshot_count())

    def thin(self, pinned: Collection[int], read_at: datetime, lock: AbstractContextManager[object]) -> None:
        self.remove_snapshots(lambda history: history.surplus(pinned, read_at), lock)

    def remove_snapshots(self, choose: Choice, lock: AbstractContextManager[object]) -> None:
        """Remove the chosen snapshots and the files that only they need. The lock is held until the commit."""
        with ThreadPoolExecutor(1) as pool, lock:
            ids = choose(history := self.history())
            if ids and not self._tag_before_removing(history, ids):
                log.warning(_CANNOT_TAG, self.display_name)
                ids = history.oldest_among(ids)
            if not ids:
                self._untag_if_no_gaps(history)
                return
            listed = f"snapshot_ids => ARRAY({', '.join(f'{number}L' for number in sorted(ids))})"
            # With no time, Iceberg would also remove all that are older than five days.
            never = f"older_than => {_time(datetime.fromtimestamp(0, UTC))}"
            call = pool.submit(self._call, "expire_snapshots", listed, never, "stream_results => true")
            while wait([call], _COMMIT_POLL_SECONDS).not_done and self.snapshot_count() >= len(history.snapshots):
                pass
            if GAPS_TAG in history.refs and history.gaps_tag_without(ids) is None:
                self._untag_if_no_gaps(self.history())
        call.result()

    def set_gaps_tag(self, snapshot: int | None) -> bool:
        """Move the tag, or drop it for None. Return False if Spark lacks Iceberg's extensions, and so the SQL."""
        from pyspark.errors import ParseException

        moved = f"CREATE OR REPLACE TAG {GAPS_TAG} AS OF VERSION {snapshot} RETAIN {GAPS_TAG_AGE.days} DAYS"
        try:
            self.run(f"ALTER TABLE {self.sql_name} {f'DROP TAG IF EXISTS {GAPS_TAG}' if snapshot is None else moved}")
        except ParseException:
            return False
        return True

    def _tag_before_removing(self, history: SnapshotHistory, ids: set[int]) -> bool:
        """Move the gaps tag to the current snapshot, in a commit of its own. Return False if Spark cannot.

        A tag that the removal will make needless moves too, since the gaps last until the removal.
        """
        if GAPS_TAG not in history.refs and history.gaps_tag_without(ids) is None:
            return True
        current = history.refs.get(MAIN)
        return history.refs.get(GAPS_TAG) == current or self.set_gaps_tag(current)

    def _untag_if_no_gaps(self, history: SnapshotHistory) -> None:
        if GAPS_TAG in history.refs and history.gaps_tag_without(()) is None:
            self.set_gaps_tag(None)

    def remove_orphans(self, before: datetime) -> None:
        if self.location or self._has_own_folder():
            # A catalog's table may lie where only Iceberg's own file access reaches, and not Hadoop's.
            listing = f"prefix_listing => {self.location is None}"
            self._call("remove_orphan_files", f"older_than => {_time(before)}", listing)

    def purge(self) -> list[str]:
        # This comes first, since a delete file that refers to several data files counts for every older data file.
        self._call("rewrite_position_delete_files", "options => map('rewrite-all', 'true')")
        every_deleted_row = "'delete-file-threshold', '1', 'remove-dangling-deletes', 'true'"
        self._call("rewrite_data_files", f"options => map({every_deleted_row})")
        self._call("rewrite_position_delete_files", "options => map('rewrite-all', 'true')")
        # A manifest lists the files that its commit removed, with their least and greatest values.
        self.commit_nothing()
        self._rewrite_manifests()
        history = self.history()
        self._tag_before_removing(history, {snapshot.id for snapshot in history.snapshots} - history.named)
        self._expire_all_but_the_last()
        self._untag_if_no_gaps(self.history())
        # Earlier metadata files list the snapshots that are gone, whose summaries have chunk boundaries.
        with self.with_properties(_MIN_VERSIONS):
            [(kept,)] = self.run(f"SELECT COUNT(*) FROM {self.sql_name}.snapshots")
        return [_IS_TAGGED] if kept > 1 else []

    def _expire_all_but_the_last(self) -> None:
        """Remove the unused partition specs too, since Spark's MERGE fails on a spec whose column is gone."""
        arguments = ("expire_snapshots", f"older_than => {_time(datetime.now(UTC))}", "retain_last => 1")
        try:
            self._call(*arguments, "clean_expired_metadata => true")
        except Exception:  # Older releases of Iceberg lack the argument, and some catalogs refuse the update.
            self._call(*arguments)

    def purge_limits(self) -> list[str]:
        return [_IS_TAGGED] if self.refs().keys() - {MAIN, GAPS_TAG} else []

    def stored_files(self) -> IcebergStoredFiles:
        paths = self.run(f"SELECT DISTINCT file_path FROM {self.sql_name}.all_data_files")
        metadata = self._metadata_file()
        location = self.location or metadata.rpartition("/metadata/")[0]
        return IcebergStoredFiles(location, [path for (path,) in paths], metadata)

    def files_in_use(self) -> set[str] | None:
        kinds = {"all_files": "file_path", "all_manifests": "path", "snapshots": "manifest_list"}
        paths = self.run(" UNION ".join(f"SELECT {path} FROM {self.sql_name}.{kind}" for kind, path in kinds.items()))
        return {path.rpartition("/")[2] for (path,) in paths}

    def missing_files(self) -> set[str]:
        try:
            paths = self.run(f"SELECT file_path FROM {self.sql_name}.files")
        except Exception as error:  # py4j's, or Spark Connect's
            if lost := lost_file(error):
                return {lost}
            raise
        return self.missing_among(self._metadata_file().rpartition("/metadata/")[0], (path for (path,) in paths))

    def _rewrite_manifests(self) -> None:
        """Rewrite the manifests. Iceberg would skip a lone manifest, so the size limit is set just below its length."""
        lengths = self.run(f"SELECT length FROM {self.sql_name}.manifests WHERE content = 0")
        with self.with_properties({_MANIFEST_BYTES: str(lengths[0].length - 1)} if len(lengths) == 1 else {}):
            self._call("rewrite_manifests")

    def _metadata_file(self) -> str:
        [(file,)] = self.run(f"SELECT file FROM {self.sql_name}.metadata_log_entries ORDER BY timestamp DESC LIMIT 1")
        return str(file)

    def _has_own_folder(self) -> bool:
        """Return whether the name of the table's folder ends in a random id, so that no other table shares it.

        A renamed table keeps its folder, and a new table with the old name may get the same folder. Each would take the
        other's files for orphans.
        """
        return bool(re.search(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}/metadata/", self._metadata_file()))

    def _call(self, procedure: str, *arguments: str) -> None:
        listed = ", ".join([f"table => {text(self.sql_name)}", *arguments])
        self.run(f"CALL {quote(self.catalog)}.system.{procedure}({listed})")


def lost_file(error: Exception) -> str | None:
    """Return the location of the file that Iceberg has not found, if that is the error."""
    match = _NOT_FOUND.search(str(error))
    return match[1].strip() if match else None


def _between(column: str, ends: tuple[Any, Any], lake_type: str) -> str:
    least, greatest = (f"X'{end.hex()}'" if isinstance(end, bytes) else literal(end, lake_type) for end in ends)
    return f"{quote(column)} >= {least} AND {quote(column)} <= {greatest}"


def _time(moment: datetime) -> str:
    return f"TIMESTAMP '{moment.isoformat(' ')}'"
