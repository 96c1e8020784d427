"""What happens for each batch of the stream. The batch gives headers; the control tables say what is left to do."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from threading import Event
from typing import Any

from pyspark.sql import DataFrame, SparkSession

from lakeflow_cdc.apply import kafka, plan
from lakeflow_cdc.apply.lineage import spans_of
from lakeflow_cdc.apply.plan import Message
from lakeflow_cdc.apply.stepping import Stepper
from lakeflow_cdc.apply.writing import Writer
from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.control import Control, open_control
from lakeflow_cdc.lake import open_lake
from lakeflow_cdc.lake.protocol import Lake
from lakeflow_cdc.model.chunks import Copy
from lakeflow_cdc.model.state import Applied
from lakeflow_cdc.sources.protocol import Source
from lakeflow_cdc.topic.client import Topic
from lakeflow_cdc.topic.messages import Heartbeat

# After this long, a batch leaves its slow tables behind if the others have new changes waiting.
PATIENCE_SECONDS = 10.0
_MARKER = 1  # the offset that ends a Kafka transaction


def followed(config: PipelineConfig, control: Control, source: str) -> list[tuple[Copy, Applied]]:
    """The finished copies that are not halted, each with where it stands."""
    return [
        (one.copy, replace(one.applied, halt=None))
        for table, one in control.standings().items()
        if table.source == source and config.includes(table)
        if one.copy and one.applied and not (one.halt or one.refused)
    ]


class BatchHandler:
    """Under Spark Connect it is pickled into another process, so it opens things late, and nothing comes back."""

    _spark: SparkSession  # of the batch at work

    def __init__(
        self,
        config: PipelineConfig,
        sources: Mapping[str, Source],
        topics: Mapping[str, Topic],
        stop: Event,
        once: bool,
    ) -> None:
        self._config, self._sources, self._topics, self._stop, self._once = config, sources, topics, stop, once

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "_stop"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _stop=Event())

    @cached_property
    def _lake(self) -> Lake:
        return open_lake(self._config, lambda: self._spark)

    @cached_property
    def _control(self) -> Control:
        return open_control(self._config, self._lake.session)

    @cached_property
    def _stepper(self) -> Stepper:
        return Stepper(Writer(self._config, self._lake, self._control, self._sources, self._topics, self._stop))

    def __call__(self, batch: DataFrame, _batch_id: int) -> None:
        self._spark = batch.sparkSession
        with self._control.locks.named("batch"):
            self._stepper.finish([], lambda: True)
            arrived = kafka.headers(batch)
            for source, topic in self._topics.items():
                if any(isinstance(message.header, Heartbeat) for message in arrived[topic.name]):
                    self._advance(source, arrived[topic.name])

    def _advance(self, source: str, arrived: list[Message]) -> None:
        topic, deadline = self._topics[source], time.monotonic() + PATIENCE_SECONDS

        def has_successor() -> bool:
            """The last batch leaves nothing behind, since no later one would go on with it."""
            return not self._once and topic.offsets().stop > arrived[-1].offset + 1 + _MARKER

        def leave() -> bool:
            return time.monotonic() > deadline and has_successor()

        # A copy that finishes meanwhile waits for the next batch, which reaches back far enough for it.
        tables = followed(self._config, self._control, source)
        current = {copy.id for copy, applied in tables if plan.entry(arrived, applied.position) is not None}
        self._take_steps(source, current, [arrived], leave)
        if busy := [table for table in self._stepper.running if table.source == source]:
            self._stepper.finish(busy, has_successor)
        ids = {copy.id for copy, _ in tables}
        tables = [one for one in followed(self._config, self._control, source) if one[0].id in ids]
        free = [(copy, applied) for copy, applied in tables if copy.table not in self._stepper.running]
        behind = [applied for _, applied in free if plan.entry(arrived, applied.position) is None]
        windows = _windows(self._lake.session(), topic, behind, arrived)
        self._take_steps(source, {copy.id for copy, _ in free}, windows, leave)

    def _take_steps(
        self, source: str, copy_ids: set[str], windows: Iterable[list[Message]], leave: Callable[[], bool]
    ) -> None:
        messages: list[Message] = []
        for window in windows:
            messages += window
            while messages and not self._stop.is_set():
                tables = followed(self._config, self._control, source)
                budget, spans = self._config.apply.max_batch_bytes, spans_of(tables)
                tables = [one for one in tables if one[0].id in copy_ids and one[0].table not in self._stepper.running]
                planned = (plan.next_step(copy, applied, messages, budget, spans) for copy, applied in tables)
                if not (steps := [step for step in planned if step]):
                    entries = [plan.entry(messages, applied.position) or 0 for _, applied in tables]
                    del messages[: min(entries, default=len(messages))]
                    break
                self._stepper.start(steps)
                self._stepper.finish([step.copy.table for step in steps], leave)
                if leave():
                    return


def _windows(
    spark: SparkSession, topic: Topic, behind: Sequence[Applied], arrived: list[Message]
) -> Iterator[list[Message]]:
    """The headers that tables behind the stream need, a bounded number at a time, and then the batch's own."""
    if behind:
        oldest, end = topic.offsets().start, arrived[0].offset
        # An offset past the batch was recorded for a topic that has since been made anew.
        first = min(max(applied.topic_offset, oldest) if applied.topic_offset < end else oldest for applied in behind)
        for start in range(first, end, kafka.WINDOW_OFFSETS):
            offsets = range(start, min(start + kafka.WINDOW_OFFSETS, end))
            yield kafka.headers(kafka.read(spark, topic, offsets))[topic.name]
    yield arrived
