"""Makes a broker drop a topic's messages early. The broker removes only whole segments, and never the last one."""

from collections.abc import Mapping

from confluent_kafka import TopicPartition
from confluent_kafka.admin import AdminClient, AlterConfigOpType, ConfigEntry, ConfigResource, ResourceType
from pydantic import TypeAdapter

from lakeflow_cdc.topic.client import Topic
from lakeflow_cdc.topic.messages import Bookmarks, decode
from lakeflow_cdc.topic.transactions import TransactionalProducer


def topic_names(topic: Topic) -> list[str]:
    """Return the names of the cluster's topics, except Kafka's internal ones."""
    return sorted(name for name in topic.topic_names() if not name.startswith("__"))


def configure(topic: Topic, settings: Mapping[str, int]) -> None:
    operation, admin = AlterConfigOpType.SET, AdminClient(topic.settings)
    entries = [ConfigEntry(key, str(value), incremental_operation=operation) for key, value in settings.items()]
    resource = ConfigResource(ResourceType.TOPIC, topic.name, incremental_configs=entries)
    with topic.errors():
        admin.incremental_alter_configs([resource])[resource].result()


def append_aborted(topic: Topic) -> None:
    """Write a message and abort it. A segment ends only at a write, and every reader skips an aborted message."""
    with TransactionalProducer(topic, f"{topic.name}.erase").transaction(abort=True) as deliveries:
        deliveries.send(topic.name, b"", None, partition=0)


def drop_before(topic: Topic, offset: int) -> None:
    admin = AdminClient(topic.settings)
    with topic.errors():
        for deletion in admin.delete_records([TopicPartition(topic.name, 0, offset)]).values():
            deletion.result()


def bookmarks_in(topic: Topic, name: str) -> Bookmarks | None:
    """Return the bookmarks in the consumer's topic of that name. Unlike `BookmarkStore`, this fences nobody."""
    value = topic.last_value(name)
    return decode(TypeAdapter(Bookmarks), value, f"A message in {name}") if value else None
