"""The registry of table formats."""

from functools import partial

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.lake.delta.path import DeltaFolderLake
from lakeflow_cdc.lake.delta.table import DeltaCatalogLake
from lakeflow_cdc.lake.leftover_files import folder_at
from lakeflow_cdc.lake.protocol import Lake
from lakeflow_cdc.lake.sql.catalog import SparkCatalog
from lakeflow_cdc.model.text.spark_sql import SparkSource
from lakeflow_cdc.storage.folder import Folder


def open_lake(config: PipelineConfig, spark: SparkSource) -> Lake:
    """`spark` is called only for what cannot be done without it."""
    if config.sink.format == "iceberg":
        from lakeflow_cdc.lake.iceberg.lakes import open_iceberg  # pyiceberg is slow to import

        return open_iceberg(config, spark)
    if config.sink.path:
        return DeltaFolderLake(Folder.of(config, config.sink.path), spark, config.sink.spark_only)
    return DeltaCatalogLake(
        SparkCatalog(str(config.sink.catalog), config.sink.catalog_properties, spark), partial(folder_at, config)
    )
