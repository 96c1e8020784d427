"""A misspelt name in what is to hide data cannot be undone once values have left, so no job starts with one."""

from collections import defaultdict
from collections.abc import Mapping

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.model.errors import ConfigError
from lakeflow_cdc.model.names import SourceTable
from lakeflow_cdc.model.text.printable import lines
from lakeflow_cdc.rules.unmatched import exclusion_key, hiding_keys, matched_keys, misses, problems_of
from lakeflow_cdc.sources.protocol import ChangeSource
from lakeflow_cdc.telemetry.logs import require_none_fatal
from lakeflow_cdc.topic.client import Topic
from lakeflow_cdc.topic.positions import Positions


def require_matched(config: PipelineConfig, sources: Mapping[str, ChangeSource], topics: Mapping[str, Topic]) -> None:
    """A match is remembered, since a table or a column that has been dropped must not keep a job from starting."""
    saved = _saved(config, topics)
    if not (open_keys := _open_keys(config, saved)):
        return
    catalog = _captured(sources, saved)
    for name, source in sources.items():
        with source.connect() as session:
            for table, columns in session.catalog().items():
                catalog[SourceTable(name, table)].update(columns)
    unmatched = (miss for miss in misses(config, catalog) if miss.key in open_keys and miss.is_error)
    require_none_fatal(ConfigError, problems_of(unmatched))
    next(iter(topics.values())).record_matched(open_keys & matched_keys(config, catalog))


def require_matched_in_topics(
    config: PipelineConfig, sources: Mapping[str, ChangeSource], topics: Mapping[str, Topic]
) -> None:
    """For apply alone, which has no source to ask. Capture's definitions list the tables that it was including."""
    saved = _saved(config, topics)
    periods = {
        name: positions.checkpoint.periods[-1].selection for name, positions in saved.items() if positions.checkpoint
    }
    vetted = {exclusion_key(name, glob) for name, selection in periods.items() for glob in selection.exclude}
    if not (open_keys := _open_keys(config, saved) - vetted):
        return
    lists_all = all(
        name in periods and periods[name].include == source.selection.include for name, source in sources.items()
    )
    unlisted = {
        exclusion_key(name, glob) for name, source in config.sources.items() for glob in source.selection.exclude
    }
    problems = problems_of(
        miss
        for miss in misses(config, _captured(sources, saved))
        if miss.key in open_keys and (miss.is_close or (miss.is_exact and lists_all and miss.key not in unlisted))
    )
    if problems:
        advice = "Apply knows only the tables and columns that capture has seen. If one is new, start capture first."
        raise ConfigError(lines(*problems, advice))


def _saved(config: PipelineConfig, topics: Mapping[str, Topic]) -> dict[str, Positions]:
    return {name: topic.positions() for name, topic in topics.items()} if hiding_keys(config) else {}


def _open_keys(config: PipelineConfig, saved: Mapping[str, Positions]) -> set[str]:
    return hiding_keys(config) - {key for positions in saved.values() for key in positions.matched}


def _captured(
    sources: Mapping[str, ChangeSource], saved: Mapping[str, Positions]
) -> defaultdict[SourceTable, set[str]]:
    catalog = defaultdict[SourceTable, set[str]](set)
    for name, positions in saved.items():
        for table, text in positions.definitions.items():
            catalog[SourceTable(name, table)].update(sources[name].declared_in(text).types)
        for masked_columns in positions.masked_columns:
            catalog[SourceTable(name, masked_columns.table)].update(
                masked_columns.columns, masked_columns.hidden.values()
            )
    return catalog
