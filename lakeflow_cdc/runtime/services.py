"""Spark and Kafka for one command, started at the same time."""

import logging
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from logging.handlers import RotatingFileHandler
from typing import TYPE_CHECKING

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.local import spark as local_spark
from lakeflow_cdc.local.broker import embedded_broker
from lakeflow_cdc.topic.client import Topic, client_log

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


def start_spark(config: PipelineConfig, given: "SparkSession | None") -> "Future[SparkSession]":
    """On a thread of its own, also because Spark takes over SIGINT if it is started on the main one."""
    pool = ThreadPoolExecutor(1)
    starting = pool.submit(lambda: given or local_spark.session(config.spark, config.state_path / "logs" / "spark.log"))
    pool.shutdown(wait=False)
    return starting


@contextmanager
def open_topics(config: PipelineConfig) -> Iterator[dict[str, Topic]]:
    logs = config.state_path / "logs"
    logs.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        handler = stack.enter_context(closing(RotatingFileHandler(logs / "kafka-client.log", "a", 20 << 20, 1)))
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        client_log.addHandler(handler)
        stack.callback(client_log.removeHandler, handler)
        servers = config.kafka.bootstrap_servers or stack.enter_context(
            embedded_broker(config.state_path / "kafka", logs / "kafka.log")
        )
        topics = {source: Topic.of(config, source, servers) for source in config.sources}
        for topic in topics.values():
            topic.create()
        yield topics
