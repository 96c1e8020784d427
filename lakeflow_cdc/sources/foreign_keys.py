"""The cascading foreign keys in the definitions that capture keeps."""

from lakeflow_cdc.model.log.cascades import ForeignKey
from lakeflow_cdc.sources.feed.source import FeedSource
from lakeflow_cdc.sources.mysql.binlog.schema_entries import SchemaEntry
from lakeflow_cdc.sources.protocol import Source


def foreign_keys_in(source: Source, definition: str) -> tuple[ForeignKey, ...]:
    """A feed tells none."""
    return () if isinstance(source, FeedSource) else SchemaEntry.decode(definition).table.foreign_keys
