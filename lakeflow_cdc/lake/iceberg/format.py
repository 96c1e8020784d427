"""Iceberg's entry in the registry of formats. Its package is imported late, so that a Delta pipeline never loads it."""

from lakeflow_cdc.config.schema import PipelineConfig, SinkConfig
from lakeflow_cdc.config.values import S3_SCHEME
from lakeflow_cdc.lake.adoption.adopter import Adopter
from lakeflow_cdc.lake.protocol import Lake, LakeTable
from lakeflow_cdc.lake.signatures import Signatures
from lakeflow_cdc.lake.table_format import TableFormat
from lakeflow_cdc.model.text.spark_sql import SparkSource


class IcebergFormat(TableFormat):
    spark_extension = "org.apache.iceberg.spark.extensions.IcebergSparkSessionExtensions"
    conflict_errors = r"iceberg\.exceptions\.(Validation|Commit\w+)Exception"
    damage_errors = r"iceberg\.exceptions\.NotFoundException|Cannot find snapshot with ID"
    needs_thinning = True

    def check_sink(self, sink: SinkConfig) -> None:
        if str(sink.path).startswith(S3_SCHEME):
            raise ValueError("Iceberg cannot commit safely on S3 by itself. Give a `catalog`, with its warehouse there")

    def open(self, config: PipelineConfig, spark: SparkSource) -> Lake:
        from lakeflow_cdc.lake.iceberg.lakes import open_iceberg

        return open_iceberg(config, spark)

    def signatures(self, lake: Lake) -> Signatures:
        from lakeflow_cdc.lake.iceberg.signatures import IcebergSignatures

        return IcebergSignatures(lake)

    def adopter(self, table: LakeTable) -> Adopter:
        from lakeflow_cdc.lake.iceberg.adopter import IcebergAdopter
        from lakeflow_cdc.lake.iceberg.opened import OpenedTable

        assert isinstance(table, OpenedTable)
        return IcebergAdopter(table)

    def jar_sets(self, config: PipelineConfig) -> set[str]:
        catalog = config.sink.catalog_properties
        # Iceberg's S3 client needs a newer AWS SDK than S3A's. By its name, that set comes first on the class path.
        has_s3_client = catalog.get("type") in ("rest", "glue") or "S3FileIO" in catalog.get("io-impl", "")
        return {"iceberg", "iceberg-s3"} if has_s3_client else {"iceberg"}
