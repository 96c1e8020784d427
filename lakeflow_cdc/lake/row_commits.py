"""Counts the commits that changed a table's rows, from its history alone. Compaction changes none."""

from collections.abc import Mapping

from lakeflow_cdc.lake.delta.path import DeltaFolderTable
from lakeflow_cdc.lake.delta.rewrite import COMPACTION_MARK
from lakeflow_cdc.lake.iceberg.table import IcebergSqlTable
from lakeflow_cdc.lake.protocol import LakeTable
from lakeflow_cdc.lake.sql.table import SqlTable

_DELTA_OPERATIONS = {"WRITE", "MERGE", "UPDATE", "DELETE", "TRUNCATE", "RESTORE", "STREAMING UPDATE", "COPY INTO"}

Snapshots = Mapping[int, tuple[int | None, bool]]  # by its id, each one's parent and whether it changed rows


def has_more_row_commits(table: LakeTable, after: int, through: int, than: int) -> bool:
    """Whether more commits than that changed rows between two versions. False where the history no longer tells."""
    if isinstance(table, IcebergSqlTable):
        snapshots = {snapshot.id: (snapshot.parent, snapshot.changes_rows) for snapshot in table.snapshots()}
        return iceberg_row_commits(snapshots, after, through) > than
    if through - after <= than:
        return False
    if isinstance(table, DeltaFolderTable):
        commits = list(table.log.history(through, after))
    else:
        assert isinstance(table, SqlTable)
        history = table.run(f"DESCRIBE HISTORY {table.sql_name} LIMIT {through - after}")
        commits = [(row.version, row.asDict()) for row in history]
    return sum(after < version <= through and _changes_rows(info) for version, info in commits) > than


def _changes_rows(info: Mapping[str, object]) -> bool:
    return info.get("operation") in _DELTA_OPERATIONS and not str(info.get("userMetadata")).startswith(COMPACTION_MARK)


def iceberg_row_commits(snapshots: Snapshots, after: int, through: int) -> int:
    """Counts the commits between two snapshots. A rollback adds no snapshot, so the commits that it undid count."""
    earlier, later = (_ancestry(snapshots, version) for version in (after, through))
    if not earlier & later:
        return 0
    return sum(snapshots[version][1] for version in earlier ^ later)


def _ancestry(snapshots: Snapshots, version: int | None) -> set[int]:
    found = set()
    while version is not None and version in snapshots:
        found.add(version)
        version = snapshots[version][0]
    return found
