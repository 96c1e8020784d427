"""The names of the control tables in a catalog."""

import hashlib
import re

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.model.text.spark_sql import quote


def table_name(pipeline: str, job: str) -> str:
    """Return a name that is unique to the pipeline, although a catalog ignores case and allows few characters."""
    simplified = re.sub(r"\W", "_", pipeline.lower())
    unique = (
        simplified if simplified == pipeline else f"{simplified}_{hashlib.sha256(pipeline.encode()).hexdigest()[:8]}"
    )
    return f"_cdc_{unique}_{job}"


def catalog_table(config: PipelineConfig, job: str) -> str | None:
    """Return the SQL name of the job's control table, or None if the table is in a folder."""
    if config.control_database is None:
        return None
    return ".".join(map(quote, (*config.control_database, table_name(config.first_name, job))))
