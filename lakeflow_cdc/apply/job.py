"""The apply job: one Structured Streaming query for all tables."""

import shutil
import uuid
from collections.abc import Mapping
from datetime import timedelta
from threading import Event

from pyspark.sql import SparkSession

from lakeflow_cdc.apply import kafka
from lakeflow_cdc.apply.batch import BatchHandler
from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.control.locks import lock, only_job
from lakeflow_cdc.sources.protocol import Source
from lakeflow_cdc.topic.client import Topic


class ApplyJob:
    def __init__(self, config: PipelineConfig, sources: Mapping[str, Source], topics: Mapping[str, Topic]) -> None:
        self._config, self._sources, self._topics = config, sources, topics

    def run(self, spark: SparkSession, stop: Event, once: bool) -> None:
        """With `once`, end where the topics end now."""
        state = self._config.state_path
        with only_job(state, "apply", stop):
            if stop.is_set():
                return
            handler = BatchHandler(self._config, self._sources, self._topics, stop)
            # The control table alone says what has been applied. A new checkpoint each time cannot contradict it.
            shutil.rmtree(state / "checkpoints", ignore_errors=True)
            starts = {topic: _first_offset(topic, handler, source) for source, topic in self._topics.items()}
            writer = kafka.stream(spark, starts).writeStream.foreachBatch(handler)
            writer = writer.option("checkpointLocation", (state / "checkpoints" / uuid.uuid4().hex).as_posix())
            interval = f"{self._config.apply.interval // timedelta(milliseconds=1)} milliseconds"
            query = (writer.trigger(availableNow=True) if once else writer.trigger(processingTime=interval)).start()
            try:
                while not query.awaitTermination(1) and not stop.is_set():
                    pass
            except BaseException:
                stop.set()
                raise
            finally:
                # The batch at work ends first, so that no MERGE outlives this job's lock.
                with lock(state, "batch"):
                    pass
                query.stop()


def _first_offset(topic: Topic, handler: BatchHandler, source: str) -> int:
    """At the heartbeat of the table that is furthest on, so that there is a batch. It reaches back for the others."""
    kept = topic.offsets()
    offset = max((applied.topic_offset for _, applied in handler.followed(source)), default=kept.stop)
    return offset if kept.start <= offset <= kept.stop else kept.start
