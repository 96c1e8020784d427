"""`run --sample`: a separate pipeline in a scratch folder, and the projection of the full copy from it."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from lakeflow_cdc.config.kafka import KafkaConfig
from lakeflow_cdc.config.schema import PipelineConfig, SinkConfig, SparkConfig
from lakeflow_cdc.context import Context
from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.names import Route
from lakeflow_cdc.model.schema.table import arrow_schema
from lakeflow_cdc.model.state.chunks import Chunk
from lakeflow_cdc.model.text.spark_sql import SparkSource
from lakeflow_cdc.ops.status.tables import Status
from lakeflow_cdc.rules.masking import Masker
from lakeflow_cdc.rules.routing import rule_of
from lakeflow_cdc.snapshot.plan import readers_of
from lakeflow_cdc.sources.protocol import TableSession, TableSource


@dataclass(frozen=True, kw_only=True)
class Projection:
    """The expected size and time of one table's full copy into one target."""

    table: str
    target: str
    sampled_rows: int
    rows: int  # the source's estimate
    bytes: int
    seconds: float


@dataclass(frozen=True, kw_only=True)
class SampleRun(Status):
    folder: str
    projections: tuple[Projection, ...]


def in_scratch(config: PipelineConfig, folder: Path) -> PipelineConfig:
    """Return a config that shares nothing with a real run: no lake, state, broker, cluster or server id."""
    sources = {name: source.for_sample() for name, source in config.sources.items()}
    sink = SinkConfig.model_construct(format=config.sink.format, path=str(folder))
    keys = {"sources": sources, "sink": sink, "state": None, "state_database": None, "kafka": KafkaConfig()}
    return config.with_keys(keys | {"spark": config.spark if config.spark.is_local else SparkConfig()})


def project(
    config: PipelineConfig, scratch: PipelineConfig, sampled: Mapping[str, TableSource], spark: SparkSource
) -> tuple[Projection, ...]:
    projections = []
    for route in Context.open(scratch, spark).control.route_states():
        source = sampled[route.table.source]
        with source.connect() as session:
            try:
                projections.append(_measured(config, session, Masker(config.hash_key, source.decode), route))
            except TableError:
                continue  # the status says why
    return tuple(projections)


def _measured(config: PipelineConfig, session: TableSession, masker: Masker, route: Route) -> Projection:
    """Read the sample again and time that, since starting Spark takes most of the sample run's own time."""
    table, rule = session.table(route.table.name), rule_of(config, route)
    assert rule
    names = [column.name for column in table.schema.columns]
    started = time.monotonic()
    empty = masker.masked(arrow_schema(table.schema.columns).empty_table(), rule.mask, names)
    fixed_bytes, count, size = _parquet_bytes(empty), 0, 0
    for rows in (block.rows for block in table.read(Chunk(0, None, None))):
        count, size = count + len(rows), size + _parquet_bytes(masker.masked(rows, rule.mask, names)) - fixed_bytes
    seconds = time.monotonic() - started
    total = max(session.size(route.table.name).rows, count)
    readers = 1 if table.schema.is_read_whole(route.table.name) else readers_of(config)
    scale, limit = total / max(count, 1), config.snapshot.max_rows_per_second
    return Projection(
        table=str(route.table),
        target=str(route.target),
        sampled_rows=count,
        rows=total,
        bytes=fixed_bytes + round(size * scale),
        seconds=max(seconds * scale / readers, total / limit if limit else 0),
    )


def _parquet_bytes(rows: pa.Table) -> int:
    pq.write_table(rows, sink := pa.MockOutputStream(), store_schema=False)
    return int(sink.size())
