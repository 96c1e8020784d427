"""Spark and Kafka for one command, started at the same time."""

import logging
import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from logging.handlers import RotatingFileHandler
from threading import Lock
from typing import TYPE_CHECKING

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.local import hadoop
from lakeflow_cdc.local import spark as local_spark
from lakeflow_cdc.local.broker import embedded_broker
from lakeflow_cdc.runtime.s3_settings import with_settings_of
from lakeflow_cdc.storage.private import make_private
from lakeflow_cdc.storage.s3.catalogs import with_shared_encryption
from lakeflow_cdc.telemetry.logs import log
from lakeflow_cdc.topic.client import Topic, client_log

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

# PySpark prints through these each error that it raises, with the value that an expression has failed on.
_LOGGERS_OF_VALUES = ("SQLQueryContextLogger", "DataFrameQueryContextLogger")


class LazySpark:
    """Call it for the session. It is started at most once, and only if it is asked for."""

    def __init__(self, config: PipelineConfig, given: "SparkSession | None") -> None:
        self._config, self._given = config, given
        self._starting: Future[SparkSession] | None = None
        self._lock = Lock()

    @property
    def is_ours(self) -> bool:
        """Whether the product would have to start one."""
        return self._given is None and not self._config.spark.remote and not local_spark.is_foreign_active()

    @property
    def is_cluster(self) -> bool:
        """Whether its tasks may run on other machines."""
        if self._given is None and (self.is_ours or self._config.spark.remote):
            return not self._config.spark.is_local
        try:
            return not str(self().conf.get("spark.master")).startswith("local")
        except Exception:  # a serverless platform does not tell
            return True

    @cached_property
    def config(self) -> PipelineConfig:
        """With the S3 settings that Spark writes by. It is started for them only if the file may not have them all."""
        if not self._config.uses_s3a or (self.is_ours and not hadoop.has_outside_settings()):
            return with_shared_encryption(self._config)
        return with_settings_of(lambda buckets: hadoop.s3a_settings(self(), buckets), self._config)

    def start(self) -> "Future[SparkSession]":
        """On a thread of its own, also because Spark takes over SIGINT if it is started on the main one."""
        with self._lock:
            if self._starting is None:
                if self.is_ours or os.path.isdir(self._config.local_folder):  # our own Spark logs there
                    _close_to_others(self._config)
                pool = ThreadPoolExecutor(1)
                self._starting = pool.submit(self._session)
                pool.shutdown(wait=False)
            return self._starting

    def _session(self) -> "SparkSession":
        session = self._given or local_spark.session(with_shared_encryption(self._config))
        with suppress(ImportError):  # before Spark 4
            from pyspark.logger import PySparkLogger

            for name in _LOGGERS_OF_VALUES:
                PySparkLogger.getLogger(name).disabled = True
        return session

    def __call__(self) -> "SparkSession":
        return self.start().result()


@contextmanager
def open_topics(config: PipelineConfig) -> Iterator[dict[str, Topic]]:
    _close_to_others(config)
    logs = config.local_folder / "logs"
    logs.mkdir(exist_ok=True)
    with ExitStack() as stack:
        handler = stack.enter_context(closing(RotatingFileHandler(logs / "kafka-client.log", "a", 20 << 20, 1)))
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        client_log.addHandler(handler)
        stack.callback(client_log.removeHandler, handler)
        servers, auth = config.kafka.bootstrap_servers, config.kafka.auth
        if not servers:
            broker = stack.enter_context(embedded_broker(config.local_folder / "kafka", logs / "kafka.log"))
            servers, auth = broker.address, broker.auth
        topics = {source: replace(Topic.of(config, source, servers), auth=auth) for source in config.sources}
        for topic in topics.values():
            topic.create()
        yield topics


def _close_to_others(config: PipelineConfig) -> None:
    """The state holds keys, the rows that cascades changed, and logs."""
    if not make_private(config.local_folder):
        log.warning(
            "Other users can read %s, and its mode cannot be changed. Run as its owner, or restrict its mount.",
            config.local_folder,
        )
