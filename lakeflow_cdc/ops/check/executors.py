"""Finds what a cluster's executors lack. Their network and their Python may differ from the driver's."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import partial

import pyarrow as pa

from lakeflow_cdc.model.errors import ConfigError, LakeflowError
from lakeflow_cdc.model.problems import Problem
from lakeflow_cdc.model.spark_errors import spark_errors
from lakeflow_cdc.model.text.spark_sql import SparkSource
from lakeflow_cdc.sources.protocol import ChangeSource
from lakeflow_cdc.topic.client import Topic

_TASKS = 4
_NETWORK_FIX = "Let the workers reach it as the driver does, at an address that is not loopback."
_PYTHON_FIX = "Do that in the Python of every worker."  # follows the error for a missing extra


def executor_problems(
    spark: SparkSource, sources: Mapping[str, ChangeSource], topics: Sequence[Topic]
) -> list[Problem]:
    """Try each connection from Spark's tasks. Pass only the sources and topics that the driver can use."""
    try:
        session = spark()
    except LakeflowError as error:
        return [Problem("error", str(error), "")]
    attempt = partial(_attempt, sources, topics)
    try:
        with spark_errors():
            tasks = session.range(_TASKS, numPartitions=_TASKS)
            rows = tasks.mapInArrow(attempt, "severity string, cause string, fix string").collect()
    except LakeflowError as error:
        fix = "Install lakeflow-cdc, at the driver's version, into the Python of every worker."
        return [Problem("error", f"An executor cannot run a task. {error}", fix)]
    return list(dict.fromkeys(Problem(*row) for row in rows))


def _attempt(
    sources: Mapping[str, ChangeSource], topics: Sequence[Topic], batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    for _ in batches:
        faults = [(problem.cause, _NETWORK_FIX) for topic in topics for problem in topic.problems()]
        for source in sources.values():
            try:
                with source.connect():
                    pass
            except LakeflowError as error:
                faults.append((str(error), _PYTHON_FIX if isinstance(error, ConfigError) else _NETWORK_FIX))
        for cause, fix in faults:
            yield pa.RecordBatch.from_pylist([asdict(Problem("error", f"On an executor: {cause}", fix))])
