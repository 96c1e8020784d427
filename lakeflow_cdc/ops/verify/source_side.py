"""The source's side of a comparison, as DataFrames: its rows now, and the rows that its log has changed."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

import pyarrow as pa
from pydantic import SecretStr
from pyspark.sql import DataFrame, SparkSession

from lakeflow_cdc.apply.read.decode import ChangeDecoder, ChunkFilter, spark_schema
from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.model.names import Selection
from lakeflow_cdc.model.schema.table import arrow_schema
from lakeflow_cdc.model.state.chunks import Chunk
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.rules.masking import Masker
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

    def changes(self, spark: SparkSession, start: Position, end: Position) -> DataFrame:
        """Return the row images between two positions. A row of NULLs stands for a change that no image shows."""
        copy, shape, name = self.copy, self._shape, self.copy.table.name
        decode = ChangeDecoder(
            copy.schema,
            copy.rule.mask,
            Masker(self.hash_key, self.source.decode),
            ChunkFilter((), (start,), end),
            every=True,
        )

        def read(_: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            if start >= end:
                return
            with closing(self.source.changes_between(start, end, Selection.only(name), None)) as segments:
                for segment in segments:
                    of_table = [changes for changes in segment.changes if changes.table == name]
                    decodable = [changes for changes in of_table if changes.fingerprint == copy.schema.fingerprint]
                    has_gap = any(
                        gap.touches(table) for gap in segment.gaps for table in (name, *copy.schema.ancestors)
                    )
                    if has_gap or segment.parent_changes or segment.schema_changes or len(decodable) < len(of_table):
                        yield pa.RecordBatch.from_pylist([{}], shape)
                    yield from (batch for changes in decodable for batch in decode(changes.rows).to_batches())

        return spark.range(1, numPartitions=1).mapInArrow(read, spark_schema(shape))

    @property
    def _shape(self) -> pa.Schema:
        return arrow_schema(self.copy.masked.landed_columns)
