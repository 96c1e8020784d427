"""Has Spark's commits bear a job's signature, and finds signatures in a table's history."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lakeflow_cdc.lake.delta.path import DeltaFolderTable
from lakeflow_cdc.lake.delta.rewrite import USER_METADATA
from lakeflow_cdc.lake.iceberg.table import IcebergSqlTable
from lakeflow_cdc.lake.protocol import FOREIGN, Lake
from lakeflow_cdc.model.names import TableName

if TYPE_CHECKING:
    from pyspark.sql import Row

Mark = Mapping[str, int]
SETTINGS = {
    "delta": USER_METADATA,
    "iceberg": "spark.sql.iceberg.snapshot-property.lakeflow-cdc.tenure",
}
_PREFIX = "lakeflow-cdc.tenure "
_SLACK_MICROS = 10**6  # Delta moves a commit's time on a little, if that is needed to keep the times in order


@dataclass(frozen=True)
class _Signatures:
    lake: Lake
    setting: str

    def sign(self, name: str) -> list[str]:
        """For all later commits of the session. Returns what they can be known by."""
        self.lake.session().conf.set(self.setting, _PREFIX + name)
        return [name, *self.own()]

    def unsign(self, name: str) -> None:
        with suppress(Exception):  # a session that is gone commits nothing more
            conf = self.lake.session().conf
            if conf.get(self.setting, None) == _PREFIX + name:
                conf.unset(self.setting)

    def own(self) -> Collection[str]:
        return ()

    def _is_missing(self, table: TableName) -> bool:
        return self.lake.table(table).owner() in (None, FOREIGN)


class DeltaSignatures(_Signatures):
    """A mark is a version with its time, since a table that is made anew repeats the versions."""

    def mark(self, table: TableName, signatures: Sequence[str]) -> Mark | None:
        if self._is_missing(table):
            return None
        [commit] = self._latest(table, 1)
        return {"version": commit.version, "micros": commit.micros}

    def is_signed_since(self, table: TableName, signatures: Sequence[str], mark: Mark, now: Mark) -> bool:
        if now == mark:
            return False
        count = max(now["version"] - mark.get("version", 0), 0) + 1
        while True:
            commits = self._latest(table, count)
            new = [one for one in commits if not _is_within(one, mark)]
            if len(new) < count:
                return any(signature in (one.userMetadata or "") for one in new for signature in signatures)
            count *= 4

    def is_overwritten(self, table: TableName, signatures: Sequence[str], mark: Mark) -> bool:
        """On S3, Spark looks whether a version is free and then writes it, so it can be paused between the two."""
        found = self.lake.table(table)
        if mark and isinstance(found, DeltaFolderTable):
            log, name = found.folder / "_delta_log", f"{mark['version'] + 1:020}.json"
            with suppress(FileNotFoundError), log.open_file(name) as file:
                commit = file.read()
                return any(signature.encode() in commit for signature in signatures)
        return False

    def _latest(self, table: TableName, count: int) -> "list[Row]":
        history = self.lake.session().sql(f"DESCRIBE HISTORY {self.lake.table(table).sql_name} LIMIT {count}")
        return history.selectExpr("version", "UNIX_MICROS(timestamp) AS micros", "userMetadata").collect()


def _is_within(commit: "Row", mark: Mark) -> bool:
    return bool(mark) and commit.version <= mark["version"] and commit.micros <= mark["micros"] + _SLACK_MICROS


class IcebergSignatures(_Signatures):
    """A mark has the time of each signature's last snapshot, so only times of one clock are compared."""

    def own(self) -> Collection[str]:
        """Spark 3.5 ignores the setting, and so does a DELETE of whole files. Their snapshots name the application."""
        return [name] if (name := self.lake.session().conf.get("spark.app.id", None)) else []

    def mark(self, table: TableName, signatures: Sequence[str]) -> Mark | None:
        if self._is_missing(table):
            return None
        found = self.lake.table(table)
        assert isinstance(found, IcebergSqlTable)
        return {
            signature: snapshot.millis * 1000
            for snapshot in found.snapshots()
            if snapshot.summary.get("operation") != "replace"
            for signature in signatures
            if signature in " ".join(snapshot.summary.values())
        }

    def is_signed_since(self, table: TableName, signatures: Sequence[str], mark: Mark, now: Mark) -> bool:
        return any(now.get(signature, 0) > mark.get(signature, 0) for signature in signatures)

    def is_overwritten(self, table: TableName, signatures: Sequence[str], mark: Mark) -> bool:
        return False


Signatures = DeltaSignatures | IcebergSignatures
