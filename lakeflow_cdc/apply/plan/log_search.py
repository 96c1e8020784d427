"""Finds the changes that a table has had since some point: in the source's own log, or else in the topic."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass

import pyarrow as pa
from pydantic import SecretStr
from pyspark.sql import DataFrame, SparkSession

from lakeflow_cdc.apply.plan.faults import MISSING, fault_at
from lakeflow_cdc.apply.read import topic_reader
from lakeflow_cdc.apply.read.decode import ChangeDecoder, ChunkFilter, map_values, spark_schema
from lakeflow_cdc.apply.read.header_index import Message
from lakeflow_cdc.apply.steps import MessageRefs
from lakeflow_cdc.control.captures import heartbeat_at
from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.model.names import Selection
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.rules.masking import Masker
from lakeflow_cdc.sources.protocol import AwaitsCaptureError, RereadableSource, TableSource
from lakeflow_cdc.topic.client import Topic
from lakeflow_cdc.topic.messages import Heartbeat, RowsHeader, SchemaChangeHeader

CATCH_UP_FIRST = "Let the pipeline catch up first."
FAILED_OVER = f"It has not yet followed a failover. {CATCH_UP_FIRST}"
_EXPIRED = (
    "It is further behind than Kafka reaches, so its recent changes are unknown. "
    "Run the pipeline, which gives it a new copy."
)
STALLED_SECONDS = 120.0
_POLL_SECONDS = 0.25


class CaptureStalledError(TableError):
    """Capture has not reached the end of the log in time."""


@dataclass(frozen=True)
class Searched:
    """How far a search has come."""

    position: Position
    topic_offset: int  # of a heartbeat at or before the position


@dataclass(frozen=True)
class Found:
    """A table's changes up to `end`."""

    images: (
        DataFrame  # A row of NULLs stands for a change that no image shows. UNCHANGED is there only if it is needed.
    )
    end: Searched


@dataclass(frozen=True)
class LogSearch(ABC):
    copy: Copy
    hash_key: SecretStr

    @abstractmethod
    def until_now(self, spark: SparkSession, start: Searched) -> Found:
        """Return the changes from `start` on, with all those that a read of the source can have seen so far."""

    def _decoder(self, source: TableSource, start: Position, end: Position, lists_unchanged: bool) -> ChangeDecoder:
        masker, between = Masker(self.hash_key, source.decode), ChunkFilter((), (start,), end)
        return ChangeDecoder(self.copy.schema, self.copy.rule.mask, masker, between, True, lists_unchanged)


def log_search(
    source: TableSource, copy: Copy, hash_key: SecretStr, topic: Topic, while_waiting: Callable[[], None]
) -> LogSearch:
    """`while_waiting` is called before a wait for capture, and again and again during it. It may raise."""
    if isinstance(source, RereadableSource):
        return _InSource(copy, hash_key, source)
    return _InTopic(copy, hash_key, source, topic, while_waiting)


