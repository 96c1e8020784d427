"""The databases that a pipeline reads, behind one protocol."""

from lakeflow_cdc.config.schema import SourceConfig
from lakeflow_cdc.sources.mysql.source import MySqlSource
from lakeflow_cdc.sources.protocol import Source


def open_source(name: str, config: SourceConfig) -> Source:
    return MySqlSource(name, config)
