"""Brings the routes up to the end of a batch: first those that keep up, and then those that are further behind."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence

from pyspark.sql import SparkSession

from lakeflow_cdc.apply.read import topic_reader
from lakeflow_cdc.apply.read.header_index import HeaderIndex, Message
from lakeflow_cdc.apply.schedule.rounds import Rounds
from lakeflow_cdc.apply.schedule.scheduler import Scheduler
from lakeflow_cdc.context import Context
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.model.state.progress import Applied
from lakeflow_cdc.model.state.route_queries import followed
from lakeflow_cdc.topic.client import Topic

_TABLES_PER_TIMEOUT = 200  # A round gets one more timeout for so many tables, since it is not slow for its size.
_MARKER = 1  # the number of offsets that the marker at the end of a Kafka transaction takes


class CatchUp:
    """One pass of the routes over a batch. `indexes` has the headers of each source that has sent a heartbeat.

    If a later batch is waiting, the pass leaves slow steps running once they straggle or `timeout_seconds` have passed.
    """

    def __init__(
        self,
        context: Context,
        topics: Mapping[str, Topic],
        rounds: Rounds,
        scheduler: Scheduler,
        indexes: Mapping[str, HeaderIndex],
        timeout_seconds: float,
        once: bool,
    ) -> None:
        self._context, self._topics, self._rounds, self._scheduler = context, topics, rounds, scheduler
        self._indexes, self._timeout_seconds, self._once = indexes, timeout_seconds, once
        self._started = time.monotonic()

    def run(self) -> None:
        rounds, scheduler = self._rounds, self._scheduler
        rounds.largest = 0
        # A copy that finishes meanwhile waits for the next batch, which reaches back far enough for it.
        copies = [
            (copy, applied) for copy, applied in followed(rounds.route_states) if copy.table.source in self._indexes
        ]
        keeping_up = {copy.id for copy, applied in copies if self._keeps_up(copy, applied)}
        rounds.run(keeping_up, self._indexes, self._should_leave)
        if was_running := bool(scheduler.running):
            scheduler.finish(scheduler.running, self._is_next_batch_waiting)
            rounds.read_route_states()
        copy_ids = {copy.id for copy, _ in copies}
        for source, index in self._indexes.items():
            ready = [(copy, applied) for copy, applied in rounds.ready(copy_ids) if copy.table.source == source]
            behind = {copy.id: applied for copy, applied in ready if not self._keeps_up(copy, applied)}
            if behind or was_running:
                spark = self._context.lake.session()
                windows = _windows(spark, self._topics[source], list(behind.values()), index.messages)
                self._run_windows(source, {copy.id for copy, _ in ready}, set(behind), windows)

    def _run_windows(self, source: str, copy_ids: set[str], behind: set[str], windows: Iterable[list[Message]]) -> None:
        """Run rounds on each window of headers, and drop the headers that every ready copy has passed."""
        rounds, index = self._rounds, HeaderIndex()
        for window in filter(None, windows):
            index.extend(window)
            # A table that has failed again must not have the rest of its backlog read for nothing.
            if not rounds.run(copy_ids, {source: index}, self._should_leave) or not rounds.ready(behind):
                return
            entries = [index.entry(applied.position) or 0 for _, applied in rounds.ready(copy_ids)]
            index = index.since(min(entries, default=len(index.messages)))

    def _keeps_up(self, copy: Copy, applied: Applied) -> bool:
        """Return whether the headers in memory reach back to the copy's position."""
        return self._indexes[copy.table.source].entry(applied.position) is not None

    def _should_leave(self) -> bool:
        """Return whether to end the pass, and leave the unfinished steps running."""
        timeout = self._timeout_seconds * (1 + self._rounds.largest / _TABLES_PER_TIMEOUT)
        is_slow = self._scheduler.has_stragglers or time.monotonic() > self._started + timeout
        return is_slow and self._is_next_batch_waiting()

    def _is_next_batch_waiting(self) -> bool:
        """Return whether a later batch will come. The last batch must leave nothing undone."""
        return not self._once and any(
            self._topics[source].offsets().stop > index.messages[-1].offset + 1 + _MARKER
            for source, index in self._indexes.items()
        )


def _windows(
    spark: SparkSession, topic: Topic, behind: Sequence[Applied], arrived: list[Message]
) -> Iterator[list[Message]]:
    """Yield the headers that tables behind the stream need, a bounded number at a time, and then the batch's."""
    if behind:
        oldest, end = topic.offsets().start, arrived[0].offset
        # An offset past the batch was recorded for a topic that has since been made anew.
        first = min(max(applied.topic_offset, oldest) if applied.topic_offset < end else oldest for applied in behind)
        for start in range(first, end, topic_reader.WINDOW_OFFSETS):
            offsets = range(start, min(start + topic_reader.WINDOW_OFFSETS, end))
            yield topic_reader.headers(topic_reader.read(spark, topic, offsets))[topic.name]
    yield arrived
