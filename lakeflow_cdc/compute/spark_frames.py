"""Operations on DataFrames that Spark 3.5 lacks, or that fail on some column names, in forms that always work."""

from collections.abc import Callable, Iterable, Iterator
from inspect import signature
from typing import TYPE_CHECKING

import pyarrow as pa

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession
    from pyspark.sql.types import StructType


def checkpointed(frame: "DataFrame") -> "DataFrame":
    """Compute the rows once, and keep them on the executors' disks for the jobs that read them.

    By default Spark keeps an object for each row, which every garbage collection then has to copy.
    """
    from pyspark import StorageLevel

    if "storageLevel" in signature(frame.localCheckpoint).parameters:
        return frame.localCheckpoint(storageLevel=StorageLevel.DISK_ONLY)
    return frame.localCheckpoint()


def mapped_in_arrow(
    frame: "DataFrame",
    task: Callable[[Iterable[pa.RecordBatch]], Iterable[pa.RecordBatch]],
    schema: "StructType | str",
) -> "DataFrame":
    """Do as `mapInArrow` does, which itself fails on a column whose name holds a dot or a backtick."""
    if not any(set(name) & set(".`") for name in frame.columns):
        return frame.mapInArrow(task, schema)
    names = frame.columns

    def with_names(batches: Iterable[pa.RecordBatch]) -> Iterable[pa.RecordBatch]:
        return task(pa.RecordBatch.from_arrays(batch.columns, names) for batch in batches)

    return frame.toDF(*(f"c{index}" for index in range(len(names)))).mapInArrow(with_names, schema)


def collected(frame: "DataFrame") -> pa.Table:
    """Collect a DataFrame to the driver as an Arrow table."""
    if _spark_converts_arrow():
        return frame.toArrow()
    from pyspark.sql.pandas.types import to_arrow_schema

    numbered = frame.toDF(*(f"c{index}" for index in range(len(frame.columns))))  # Names may repeat or hold dots.
    schema = to_arrow_schema(numbered.schema)
    streams = numbered.mapInArrow(_as_streams, "stream binary").collect()
    tables = [pa.ipc.open_stream(bytes(stream)).read_all().cast(schema) for (stream,) in streams]
    return pa.concat_tables([schema.empty_table(), *tables]).rename_columns(frame.columns)


def frame_of(spark: "SparkSession", rows: pa.Table) -> "DataFrame":
    if _spark_converts_arrow():
        return spark.createDataFrame(rows)
    from pyspark.sql.pandas.types import from_arrow_schema

    return spark.createDataFrame(rows.to_pylist(), from_arrow_schema(rows.schema, prefer_timestamp_ntz=True))


def _spark_converts_arrow() -> bool:
    from pyspark.sql import DataFrame

    return hasattr(DataFrame, "toArrow")


def _as_streams(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Serialise each batch into one binary value, so that Spark does not convert its rows."""
    for batch in batches:
        with pa.ipc.new_stream(sink := pa.BufferOutputStream(), batch.schema) as writer:
            writer.write_batch(batch)
        yield pa.record_batch({"stream": [sink.getvalue().to_pybytes()]})
