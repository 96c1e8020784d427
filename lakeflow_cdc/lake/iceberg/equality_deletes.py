"""Replaces a table's equality deletes by position deletes, which the fast path reads. No data file is written.

Spark applies the deletes and tells which rows are left. Every other row of a data file is then listed as deleted.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyroaring import BitMap64

from lakeflow_cdc.lake.files.edits import Edit
from lakeflow_cdc.lake.files.lookup import FileMatch
from lakeflow_cdc.lake.files.report import REPORT_COLUMNS, Report, as_rows, collect_reports
from lakeflow_cdc.lake.files.table import StoredFile
from lakeflow_cdc.lake.files.upsert import Upsert
from lakeflow_cdc.lake.iceberg.opened import OpenedTable, retry_lost_races
from lakeflow_cdc.model.schema.table import TableSchema
from lakeflow_cdc.telemetry.failpoints import failpoint

_WORD = 64  # The rows that are left travel as bits, in words of this size.


@retry_lost_races
def convert(table: OpenedTable, schema: TableSchema) -> None:
    """Make one commit that changes no row. Raise NeedsSparkError if the fast path may not write the table."""
    table.require_fast_path_enabled()
    iceberg_files = table.writable_files()
    if not (iceberg_files.has_equality_deletes and (snapshot := iceberg_files.metadata.current)):
        return
    version = iceberg_files.without_equality_deletes(schema)
    stored = version.files.stored
    words = table.session().sql(
        f"SELECT _file, _pos DIV {_WORD} AS word, BIT_OR(SHIFTLEFT(1L, CAST(_pos % {_WORD} AS int))) AS bits "
        f"FROM {table.sql_name} VERSION AS OF {snapshot['snapshot-id']} GROUP BY 1, 2"
    )
    lister = _Lister(Upsert(version.files), {iceberg_files.path_of(file): index for index, file in enumerate(stored)})
    reports = collect_reports(
        words.repartition("_file").sortWithinPartitions("_file").mapInArrow(lister.task, REPORT_COLUMNS)
    )
    with_rows = {index for index, _ in reports}
    emptied = Edit(removed=[file.name for index, file in enumerate(stored) if index not in with_rows])
    edit = Edit.joined([emptied, *(report.result() for _, report in reports)])
    failpoint("iceberg.deletes_listed", table=table.sql_name)
    version.commit(replace(edit, changes_rows=False))


@dataclass(frozen=True)
class _Lister:
    """Writes the position deletes of data files. It is sent to tasks."""

    upsert: Upsert
    indexes: Mapping[str, int]  # of the table's files, by their paths

    def task(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for path, parts in groupby(_by_file(batches), lambda part: part[0]):
            live = BitMap64()
            for _, words in parts:
                live.update(_row_numbers(words).tolist())
            index = self.indexes[path]
            yield as_rows({index: Report.of(partial(self._edit, self.upsert.files.stored[index], live))})

    def _edit(self, file: StoredFile, live: BitMap64) -> Edit:
        assert file.rows is not None  # Iceberg's manifests have it.
        deleted = BitMap64(range(file.rows)) - live
        return self.upsert.delete(self.upsert.hits([FileMatch(file, file.rows, deleted)]))


def _by_file(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[str, pa.RecordBatch]]:
    """Cut batches that are sorted by file wherever the file changes."""
    for batch in batches:
        runs, start = pc.run_end_encode(batch["_file"]), 0
        for path, end in zip(runs.values.to_pylist(), runs.run_ends.to_pylist(), strict=True):
            yield path, batch.slice(start, end - start)
            start = end


def _row_numbers(words: pa.RecordBatch) -> np.ndarray:
    bits = np.unpackbits(words["bits"].to_numpy().astype("<i8").view(np.uint8), bitorder="little")
    word_indexes, places = np.nonzero(bits.reshape(-1, _WORD))
    return np.asarray(words["word"].to_numpy()[word_indexes] * _WORD + places)
