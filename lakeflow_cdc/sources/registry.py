"""The registry of source types."""

from lakeflow_cdc.config.feeds import FeedConfig
from lakeflow_cdc.config.schema import SourceConfig
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.rules.table_rule import TableRule
from lakeflow_cdc.sources.feed.rejects import MayHide
from lakeflow_cdc.sources.feed.source import FeedSource
from lakeflow_cdc.sources.mysql.source import MySqlSource
from lakeflow_cdc.sources.protocol import Rules, Source


def _no_rule(_: TableName) -> TableRule:
    return TableRule()


def _in_doubt(_: TableName | None) -> bool:
    return True


def open_source(
    name: str, config: SourceConfig | FeedConfig, rules: Rules = _no_rule, may_hide: MayHide = _in_doubt
) -> Source:
    if isinstance(config, FeedConfig):
        return FeedSource(name, config, rules, may_hide)
    return MySqlSource(name, config, rules)
