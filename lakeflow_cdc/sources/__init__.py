"""The databases that a pipeline reads, behind one protocol."""

from lakeflow_cdc.config.schema import SourceConfig
from lakeflow_cdc.model.rules import TableRule
from lakeflow_cdc.model.tables import TableName
from lakeflow_cdc.sources.mysql.source import MySqlSource
from lakeflow_cdc.sources.protocol import Rules, Source


def _no_rule(_: TableName) -> TableRule:
    return TableRule()


def open_source(name: str, config: SourceConfig, rules: Rules = _no_rule) -> Source:
    return MySqlSource(name, config, rules)
