"""`_cdc_status` and `_cdc_commits`: tables in the lake that tell any engine how far each target has come."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

import pyarrow as pa

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.lake.compaction.plan import THOROUGH
from lakeflow_cdc.lake.compaction.run import Compaction
from lakeflow_cdc.lake.metadata.cut_lookup import UNLISTED_TARGETS, find_cut, last_cut_number
from lakeflow_cdc.lake.ownership import require_free
from lakeflow_cdc.lake.protocol import Lake, LakeTable
from lakeflow_cdc.lake.sql.table import OURS
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.schema.layout import Layout, Partition
from lakeflow_cdc.model.schema.table import Column, KeyPart, TableSchema, arrow_schema
from lakeflow_cdc.model.stored import as_row, field_names, from_row, stored, stored_names
from lakeflow_cdc.model.text.spark_sql import text
from lakeflow_cdc.storage.folder import Folder

STATUS, COMMITS, _PIPELINE = "_cdc_status", "_cdc_commits", "pipeline"
_TYPES = dict.fromkeys(("complete_through", "updated_at"), "timestamp") | dict.fromkeys(("cut", "version"), "bigint")
# A running query may still need a version that has just been replaced.
_OLD_VERSIONS_KEPT = timedelta(hours=1)


@stored("target state reason complete_through updated_at")
@dataclass(frozen=True)
class StatusRow:
    """A row of `_cdc_status`."""

    target: str
    state: str
    reason: str | None
    complete_through: datetime | None
    updated_at: datetime


@stored("cut target version source position complete_through content")
@dataclass(frozen=True)
class CommitRow:
    """A row of `_cdc_commits`. Within one cut, all rows of a source have the same position."""

    cut: int  # microseconds since 1970, by apply's clock
    target: str
    version: int
    source: str
    position: str
    complete_through: datetime
    content: str  # the same for two versions that differ only by maintenance


@stored("cut target source")
@dataclass(frozen=True)
class Gone:
    """A row of `_cdc_commits` that takes a target out of all cuts from `cut` on, until the target is listed again.

    The row's other columns are NULL.
    """

    cut: int
    target: str
    source: str


Row = CommitRow | Gone


def epoch_micros(time: datetime) -> int:
    return (time - datetime.fromtimestamp(0, UTC)) // timedelta(microseconds=1)


@dataclass(frozen=True)
class MetadataTables:
    """One pipeline's metadata tables. Pipelines that share a sink share the tables, with a partition each."""

    config: PipelineConfig
    lake: Lake

    def table(self, name: str) -> LakeTable:
        catalog, database = self.config.control_database or (None, "")
        if catalog != self.config.sink.catalog or not database:
            database = "_cdc" if self.config.sink.catalog else ""
        return self.lake.table(TableName(database, name))

    def write_status(self, rows: Sequence[StatusRow]) -> None:
        self._put(STATUS, StatusRow, rows, replace=True)

    def clear_status(self) -> None:
        """Delete the pipeline's rows, which writing no rows would leave. This needs Spark."""
        if (status := self.table(STATUS)).exists():
            status.delete(self.is_this_pipeline)

    def add_commits(self, rows: Sequence[Row]) -> None:
        self._put(COMMITS, CommitRow, rows, replace=False)

    def latest_cut(
        self, targets: Collection[TableName], since: datetime | None, as_of: datetime | None = None
    ) -> Mapping[str, list[CommitRow]] | None:
        """Return the rows of the newest cut that has all of the targets, and whose versions have not been thinned."""
        names, table = sorted({str(target) for target in targets}), self.table(COMMITS)
        if not names or not table.exists():
            return None
        near = epoch_micros(as_of or datetime.now(UTC))
        with suppress(OSError):  # a quiet pipeline's last cut may lie far back
            near = min(near, last_cut_number(Folder.of(self.config, self.config.state_location)) or near)
        oldest, newest = epoch_micros(since) if since else 0, epoch_micros(as_of) if as_of else None
        find = partial(find_cut, table.read().where(self.is_this_pipeline), names, oldest, newest, near)
        rows, kept = find({}), self._kept_versions(targets)
        if any(row["target"] in kept and row["version"] not in kept[row["target"]] for row in rows):
            rows = find(kept)
        by_target: dict[str, list[CommitRow]] = {}
        for row in rows:
            by_target.setdefault(row["target"], []).append(
                from_row(CommitRow, row | {"complete_through": row["complete_through"].astimezone(UTC)})
            )
        return by_target or None

    def _kept_versions(self, targets: Collection[TableName]) -> dict[str, set[int]]:
        """Return the remaining versions of each target that may have been thinned."""
        kept = {str(target): self.lake.table(target).kept_versions() for target in targets}
        return {name: versions for name, versions in kept.items() if versions is not None}

    def maintain(self, retain: timedelta) -> None:
        """Delete the cuts that are older than `retain`, compact `_cdc_commits`, and expire both tables."""
        commits, layout = self.table(COMMITS), Layout(partition_by=(Partition(_PIPELINE),))
        if commits.exists():
            self._expire_cuts(commits, epoch_micros(datetime.now(UTC) - retain))
            by_cut = TableSchema((Column("cut", "bigint"),), (KeyPart("cut"),))
            compaction = Compaction(TableName("", COMMITS), commits, by_cut, layout, THOROUGH).planned_for_spark()
            if compaction.pieces:
                commits.rewrite(compaction.pieces, by_cut, layout)
            commits.optimize(by_cut, layout)
        for table in (commits, self.table(STATUS)):
            if table.exists():
                table.expire(layout, _OLD_VERSIONS_KEPT)

    def _expire_cuts(self, commits: LakeTable, oldest: int) -> None:
        """Delete the cuts before `oldest`, except the last one, which was still the newest at that time.

        If that cut is short, the rows since the full cut before it stay too.
        """
        is_short = f"target = {text(UNLISTED_TARGETS)}"
        old = commits.read().where(f"{self.is_this_pipeline} AND cut < {oldest} AND version IS NOT NULL")
        [(last, short, full)] = old.selectExpr(
            "MAX(cut)", f"MAX(IF({is_short}, cut, NULL))", f"MAX(IF({is_short}, version, NULL))"
        ).collect()
        if last is not None:
            expired = (
                f"{self.is_this_pipeline} AND (cut < {full if short == last else last} OR {is_short} AND cut < {last})"
            )
            if not commits.read().where(expired).isEmpty():
                commits.delete(expired)

    @property
    def is_this_pipeline(self) -> str:
        """The SQL condition for the pipeline's rows, under any name that it has had."""
        return f"{_PIPELINE} IN ({', '.join(map(text, self.config.all_names))})"

    def _put(self, name: str, kind: type, rows: Sequence[StatusRow] | Sequence[Row], replace: bool) -> None:
        if rows:
            records: list[dict[str, Any]] = [{_PIPELINE: self.config.name} | as_row(row) for row in rows]
            names = (_PIPELINE, *(stored_names(kind)[field] for field in field_names(kind)))
            schema = arrow_schema(Column(column, _TYPES.get(column, "string")) for column in names)
            require_free(table := self.table(name), OURS)
            table.put(pa.Table.from_pylist(records, schema), _PIPELINE, replace)
