"""What a package under `lake` registers: all that the rest of the product needs to know about a table format."""

from abc import ABC, abstractmethod
from typing import ClassVar

from lakeflow_cdc.config.schema import PipelineConfig, SinkConfig
from lakeflow_cdc.lake.adoption.adopter import Adopter
from lakeflow_cdc.lake.protocol import Lake, LakeTable
from lakeflow_cdc.lake.signatures import Signatures
from lakeflow_cdc.model.problems import Problem
from lakeflow_cdc.model.text.spark_sql import SparkSource


class TableFormat(ABC):
    """A table format's entry in the registry."""

    spark_extension: ClassVar[str]  # the class for `spark.sql.extensions`
    # Regexes for the text of Spark's errors.
    conflict_errors: ClassVar[str]  # another commit came first, or the commit's outcome is unknown
    damage_errors: ClassVar[str]  # someone has changed the table, or has removed its files
    # Whether every commit makes the metadata larger, so that old snapshots must be thinned before they expire.
    needs_thinning: ClassVar[bool] = False

    @abstractmethod
    def check_sink(self, sink: SinkConfig) -> None:
        """Raise ValueError, with the remedy, if the format cannot serve that sink."""

    @abstractmethod
    def open(self, config: PipelineConfig, spark: SparkSource) -> Lake:
        """Open the sink. `spark` is called only for work that cannot be done without Spark."""

    @abstractmethod
    def signatures(self, lake: Lake) -> Signatures:
        """Return the means to sign commits with a job's fencing token, and to find such commits."""

    @abstractmethod
    def adopter(self, table: LakeTable) -> Adopter:
        """Return the means to ready one of the lake's tables that another tool has loaded."""

    @abstractmethod
    def jar_sets(self, config: PipelineConfig) -> set[str]:
        """Return the sets in `local/jars.json` that an embedded Spark needs for the sink, beyond the basic one.

        One set must have the format's name in `FORMATS`, or that Spark does not load `spark_extension`. Only Delta's
        extension is always loaded.
        """

    def single_writer_warning(self, config: PipelineConfig) -> Problem | None:
        """Return a warning if two Spark drivers that write one table at a time could lose a commit."""
        return None
