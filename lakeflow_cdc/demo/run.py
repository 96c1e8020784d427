"""Replicates a throwaway shop under live writes, and asks the lake and the source the same question."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from threading import Event
from typing import Any, Protocol

import pyarrow as pa

from lakeflow_cdc.config.schema import choices
from lakeflow_cdc.demo import shop
from lakeflow_cdc.local.children import swept_folder
from lakeflow_cdc.model.errors import ConfigError, LakeflowError
from lakeflow_cdc.ops.status.tables import Status
from lakeflow_cdc.runtime.threads import in_background
from lakeflow_cdc.telemetry.logs import log
from lakeflow_cdc.waiting import wait_until

_LIVE_SECONDS, _POLL_SECONDS = 20, 3


class _Pipeline(Protocol):
    """The part of `api.Pipeline` that the demo uses. `api` imports this module, so it cannot be imported here."""

    def run(self) -> Status: ...

    def stop(self) -> None: ...

    def status(self) -> Status: ...

    def sql(self, query: str) -> pa.Table: ...


@dataclass(frozen=True)
class Demo:
    """The result of the demo: one SQL query, with the rows that the lake and the source each returned."""

    question: str
    columns: list[str]
    lake: list[tuple[Any, ...]]
    source: list[tuple[Any, ...]]
    transactions: int  # committed while the pipeline ran
    database: str  # the kind of the source, as people write it

    @property
    def mysql(self) -> list[tuple[Any, ...]]:
        """Another name for `source`."""
        return self.source


def run_demo(open_pipeline: Callable[[dict[str, Any]], _Pipeline], source: str) -> Demo:
    """Run the demo. `open_pipeline` creates a pipeline from the keys of a pipeline file."""
    if not (database := shop.DATABASES.get(source.lower().replace("postgresql", "postgres"))):
        raise ConfigError(f"The demo has no source {source!r}. Use {choices(shop.DATABASES)}.")
    with swept_folder("lakeflow-cdc-demo-") as work, database.start(work) as server:
        log.info("Filling a shop on a throwaway %s at 127.0.0.1:%d", database.name, server.port)
        shop.create(database, server)
        pipeline = open_pipeline(
            {
                "version": 1,
                "name": "demo",
                "sources": {"main": server.source("shop.*")},
                "sink": {"format": "delta", "path": work / "lake"},
                "snapshot": {"chunk_rows": 50_000},
            }
        )
        closed, failed = Event(), Event()
        with in_background([partial(shop.trade, database, server, closed), pipeline.run], failed) as (trading, _):
            try:
                log.info("Customers are ordering. Starting Kafka, Spark and the pipeline")
                _watch(pipeline, failed, lambda states: set(states) == {"live"})
                until = time.monotonic() + _LIVE_SECONDS
                _watch(pipeline, failed, lambda _: time.monotonic() > until)
                closed.set()
                transactions = trading.result()
                closed_at = datetime.now(UTC)  # The server has this machine's clock.
                log.info("The shop has closed. Waiting for the lake to hold its last order")
                _watch(pipeline, failed, lambda _: _is_complete(pipeline, closed_at))
            finally:
                closed.set()
                pipeline.stop()
        answer = pipeline.sql(shop.QUESTION)
        assert isinstance(transactions, int)
        lake = [tuple(row.values()) for row in answer.to_pylist()]
        return Demo(shop.QUESTION, answer.column_names, lake, server.sql(shop.QUESTION), transactions, database.name)


def _is_complete(pipeline: _Pipeline, moment: datetime) -> bool:
    """Return whether every table has all source commits up to `moment`."""
    times = [table.complete_through for table in pipeline.status().tables]
    return all(through and through >= moment for through in times)


def _watch(pipeline: _Pipeline, failed: Event, done: Callable[[list[str]], bool]) -> None:
    """Log the pipeline's status every few seconds, until `done` accepts the tables' states or a thread has failed."""

    def poll() -> bool:
        status = pipeline.status()
        if status.stopped:
            raise LakeflowError(f"{status.stopped[0].table} is stopped. {status.stopped[0].reason}")
        if status.lag_seconds is not None:
            log.info("%s", status.summary())
        return done([table.state for table in status.tables])

    if not failed.wait(_POLL_SECONDS):
        wait_until(poll, every=_POLL_SECONDS, stop=failed)
