"""The table formats, behind one protocol."""

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.lake.delta import DeltaLake
from lakeflow_cdc.lake.protocol import Lake


def open_lake(config: PipelineConfig) -> Lake:
    return DeltaLake(config.sink.path)
