"""Reads many chunks in one Spark job. Each task writes data files, and reports only what it wrote."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import pyarrow as pa
from pydantic import TypeAdapter
from tenacity import Retrying, retry_if_exception_type, stop_after_attempt, wait_exponential

from lakeflow_cdc.lake.protocol import DataFile, Lake
from lakeflow_cdc.model.chunks import CopiedChunk
from lakeflow_cdc.model.errors import LakeflowError, TableError, TransientError
from lakeflow_cdc.snapshot.reading import ChunkReading, ChunkTask
from lakeflow_cdc.sources.protocol import Source

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


@dataclass(frozen=True)
class Outcome:
    """A file and its watermarks come back together, so they are of one attempt even if Spark ran the task twice."""

    index: int
    copied: CopiedChunk | None = None
    file: DataFile | None = None
    zero_dates: dict[str, int] = field(default_factory=dict)
    stopped: str | None = None  # why the table cannot go on
    failed: str | None = None  # why the job cannot


_OUTCOME = TypeAdapter(Outcome)


@dataclass(frozen=True)
class Wave:
    tasks: Sequence[ChunkTask]
    sources: Mapping[str, Source]
    lake: Lake
    backfill: bool
    parallelism: int

    def run(self, spark: "SparkSession") -> list[Outcome]:
        """An outcome for each task, in their order."""
        indexes = spark.range(len(self.tasks), numPartitions=min(self.parallelism, len(self.tasks)))
        reports = indexes.mapInArrow(self._read_chunks, "outcome binary").collect()
        return sorted((_OUTCOME.validate_json(report.outcome) for report in reports), key=lambda outcome: outcome.index)

    def _read_chunks(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        from pyspark import TaskContext

        context = TaskContext.get()
        assert context
        reader = 1 + context.partitionId() + context.attemptNumber() * self.parallelism
        for batch in batches:
            for index in batch["id"].to_pylist():
                yield pa.record_batch({"outcome": [_OUTCOME.dump_json(self.read_chunk(index, reader))]})

    def read_chunk(self, index: int, reader: int) -> Outcome:
        retrying = Retrying(
            retry=retry_if_exception_type(TransientError),
            stop=stop_after_attempt(4),
            wait=wait_exponential(),
            reraise=True,
        )
        try:
            return retrying(self._attempt, index, reader)
        except TableError as error:
            return Outcome(index, stopped=str(error))
        except LakeflowError as error:
            return Outcome(index, failed=str(error))

    def _attempt(self, index: int, reader: int) -> Outcome:
        task = self.tasks[index]
        reading = ChunkReading(self.sources[task.table.source], task, self.backfill, reader)
        file = self.lake.table(task.table.name).write(reading.rows())
        return Outcome(index, reading.copied, file, dict(reading.zero_dates))
