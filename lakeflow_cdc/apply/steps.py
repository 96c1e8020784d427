"""The Spark steps from Kafka messages to the last change of each key: DataFrame in, DataFrame out."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame, Window, types
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_schema

from lakeflow_cdc.model import position
from lakeflow_cdc.model.arrow import cuts_passed, last_of_each_key, lies_after, zero_filled
from lakeflow_cdc.model.changes import DELETE, FILE, OFFSET, REMOVALS, SEQUENCE
from lakeflow_cdc.model.chunks import Copy, Key
from lakeflow_cdc.model.position import Position
from lakeflow_cdc.model.schema import OP, POSITION, TableSchema, arrow_schema
from lakeflow_cdc.model.spark_sql import quote
from lakeflow_cdc.topic.messages import decode_rows


@dataclass(frozen=True)
class ChunkFilter:
    """Keeps a change if it lies after the position of the range that holds its key."""

    cuts: tuple[Key, ...]
    positions: tuple[Position, ...]  # one more than there are cuts

    @classmethod
    def of(cls, copy: Copy, applied: Position) -> "ChunkFilter":
        # Where only the source can order the keys, changes that a chunk already has are replayed, and it converges.
        if applied >= copy.high or not copy.schema.key_is_ordered:
            return cls((), (applied,))
        cuts = tuple(copied.chunk.end for copied in copy.chunks if copied.chunk.end)
        return cls(cuts, tuple(max(copied.replay_after, applied) for copied in copy.chunks))

    def keep(self, changes: pa.Table, schema: TableSchema) -> pa.Table:
        ranges: npt.ArrayLike = cuts_passed(changes, self.cuts, schema) if self.cuts else 0
        for name in (name for name in schema.key_names if changes[name].null_count):  # which has no place in the order
            ranges = np.where(changes[name].is_null().to_numpy(), self.positions.index(min(self.positions)), ranges)
        return changes.filter(lies_after(changes, self.positions, ranges))


def landed_changes(
    changes: pa.Table,
    schema: TableSchema,
    chunks: ChunkFilter,
    decode: Callable[[pa.Table], pa.Table],
    every: bool = False,
) -> pa.Table:
    """One message's changes in the landed table's columns: each key's last, unless `every` one is needed."""
    changes = zero_filled(changes, schema)
    kept = chunks.keep(changes, schema)
    kept = decode(kept if every else last_of_each_key(kept, schema.key_names))
    own = {POSITION: positions_of(kept), OP: pc.if_else(pc.is_in(kept[OP], pa.array(REMOVALS)), DELETE, kept[OP])}
    columns = [own[column.name] if column.name in own else kept[column.name] for column in schema.landed_columns]
    return pa.table(columns, schema=arrow_schema(schema.landed_columns))


def positions_of(changes: pa.Table) -> pa.ChunkedArray:
    widths = {FILE: position.FILE_DIGITS, OFFSET: position.OFFSET_DIGITS, SEQUENCE: position.SEQUENCE_DIGITS}
    digits = [pc.ascii_lpad(changes[name].cast(pa.string()), width, "0") for name, width in widths.items()]
    return pc.binary_join_element_wise(position.EPOCH, *digits, ":")


def map_values(messages: DataFrame, convert: Callable[[pa.Table], pa.Table], schema: pa.Schema) -> DataFrame:
    def each_value(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        pieces: list[pa.Buffer] = []
        for batch in batches:
            for value, more in zip(batch["value"], batch["more"].to_pylist(), strict=True):
                pieces.append(value.as_buffer())
                if not more:
                    whole, pieces = pieces[0] if len(pieces) == 1 else b"".join(pieces), []
                    yield from convert(decode_rows(whole)).to_batches()

    return messages.mapInArrow(each_value, spark_schema(schema))


def decode_messages(
    messages: DataFrame,
    schema: TableSchema,
    chunks: ChunkFilter,
    decode: Callable[[pa.Table], pa.Table],
    every: bool = False,
) -> DataFrame:
    convert = partial(landed_changes, schema=schema, chunks=chunks, decode=decode, every=every)
    return map_values(messages, convert, arrow_schema(schema.landed_columns))


def latest_per_key(changes: DataFrame, schema: TableSchema) -> DataFrame:
    newest_first = Window.partitionBy(*map(quote, schema.key_names)).orderBy(F.desc(POSITION))
    ranked = changes.withColumn("_cdc_rank", F.row_number().over(newest_first))
    return ranked.where("_cdc_rank = 1").drop("_cdc_rank")


def spark_schema(schema: pa.Schema) -> types.StructType:
    return from_arrow_schema(schema, prefer_timestamp_ntz=True)
