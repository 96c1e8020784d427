"""Names the topic of a consumer, and the topics that `tail` publishes to."""

import re
from collections.abc import Collection, Iterable

from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.topic.client import Topic
from lakeflow_cdc.topic.names import MAX_LENGTH, TopicNames, with_digest

Owner = tuple[str, TableName | None]  # a prefix and a table, or None for the prefix's DDL


def names_beside(topics: Collection[Topic], chosen: Iterable[str] = ()) -> TopicNames:
    """Return a chooser of names on the cluster of the pipeline's `topics`.

    The broker may not yet list those just `chosen`.
    """
    reserved = (name for topic in topics for name in (topic.name, topic.positions_name))
    return TopicNames({*next(iter(topics)).topic_names(), *chosen}, reserved)


def topics_of(owners: Iterable[Owner], names: TopicNames) -> dict[Owner, str]:
    return {
        (prefix, name): names.choose(_wanted(prefix, name), (prefix, name.database, name.table))
        if name
        else names.choose(prefix, (prefix,))
        for prefix, name in owners
    }


def _wanted(prefix: str, name: TableName) -> str:
    """Return the table's topic name.

    A name that Kafka cannot take gets a digest, so that two tables never share a topic.
    """
    wanted = f"{prefix}.{name.database}.{name.table}"
    allowed = re.sub(r"[^A-Za-z0-9_.-]", "_", wanted)
    if allowed == wanted and len(wanted) <= MAX_LENGTH and "." not in name.database + name.table:
        return wanted
    return with_digest(allowed, (name.database, name.table))
