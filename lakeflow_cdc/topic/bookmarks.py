"""Where a named consumer stands. Each has a compacted topic of its own, which never expires."""

from collections.abc import Iterable
from dataclasses import dataclass

from pydantic import TypeAdapter

from lakeflow_cdc.model.errors import FencedError
from lakeflow_cdc.model.stored import stored
from lakeflow_cdc.topic.client import COMPACTED, Topic
from lakeflow_cdc.topic.messages import Bookmarks, decode
from lakeflow_cdc.topic.transactions import TransactionalProducer

_TAIL = 100


@dataclass(frozen=True)
class Record:
    """A message for some other topic."""

    topic: str
    key: bytes | None
    value: bytes | None
    headers: tuple[tuple[str, bytes], ...] = ()


@stored("sole_source")
class Saved(Bookmarks):
    """All that a consumer's topic holds."""

    # The pipeline's only source when the consumer began, or "" if it had several. `tail` names its topics by that.
    sole_source: str | None = None


class BookmarkStore:
    def __init__(self, topic: Topic) -> None:
        """Fences every earlier holder of the name, and ends any transaction that one left open."""
        self._topic, self._made = topic, {topic.name}
        settings = {
            "partitioner": "murmur2_random",  # as Java's, so that a key stays where Debezium had it
            "compression.type": "lz4",
        }
        self._producer = TransactionalProducer(topic, topic.name, **settings)

    @staticmethod
    def create(topic: Topic) -> None:
        topic.create_missing({topic.name: COMPACTED})

    def read(self) -> Saved | None:
        topic, kept = self._topic, self._topic.offsets()
        value = topic.last_value(topic.name, max(kept.start, kept.stop - _TAIL)) or topic.last_value(topic.name)
        return decode(TypeAdapter(Saved), value, f"A message in {self._topic.name}") if value else None

    def save(self, bookmarks: Saved, records: Iterable[Record] = ()) -> None:
        """All or nothing."""
        records = list(records)
        if fresh := {record.topic for record in records} - self._made:
            self._topic.create_missing({name: {} for name in fresh}, partitions=-1)
            self._made |= fresh
        try:
            with self._producer.transaction() as deliveries:
                for one in [*records, Record(self._topic.name, b"bookmarks", bookmarks.encode())]:
                    deliveries.send(one.topic, one.value, one.key, headers=list(one.headers))
        except FencedError:
            raise FencedError(
                "Another process has taken over this consumer, and gets all that was not acknowledged."
            ) from None
