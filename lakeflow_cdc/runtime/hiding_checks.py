"""Keeps a job from starting if a setting that hides data matches nothing.

Such a setting may have a misspelt name, and values that have left the source cannot be called back.
"""

from collections import defaultdict
from collections.abc import Mapping

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.model.errors import ConfigError
from lakeflow_cdc.model.names import SourceTable
from lakeflow_cdc.model.text.printable import lines
from lakeflow_cdc.rules.unmatched import exclusion_key, hiding_keys, matched_keys, misses, problems_of
from lakeflow_cdc.sources.protocol import ChangeSource
from lakeflow_cdc.telemetry.logs import raise_if_fatal
from lakeflow_cdc.topic.client import Topic
from lakeflow_cdc.topic.positions import Positions


def require_matched(config: PipelineConfig, sources: Mapping[str, ChangeSource], topics: Mapping[str, Topic]) -> None:
    """Check the hiding settings against the sources' catalogs.

    A match is remembered, since a table or a column that is dropped later must not keep a job from starting.
    """
    saved = _saved_positions(config, topics)
    if not (unconfirmed := _unconfirmed_keys(config, saved)):
        return
    catalog = _captured_columns(sources, saved)
    for name, source in sources.items():
        with source.connect() as session:
            for table, columns in session.catalog().items():
                catalog[SourceTable(name, table)].update(columns)
    unmatched = (miss for miss in misses(config, catalog) if miss.key in unconfirmed and miss.is_error)
    raise_if_fatal(ConfigError, problems_of(unmatched))
    next(iter(topics.values())).record_matched(unconfirmed & matched_keys(config, catalog))


def require_matched_in_topics(
    config: PipelineConfig, sources: Mapping[str, ChangeSource], topics: Mapping[str, Topic]
) -> None:
    """Check the hiding settings for an apply that runs alone, and so has no source to ask.

    Capture's stored definitions stand in for the catalog. They list only the tables that capture was including.
    """
    saved = _saved_positions(config, topics)
    selections = {
        name: positions.checkpoint.periods[-1].selection for name, positions in saved.items() if positions.checkpoint
    }
    checked_by_capture = {
        exclusion_key(name, glob) for name, selection in selections.items() for glob in selection.exclude
    }
    if not (unconfirmed := _unconfirmed_keys(config, saved) - checked_by_capture):
        return
    lists_all = all(
        name in selections and selections[name].include == source.selection.include for name, source in sources.items()
    )
    exclusions = {
        exclusion_key(name, glob) for name, source in config.sources.items() for glob in source.selection.exclude
    }
    problems = problems_of(
        miss
        for miss in misses(config, _captured_columns(sources, saved))
        if miss.key in unconfirmed and (miss.is_close or (miss.is_exact and lists_all and miss.key not in exclusions))
    )
    if problems:
        advice = "Apply knows only the tables and columns that capture has seen. If one is new, start capture first."
        raise ConfigError(lines(*problems, advice))


def _saved_positions(config: PipelineConfig, topics: Mapping[str, Topic]) -> dict[str, Positions]:
    return {name: topic.positions() for name, topic in topics.items()} if hiding_keys(config) else {}


def _unconfirmed_keys(config: PipelineConfig, saved: Mapping[str, Positions]) -> set[str]:
    """Return the keys of the hiding settings that have never matched."""
    return hiding_keys(config) - {key for positions in saved.values() for key in positions.matched}


def _captured_columns(
    sources: Mapping[str, ChangeSource], saved: Mapping[str, Positions]
) -> defaultdict[SourceTable, set[str]]:
    """Return the columns of each table that capture has stored."""
    catalog = defaultdict[SourceTable, set[str]](set)
    for name, positions in saved.items():
        for table, text in positions.definitions.items():
            catalog[SourceTable(name, table)].update(sources[name].declared_in(text).types)
        for masked_columns in positions.masked_columns:
            catalog[SourceTable(name, masked_columns.table)].update(
                masked_columns.columns, masked_columns.hidden.values()
            )
    return catalog