@dataclass(frozen=True)
class _InSource(LogSearch):
    source: RereadableSource

    def until_now(self, spark: SparkSession, start: Searched) -> Found:
        source, schema, name, since = self.source, self.copy.schema, self.copy.table.name, start.position
        with source.connect() as session:
            end = session.position()
            if since < session.oldest_position():
                raise TableError(f"It is further behind than the source's log reaches. {CATCH_UP_FIRST}")
        decode = self._decoder(source, since, end, lists_unchanged=False)

        def read(_: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            if since >= end:
                return
            with closing(source.changes_between(since, end, Selection.only(name), None)) as segments:
                for segment in segments:
                    of_table = [changes for changes in segment.changes if changes.table == name]
                    decodable = [changes for changes in of_table if changes.fingerprint == schema.fingerprint]
                    has_gap = any(gap.touches(table) for gap in segment.gaps for table in (name, *schema.ancestors))
                    if has_gap or segment.parent_changes or segment.schema_changes or len(decodable) < len(of_table):
                        yield pa.RecordBatch.from_pylist([{}], decode.shape)
                    yield from (batch for changes in decodable for batch in decode(changes.rows).to_batches())

        images = spark.range(1, numPartitions=1).mapInArrow(read, spark_schema(decode.shape))
        return Found(images, Searched(end, start.topic_offset))


@dataclass(frozen=True)
class _InTopic(LogSearch):
    source: TableSource
    topic: Topic
    while_waiting: Callable[[], None]

    def until_now(self, spark: SparkSession, start: Searched) -> Found:
        with self.source.connect() as session:
            position = session.position()
        end, definition = self._wait_for_capture(position)
        with self.source.connect() as session:
            try:
                session.table(self.copy.table.name).captured_since(definition)
            except AwaitsCaptureError:
                raise TableError(f"DDL has changed it, and that has not landed. {CATCH_UP_FIRST}") from None
        offsets = range(max(start.topic_offset, self.topic.offsets().start), end.topic_offset + 1)
        wanted, has_ddl = messages_between(self._headers(spark, offsets), self.copy, start.position, end.position)
        lists_unchanged = any(header.lacking == "new" for _, header in wanted)
        decode, source = (
            self._decoder(self.source, start.position, end.position, lists_unchanged),
            self.copy.table.source,
        )
        messages = topic_reader.Messages(lambda: spark, {source: self.topic}).of(source, MessageRefs.of(wanted))
        images = map_values(messages, lambda rows, _: decode(rows), decode.shape)
        if has_ddl:
            images = images.unionByName(spark.range(1).select(), allowMissingColumns=True)
        return Found(images, end)

    def _wait_for_capture(self, position: Position) -> tuple[Searched, str | None]:
        """Return a heartbeat at or past the position, and the table's definition as capture had stored it there."""
        last_cursor, moved_at = None, time.monotonic()
        while time.monotonic() < moved_at + STALLED_SECONDS:
            self.while_waiting()
            if checkpoint := (saved := self.topic.positions()).checkpoint:
                if checkpoint.epoch.number != position.epoch:
                    raise TableError(FAILED_OVER)
                if checkpoint.after >= position and heartbeat_at(self.topic, offset := checkpoint.heartbeat_offset):
                    return Searched(checkpoint.after, offset), saved.definitions.get(self.copy.table.name)
                if checkpoint.cursor != last_cursor:
                    last_cursor, moved_at = checkpoint.cursor, time.monotonic()
            time.sleep(_POLL_SECONDS)
        raise CaptureStalledError(
            f"Its recent changes are read from {self.topic.name}, and capture has got no further in "
            f"{STALLED_SECONDS:.0f} s. `status` says why. Start or repair capture, and try again."
        )

    def _headers(self, spark: SparkSession, offsets: range) -> Iterator[Message]:
        for first in offsets[:: topic_reader.WINDOW_OFFSETS]:
            window = range(first, min(first + topic_reader.WINDOW_OFFSETS, offsets.stop))
            yield from topic_reader.headers(topic_reader.read(spark, self.topic, window))[self.topic.name]


def messages_between(
    messages: Iterable[Message], copy: Copy, start: Position, end: Position
) -> tuple[list[tuple[int, RowsHeader]], bool]:
    """Return the table's messages of rows between the positions, and whether it had a schema change there.

    Raise TableError if the messages do not tell all of its changes.
    """
    wanted, has_ddl, reached, next_index = list[tuple[int, RowsHeader]](), False, start, None
    for message in messages:
        header = message.header
        if isinstance(header, Heartbeat) and header.position <= start:
            next_index = 0
        elif next_index is not None or not header.index:  # The beginning of the first group may have expired.
            if fault := fault_at(header, header.index == (next_index or 0), copy, reached):
                raise TableError(
                    _EXPIRED if fault == MISSING else f"It needs a new copy. {fault.reason} {CATCH_UP_FIRST}"
                )
            next_index = 0 if isinstance(header, Heartbeat) else header.index + 1
            if isinstance(header, Heartbeat):
                reached = max(reached, header.position)
            elif isinstance(header, RowsHeader) and header.table == copy.table.name and header.last >= start:
                wanted.append((message.offset, header))
            elif isinstance(header, SchemaChangeHeader) and header.schema_change.table == copy.table.name:
                has_ddl |= header.schema_change.position >= start and header.schema_change.affects(copy.schema)
    if reached < end:
        raise TableError(_EXPIRED)
    return wanted, has_ddl
