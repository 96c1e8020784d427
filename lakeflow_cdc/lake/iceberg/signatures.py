"""Finds a job's signature in the summaries of Iceberg's snapshots."""

from collections.abc import Collection, Sequence

from lakeflow_cdc.lake.iceberg.table import IcebergSqlTable
from lakeflow_cdc.lake.signatures import Mark, Signatures
from lakeflow_cdc.model.names import TableName


class IcebergSignatures(Signatures):
    """Iceberg's signatures. A mark has the time of each signature's last snapshot, so no two clocks are compared."""

    setting = "spark.sql.iceberg.snapshot-property.lakeflow-cdc.tenure"

    def session_signatures(self) -> Collection[str]:
        """Spark 3.5 ignores the setting, and so does a DELETE of whole files. Their snapshots name the application."""
        return [name] if (name := self.lake.session().conf.get("spark.app.id", None)) else []

    def mark(self, table: TableName, signatures: Sequence[str]) -> Mark | None:
        if self._is_missing(table):
            return None
        target = self.lake.table(table)
        assert isinstance(target, IcebergSqlTable)
        return {
            signature: snapshot.millis * 1000
            for snapshot in target.snapshots()
            if snapshot.summary.get("operation") != "replace"
            for signature in signatures
            if signature in " ".join(snapshot.summary.values())
        }

    def is_signed_since(self, table: TableName, signatures: Sequence[str], mark: Mark, now: Mark) -> bool:
        return any(now.get(signature, 0) > mark.get(signature, 0) for signature in signatures)
