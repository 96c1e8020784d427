"""Carries out steps: records what is about to be merged, merges, and records where each table then stands."""

import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from pyspark.sql import SparkSession

from lakeflow_cdc.apply import kafka, steps
from lakeflow_cdc.apply.plan import Step
from lakeflow_cdc.control import Control
from lakeflow_cdc.lake.claims import require_own
from lakeflow_cdc.lake.protocol import Lake
from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.spark_errors import table_errors
from lakeflow_cdc.model.state import Applied, is_live, recopy_advice
from lakeflow_cdc.sources.protocol import Source
from lakeflow_cdc.telemetry.logs import log, warn_of_stop
from lakeflow_cdc.topic.client import Topic

_TABLES_AT_A_TIME = 4


class Merger:
    def __init__(
        self, lake: Lake, control: Control, sources: Mapping[str, Source], topics: Mapping[str, Topic]
    ) -> None:
        self._lake, self._control, self._sources, self._topics = lake, control, sources, topics

    def take(self, spark: SparkSession, planned: Sequence[Step]) -> None:
        recorded = self._control.applied.read()
        if merges := [step for step in planned if step.merge]:
            intents = {step.copy.table: replace(step.before, merging_to=step.after.position) for step in merges}
            self._control.applied.write(recorded | intents)
        with ThreadPoolExecutor(_TABLES_AT_A_TIME) as pool:
            results = list(pool.map(lambda step: self._result(spark, step), planned))
        self._control.applied.write(
            recorded | {step.copy.table: result for step, result in zip(planned, results, strict=True)}
        )
        for step, result in zip(planned, results, strict=True):
            if result.stopped:
                warn_of_stop(step.copy.table, result.stopped)
            elif is_live(step.copy, result) and not is_live(step.copy, step.before):
                log.info("%s is live", step.copy.table)

    def _result(self, spark: SparkSession, step: Step) -> Applied:
        cause = step.after.stopped or self._merge(spark, step)
        if cause is None:
            return step.after
        return replace(step.before, stopped=recopy_advice(cause, self._lake.table(step.copy.table.name).place))

    def _merge(self, spark: SparkSession, step: Step) -> str | None:
        """Return why the table must stop, if it must."""
        if step.merge is None:
            return None
        copy, started = step.copy, time.monotonic()
        source, target = copy.table.source, self._lake.table(copy.table.name)
        messages = kafka.rows_of(spark, self._topics[source], step.merge)
        chunks = steps.ChunkFilter.of(copy, step.before.position)
        changes = steps.decode_messages(messages, copy.schema, chunks, self._sources[source].decode)
        try:
            with self._control.locks.table(copy.table), table_errors():
                require_own(target, copy)
                target.merge(steps.latest_per_key(changes, copy.schema), copy.schema, step.merge.bounds)
        except TableError as error:
            return str(error)
        log.debug("%s: merged through %s in %.1f s", copy.table, step.after.position, time.monotonic() - started)
        return None
