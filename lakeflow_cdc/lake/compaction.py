"""Carries out compactions: those of the fast path in one Spark job for all tables, and others by the format's SQL.

The caller holds each table's lock from the plan to the commit. A commit lands on the version that was planned from, or
not at all, so it cannot bring back a row that a writer without the lock has deleted meanwhile.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

import pyarrow as pa
from pydantic import TypeAdapter

from lakeflow_cdc.lake.files.compaction import rewritten, sortable, with_binary_bounds
from lakeflow_cdc.lake.files.compaction_plan import TARGET_BYTES, Piece, Policy, parts_of, plan, within
from lakeflow_cdc.lake.files.edits import Edit, NeedsSparkError
from lakeflow_cdc.lake.files.table import FileTable, TableFiles
from lakeflow_cdc.lake.ownership import require_own
from lakeflow_cdc.lake.protocol import Lake, LakeTable
from lakeflow_cdc.model.blame import blame, cause_of, is_retryable
from lakeflow_cdc.model.chunks import Copy
from lakeflow_cdc.model.errors import LakeflowError, PassingError, TableError
from lakeflow_cdc.model.layout import Layout
from lakeflow_cdc.model.schema import TableSchema
from lakeflow_cdc.model.spark_sql import SparkSource
from lakeflow_cdc.model.tables import TableName
from lakeflow_cdc.telemetry.failpoints import failpoint

STEP_BYTES = 4 * TARGET_BYTES  # of files to read, which takes a few seconds
_TASK_BYTES, _BYTES_OF_OPENING = 16 << 20, 64 << 10
_COMMITS_AT_A_TIME = 8


@dataclass(frozen=True)
class Compaction:
    """What is to be rewritten of one version of a table."""

    name: TableName
    table: LakeTable
    schema: TableSchema
    layout: Layout
    policy: Policy
    pieces: Sequence[Piece] = ()
    version: FileTable | None = None  # None on Spark's path

    @classmethod
    def of(cls, lake: Lake, copy: Copy, layout: Layout, policy: Policy) -> "Compaction":
        """Of that copy's target, with no plan yet."""
        table = lake.table(copy.route.target)
        require_own(table, copy.owner)
        if not table.is_arranged_as(layout):
            raise LakeflowError("Its rules arrange it otherwise than when it was copied. `check` says what to do.")
        return cls(copy.route.target, table, copy.shape.stored, layout, policy)

    def planned(self) -> "Compaction":
        try:
            return self.planned_on_files()
        except NeedsSparkError:
            return self.planned_for_spark()

    def planned_on_files(self) -> "Compaction":
        version = self.table.file_table(self.schema)
        pieces = plan({"": with_binary_bounds(version.files)}, sortable(self.schema), self.policy)
        return replace(self, pieces=pieces, version=version)

    def planned_for_spark(self) -> "Compaction":
        """Spark cuts files by their size alone, so it cannot split one for its number of rows."""
        partitions = self.table.data_files(self.schema, self.layout)
        order = self.layout.sort_columns(self.schema)
        return replace(self, pieces=plan(partitions, order, replace(self.policy, most_rows=None)), version=None)

    def keeping(self, test: Callable[[Piece], bool]) -> "Compaction":
        return replace(self, pieces=list(filter(test, self.pieces)))

    def step(self, most_bytes: int = STEP_BYTES) -> "Compaction":
        """Delta's OPTIMIZE sorts all of a partition or nothing, so Spark is told at once of all that is to sort."""
        pieces = within(self.pieces, most_bytes)
        if not self.version and any(piece.reason == "sort" for piece in pieces):
            pieces += [piece for piece in self.pieces[len(pieces) :] if piece.reason == "sort"]
        return replace(self, pieces=pieces)

    @property
    def size(self) -> int:
        return sum(piece.size for piece in self.pieces)


Guard = Callable[[Compaction], AbstractContextManager[object]]  # around each commit, in any thread


def carry_out(
    compactions: Sequence[Compaction], spark: SparkSource, guard: Guard = lambda _: nullcontext()
) -> list[Exception | None]:
    """One commit for each. An error that is a table's is returned, and any other is raised."""
    reports = _reports(compactions, spark)

    def finish(index: int) -> Exception | None:
        try:
            _commit(compactions[index], reports[index], guard)
        except Exception as error:
            if blame(error) != "table":
                raise
            return error
        return None

    if len(compactions) == 1:
        return [finish(0)]
    with ThreadPoolExecutor(_COMMITS_AT_A_TIME) as pool:
        return list(pool.map(finish, range(len(compactions))))


@dataclass(frozen=True)
class _Report:
    """Of one piece."""

    index: int  # of its compaction
    edit: Edit | None = None  # None with no cause says that it needs Spark
    cause: str | None = None
    is_retryable: bool = False


_REPORT = TypeAdapter(_Report)
_Work = tuple[int, TableFiles, int]  # the index of a compaction, the files of a piece, and how many to make of them


def _reports(compactions: Sequence[Compaction], spark: SparkSource) -> defaultdict[int, list[_Report]]:
    tasks: list[list[_Work]] = []
    room = 0
    for index, compaction in enumerate(compactions):
        for piece in compaction.pieces if compaction.version else ():
            assert compaction.version
            if room <= 0:
                tasks.append([])
                room = _TASK_BYTES
            tasks[-1].append((index, replace(compaction.version.files, stored=piece.files), parts_of(piece.files)))
            room -= piece.size + _BYTES_OF_OPENING * len(piece.files)
    reports = defaultdict(list)
    if tasks:
        numbers = spark().range(len(tasks), numPartitions=len(tasks))
        for row in numbers.mapInArrow(partial(_task, tasks), "report binary").collect():
            report = _REPORT.validate_json(row.report)
            reports[report.index].append(report)
    return reports


def _task(tasks: Sequence[Sequence[_Work]], numbers: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for index, files, parts in (work for batch in numbers for number in batch[0].to_pylist() for work in tasks[number]):
        try:
            report = _Report(index, rewritten(files, parts))
        except NeedsSparkError:
            report = _Report(index)
        except Exception as error:
            report = _Report(index, cause=cause_of(error), is_retryable=is_retryable(error))
        yield pa.record_batch({"report": [_REPORT.dump_json(report)]})


def _commit(compaction: Compaction, reports: Sequence[_Report], guard: Guard) -> None:
    """The pieces that were written go in, whatever became of the others."""
    if compaction.version and (edits := [report.edit for report in reports if report.edit]):
        failpoint("compaction.written", table=compaction.name)
        with guard(compaction):
            compaction.version.commit(Edit.joined(edits))
        failpoint("compaction.committed", table=compaction.name)
    for report in reports:
        if report.cause:
            raise (PassingError if report.is_retryable else TableError)(report.cause)
    if not all(report.edit for report in reports):
        compaction = compaction.planned_for_spark().step()
    if compaction.pieces and not compaction.version:
        with guard(compaction):
            failpoint("compaction.rewrite", table=compaction.name)
            compaction.table.rewrite(compaction.pieces, compaction.schema, compaction.layout)
        failpoint("compaction.committed", table=compaction.name)
