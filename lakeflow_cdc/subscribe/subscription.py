"""All that a consumer has yet to get: landed rows first if it asked for them, and then every source's changes."""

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
from lakeflow_cdc.subscribe.catalog import Catalog
from lakeflow_cdc.subscribe.change import Change, without_null_texts
from lakeflow_cdc.subscribe.decoding import Decoder
from lakeflow_cdc.subscribe.follower import Follower, Item
from lakeflow_cdc.subscribe.landed_rows import LandedRows
from lakeflow_cdc.subscribe.masking import Hidden
from lakeflow_cdc.topic.client import Topic
from lakeflow_cdc.topic.cluster import TIMEOUT_SECONDS
from lakeflow_cdc.topic.messages import Bookmark

Start = Literal["earliest", "latest", "snapshot"]


def table_globs(given: str | Sequence[str] | None, argument: str) -> tuple[str, ...]:
    try:
        return tuple(map(table_glob, [given] if isinstance(given, str) else given or ()))
    except ValueError as error:
        raise ConfigError(f"In `{argument}`, {error}.") from None


@dataclass(frozen=True)
class Subscription:
    sources: Mapping[str, ChangeSource]
    include: Selection | None
    start: Start
    landed: LandedRows

    @classmethod
    def of(
        cls,
        config: PipelineConfig,
        sources: Mapping[str, ChangeSource],
        spark: SparkSource,
        include: str | Sequence[str] | None,
        start: Start,
    ) -> "Subscription":
        if start not in get_args(Start):
            raise ConfigError(f"{start!r} is not a place to start. Use earliest, latest or snapshot.")
        globs = table_globs(include, "include")
        return cls(sources, Selection(globs) if globs else None, start, LandedRows(config, spark))

    def topic_name(self, consumer: str) -> str:
        config = self.landed.config
        try:
            return f"{config.kafka.topic_prefix}.{config.name}.consumer.{topic_part(consumer)}"
        except ValueError as error:
            raise ConfigError(f"{error}.") from None

    def first_bookmarks(self, topics: Mapping[str, Topic], saved: Mapping[str, Bookmark]) -> dict[str, Bookmark]:
        """A source that is added to the pipeline later begins as the first ones did."""
        found = {
            name: saved.get(name) or self._first(topic, self.decoder(name, topic)) for name, topic in topics.items()
        }
        if self.start == "snapshot" and not saved and not any(one.pinned for one in found.values()):
            raise LakeflowError("No table that `include` names has landed. Run the pipeline first, or correct it.")
        return found

    def decoder(self, name: str, topic: Topic) -> Decoder:
        source, config = self.sources[name], self.landed.config
        selections = (config.sources[name].selection, *filter(None, [self.include]))
        catalog, hidden = Catalog(source, topic.positions), Hidden(config, name, source.decode)

        def follows_cascades(table: TableName) -> bool:
            return reading_rule(config.rules, name, table).cascades

        return Decoder(name, selections, source.decode, catalog, hidden, follows_cascades)

    def _first(self, topic: Topic, decoder: Decoder) -> Bookmark:
        if self.start == "latest":
            return starts.latest(topic)
        position, pinned = self.landed.pin(decoder) if self.start == "snapshot" else (None, ())
        if position is None:
            return starts.earliest(topic)
        return starts.at_position(topic, position).model_copy(update={"pinned": pinned})


class Reading:
    """Sources take turns, and a transaction that has begun keeps the turn for as long as its changes come."""

    def __init__(
        self, subscription: Subscription, topics: Mapping[str, Topic], bookmarks: Mapping[str, Bookmark]
    ) -> None:
        self._landed, self.bookmarks = subscription.landed, dict(bookmarks)
        self._topics = topics
        self._followers: dict[str, Follower] = {}
        self._items = {
            name: self._of(subscription.decoder(name, topic), bookmarks[name]) for name, topic in topics.items()
        }
        self._turns = list(topics)
        self._before, self._taken = dict(bookmarks), list[tuple[str, Bookmark]]()  # of the last `take`

    @property
    def has_arrived(self) -> bool:
        return len(self._followers) == len(self._items) and all(one.has_arrived for one in self._followers.values())

    def take(self, most: int) -> list[Change]:
        """Fewer only if the topics hold no more now."""
        changes, quiet, heard = list[Change](), 0, time.monotonic()
        self._before, self._taken = dict(self.bookmarks), []
        while len(changes) < most and quiet < len(self._turns) and time.monotonic() < heard + TIMEOUT_SECONDS:
            name = self._turns[0]
            if item := next(self._items[name]):
                change, self.bookmarks[name] = item
                quiet, heard = 0, time.monotonic()
                if change:
                    changes.append(change)
                    self._taken.append((name, self.bookmarks[name]))
                if change and not change.ends_transaction:
                    continue
            else:
                quiet = quiet + 1 if self._followers[name].is_idle else 0
            self._turns.append(self._turns.pop(0))
        return changes

    def bookmarks_after(self, count: int) -> dict[str, Bookmark]:
        """Where it stood when the last `take` had that many changes."""
        return self._before | dict(self._taken[:count])

    def close(self) -> None:
        for items in self._items.values():
            items.close()

    def _of(self, decoder: Decoder, at: Bookmark) -> Generator[Item | None, None, None]:
        while at.pinned:
            pinned, columns = at.pinned[0], at.pinned[0].shape
            name = pinned.route.table.name
            assert at.since
            position = at.since.sortable
            known = Declared(tuple(columns.key_names), decoder.declared_now(name).types)
            for batch in self._landed.rows(pinned, at.rows) if decoder.wants(name) else ():
                texts = [one for one in batch.schema.names if one.startswith(TEXT_PREFIX)]
                fields = {
                    "_declared": known.completed(one for one in batch.schema if one.name not in texts),
                    "begins_transaction": True,
                    "ends_transaction": True,
                }
                for row in (without_null_texts(one, texts) for one in batch.to_pylist()):
                    at = at.model_copy(update={"rows": at.rows + 1})
                    yield decoder.change(name, "r", position, pinned.time, after=row, **fields), at
            at = at.model_copy(update={"pinned": at.pinned[1:], "rows": 0})
            yield None, at
        self._followers[decoder.source] = follower = Follower(self._topics[decoder.source], decoder, at)
        with closing(follower.items()) as items:
            yield from items
