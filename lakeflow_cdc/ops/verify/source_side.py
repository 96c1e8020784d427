"""The source's side of a comparison, as a DataFrame of its rows now."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa
from pydantic import SecretStr
from pyspark.sql import DataFrame, SparkSession

from lakeflow_cdc.apply.read.decode import spark_schema
from lakeflow_cdc.model.schema.table import arrow_schema
from lakeflow_cdc.model.state.chunks import Chunk
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.snapshot.read.chunk_reader import ChunkReader, ChunkTask
from lakeflow_cdc.sources.protocol import TableSource

CHUNK = "_cdc_chunk"


@dataclass(frozen=True)
class SourceSide:
    source: TableSource
    copy: Copy
    hash_key: SecretStr

    def rows(
        self, spark: SparkSession, chunks: Sequence[Chunk], readers: int, rows_per_second: float | None
    ) -> DataFrame:
        """Return the chunks' rows after masking, each with its chunk's number."""
        copy, shape = self.copy, self._shape.append(pa.field(CHUNK, pa.int64()))

        def read(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            for chunk in (chunks[index] for batch in batches for index in batch["id"].to_pylist()):
                task = ChunkTask(copy.route, copy.schema, chunk, copy.rule.mask, rows_per_second)
                for rows in ChunkReader(self.source, task, False, None, self.hash_key).rows():
                    yield from pa.table([*rows.columns, pa.repeat(chunk.number, len(rows))], schema=shape).to_batches()

        indexes = spark.range(len(chunks), numPartitions=readers)
        return indexes.mapInArrow(read, spark_schema(shape))

    @property
    def _shape(self) -> pa.Schema:
        return arrow_schema(self.copy.masked.landed_columns)
