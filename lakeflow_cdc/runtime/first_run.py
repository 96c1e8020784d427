"""A misspelt name under `exclude` or `hash` cannot be undone once values have left, so a first run looks for one."""

from collections.abc import Mapping

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.model.errors import ConfigError, TableError
from lakeflow_cdc.model.schema import TableSchema
from lakeflow_cdc.model.tables import SourceTable
from lakeflow_cdc.rules.fitness import unmatched
from lakeflow_cdc.rules.matching import matches
from lakeflow_cdc.sources.protocol import Source
from lakeflow_cdc.telemetry.logs import require_none_fatal
from lakeflow_cdc.topic.client import Topic


def require_hidden_columns(config: PipelineConfig, sources: Mapping[str, Source], topics: Mapping[str, Topic]) -> None:
    """Later runs do not, since a column that has been dropped must not keep a pipeline from starting."""
    rules = [
        rule for rule in config.rules if any(one.columns.exclude or one.columns.hash for one in (rule, *rule.target))
    ]
    if not rules or any(topic.positions().has_begun for topic in topics.values()):
        return
    schemas: dict[SourceTable, TableSchema | None] = {}
    for name, source in sources.items():
        with source.connect() as session:
            for table in (SourceTable(name, one) for one in session.tables()):
                try:
                    if any(matches(rule, table) for rule in rules):
                        schemas[table] = session.table(table.name).schema
                except TableError:
                    schemas[table] = None
    require_none_fatal(ConfigError, list(unmatched(rules, schemas, "warning")))
