"""The table formats, by the `format` that names them in the pipeline file."""

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.lake.delta.format import DeltaFormat
from lakeflow_cdc.lake.iceberg.format import IcebergFormat
from lakeflow_cdc.lake.protocol import Lake
from lakeflow_cdc.lake.table_format import TableFormat
from lakeflow_cdc.model.text.spark_sql import SparkSource

FORMATS: dict[str, TableFormat] = {"delta": DeltaFormat(), "iceberg": IcebergFormat()}


def format_of(config: PipelineConfig) -> TableFormat:
    return FORMATS[config.sink.format]


def open_lake(config: PipelineConfig, spark: SparkSource) -> Lake:
    return format_of(config).open(config, spark)


def needs_single_writer(config: PipelineConfig) -> bool:
    """Return whether the jobs must lock a table to write it, as the sink cannot order two drivers' commits."""
    return format_of(config).single_writer_warning(config) is not None
