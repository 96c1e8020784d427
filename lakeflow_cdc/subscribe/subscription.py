"""What a consumer has yet to receive: landed rows first if it asked for them, and then every source's changes."""

import time
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Literal, get_args

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.config.values import table_glob, topic_part
from lakeflow_cdc.model.errors import ConfigError, LakeflowError
from lakeflow_cdc.model.names import Selection, TableName
from lakeflow_cdc.model.schema.source_types import Declared
from lakeflow_cdc.model.schema.table import TEXT_PREFIX
from lakeflow_cdc.model.text.spark_sql import SparkSource
from lakeflow_cdc.rules.matching import reading_rule
from lakeflow_cdc.sources.protocol import ChangeSource
from lakeflow_cdc.subscribe import starts
from lakeflow_cdc.subscribe.catalog import StoredCatalog
from lakeflow_cdc.subscribe.change import Change, without_null_texts
from lakeflow_cdc.subscribe.decoding import ChangeDecoder
from lakeflow_cdc.subscribe.follower import Follower, Item
from lakeflow_cdc.subscribe.landed_rows import LandedRows
from lakeflow_cdc.subscribe.masking import SubscriberMasks
from lakeflow_cdc.topic.client import Topic
from lakeflow_cdc.topic.cluster import TIMEOUT_SECONDS
from lakeflow_cdc.topic.messages import Bookmark

ConsumerStart = Literal["earliest", "latest", "snapshot"]


def table_globs(given: str | Sequence[str] | None, argument: str) -> tuple[str, ...]:
    try:
        return tuple(map(table_glob, [given] if isinstance(given, str) else given or ()))
    except ValueError as error:
        raise ConfigError(f"In `{argument}`, {error}.") from None


@dataclass(frozen=True)
class Subscription:
    """What a consumer has asked for: which tables, and from where."""

    sources: Mapping[str, ChangeSource]
    include: Selection | None
    start: ConsumerStart
    landed: LandedRows

    @classmethod
    def of(
        cls,
        config: PipelineConfig,
        sources: Mapping[str, ChangeSource],
        spark: SparkSource,
        include: str | Sequence[str] | None,
        start: ConsumerStart,
    ) -> "Subscription":
        if start not in get_args(ConsumerStart):
            raise ConfigError(f"{start!r} is not a place to start. Use earliest, latest or snapshot.")
        globs = table_globs(include, "include")
        return cls(sources, Selection(globs) if globs else None, start, LandedRows(config, spark))

    def topic_name(self, consumer: str) -> str:
        config = self.landed.config
        try:
            return f"{config.kafka.topic_prefix}.{config.first_name}.consumer.{topic_part(consumer)}"
        except ValueError as error:
            raise ConfigError(f"{error}.") from None

    def first_bookmarks(self, topics: Mapping[str, Topic], saved: Mapping[str, Bookmark]) -> dict[str, Bookmark]:
        """Return the bookmark to begin at for each source. A source that was added later begins at `start` too."""
        bookmarks = {
            name: saved.get(name) or self._first(topic, self.decoder(name, topic)) for name, topic in topics.items()
        }
        if self.start == "snapshot" and not saved and not any(bookmark.pinned for bookmark in bookmarks.values()):
            raise LakeflowError("No table that `include` names has landed. Run the pipeline first, or correct it.")
        return bookmarks

    def decoder(self, name: str, topic: Topic) -> ChangeDecoder:
        source, config = self.sources[name], self.landed.config
        selections = (config.sources[name].selection, *filter(None, [self.include]))
        catalog, hidden = StoredCatalog(source, topic.positions), SubscriberMasks(config, name, source.decode)

        def follows_cascades(table: TableName) -> bool:
            return reading_rule(config.rules, name, table).cascades

        return ChangeDecoder(name, selections, source.decode, catalog, hidden, follows_cascades, source.dialect)

    def _first(self, topic: Topic, decoder: ChangeDecoder) -> Bookmark:
        if self.start == "latest":
            return starts.latest(topic)
        position, pinned = self.landed.pin(decoder) if self.start == "snapshot" else (None, ())
        if position is None:
            return starts.earliest(topic)
        return starts.at_position(topic, position).model_copy(update={"pinned": pinned})


class SubscriptionReader:
    """Reads the sources in round robin.

    It stays with a source for as long as the changes of one transaction keep coming.
    """

    def __init__(
        self, subscription: Subscription, topics: Mapping[str, Topic], bookmarks: Mapping[str, Bookmark]
    ) -> None:
        self._landed, self.bookmarks = subscription.landed, dict(bookmarks)
        self._topics = topics
        self._followers: dict[str, Follower] = {}
        self._items = {
            name: self._items_of(subscription.decoder(name, topic), bookmarks[name]) for name, topic in topics.items()
        }
        self._round_robin = list(topics)
        self._before, self._taken = dict(bookmarks), list[tuple[str, Bookmark]]()  # of the last `take`

    @property
    def has_arrived(self) -> bool:
        return len(self._followers) == len(self._items) and all(
            follower.has_arrived for follower in self._followers.values()
        )

    def take(self, max_changes: int) -> list[Change]:
        """Return `max_changes` changes, or fewer if the topics have no more at present."""
        changes, idle_sources, last_item_at = list[Change](), 0, time.monotonic()
        self._before, self._taken = dict(self.bookmarks), []
        while (
            len(changes) < max_changes
            and idle_sources < len(self._round_robin)
            and time.monotonic() < last_item_at + TIMEOUT_SECONDS
        ):
            name = self._round_robin[0]
            if item := next(self._items[name]):
                change, self.bookmarks[name] = item
                idle_sources, last_item_at = 0, time.monotonic()
                if change:
                    changes.append(change)
                    self._taken.append((name, self.bookmarks[name]))
                if change and not change.ends_transaction:
                    continue
            else:
                idle_sources = idle_sources + 1 if self._followers[name].is_idle else 0
            self._round_robin.append(self._round_robin.pop(0))
        return changes

    def bookmarks_after(self, count: int) -> dict[str, Bookmark]:
        """Return the bookmarks after the first `count` changes of the last `take`."""
        return self._before | dict(self._taken[:count])

    def close(self) -> None:
        for items in self._items.values():
            items.close()

    def _items_of(self, decoder: ChangeDecoder, at: Bookmark) -> Generator[Item | None, None, None]:
        """Yield one source's items: the rows of its pinned versions, and then its changes."""
        while at.pinned:
            pinned, columns = at.pinned[0], at.pinned[0].shape
            name = pinned.route.table.name
            assert at.since
            position = at.since.sortable
            declared = Declared(tuple(columns.key_names), decoder.declared_now(name).types)
            for batch in self._landed.rows(pinned, at.rows) if decoder.wants(name) else ():
                texts = [column for column in batch.schema.names if column.startswith(TEXT_PREFIX)]
                fields = {
                    "_declared": declared.completed(
                        (field for field in batch.schema if field.name not in texts), decoder.dialect
                    ),
                    "begins_transaction": True,
                    "ends_transaction": True,
                }
                for row in (without_null_texts(values, texts) for values in batch.to_pylist()):
                    at = at.model_copy(update={"rows": at.rows + 1})
                    yield decoder.change(name, "r", position, pinned.time, after=row, **fields), at
            at = at.model_copy(update={"pinned": at.pinned[1:], "rows": 0})
            yield None, at
        self._followers[decoder.source] = follower = Follower(self._topics[decoder.source], decoder, at)
        with closing(follower.items()) as items:
            yield from items
