"""What happens for each batch of the stream. The batch gives headers; the control tables say what is left to do."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from threading import Event
from typing import Any

from pyspark.sql import DataFrame, SparkSession

from lakeflow_cdc.apply import kafka, plan
from lakeflow_cdc.apply.lineage import spans_of
from lakeflow_cdc.apply.merging import Merger
from lakeflow_cdc.apply.plan import Message
from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.control import Control, open_control
from lakeflow_cdc.lake import open_lake
from lakeflow_cdc.lake.protocol import Lake
from lakeflow_cdc.model.chunks import Copy
from lakeflow_cdc.model.state import Applied, applied_to
from lakeflow_cdc.sources.protocol import Source
from lakeflow_cdc.topic.client import Topic
from lakeflow_cdc.topic.messages import Heartbeat


def followed(config: PipelineConfig, control: Control, source: str) -> list[tuple[Copy, Applied]]:
    """The finished copies that are not stopped, each with where it stands."""
    recorded = control.applied.read()
    tables = [
        (known.copy, applied_to(known.copy, recorded.get(table)))
        for table, known in control.copies.read().items()
        if table.source == source and config.includes(table)
        if known.copy and known.copy.finished and not known.stopped
    ]
    return [(copy, applied) for copy, applied in tables if not applied.stopped]


class BatchHandler:
    """Under Spark Connect it is pickled into another process, so it opens things late, and nothing comes back."""

    _spark: SparkSession  # of the batch at work

    def __init__(
        self, config: PipelineConfig, sources: Mapping[str, Source], topics: Mapping[str, Topic], stop: Event
    ) -> None:
        self._config, self._sources, self._topics, self._stop = config, sources, topics, stop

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

    def __call__(self, batch: DataFrame, _batch_id: int) -> None:
        self._spark = batch.sparkSession
        with self._control.locks.named("batch"):
            arrived = kafka.headers(batch)
            for source, topic in self._topics.items():
                if any(isinstance(message.header, Heartbeat) for message in arrived[topic.name]):
                    self._advance(self._lake.session(), source, arrived[topic.name])

    def _advance(self, spark: SparkSession, source: str, arrived: list[Message]) -> None:
        # A copy that finishes meanwhile waits for the next batch, which reaches back far enough for it.
        tables = followed(self._config, self._control, source)
        ids = {copy.id for copy, _ in tables}
        behind = [applied for _, applied in tables if plan.entry(arrived, applied.position) is None]
        messages: list[Message] = []
        for window in _windows(spark, self._topics[source], behind, arrived):
            messages += window
            while messages and not self._stop.is_set():
                budget, spans = self._config.apply.max_batch_bytes, spans_of(tables)
                planned = (plan.next_step(copy, applied, messages, budget, spans) for copy, applied in tables)
                steps = [step for step in planned if step]
                if not steps:
                    break
                Merger(self._lake, self._control, self._sources, self._topics, self._stop).take(steps)
                tables = [one for one in followed(self._config, self._control, source) if one[0].id in ids]
            entries = [plan.entry(messages, applied.position) or 0 for _, applied in tables]
            del messages[: min(entries, default=len(messages))]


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
