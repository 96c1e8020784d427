"""Reads a feed's topics, and gives each one's messages in the order of its database's log.

Kafka keeps the order within a partition, and so for each key. A truncate, a change of a key and a change of columns
also need the order across partitions. So a message waits until each of the others has one, or stays empty.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from fnmatch import fnmatchcase
from itertools import chain, takewhile, zip_longest
from operator import itemgetter
from typing import Any, NoReturn

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, TopicPartition

from lakeflow_cdc.model.errors import TransientError
from lakeflow_cdc.sources.feed import tie_break
from lakeflow_cdc.sources.feed.message import BadMessageError, Incoming, Tombstone
from lakeflow_cdc.telemetry.logs import log
from lakeflow_cdc.topic.client import TIMEOUT_SECONDS

SETTLE_SECONDS = 1.0
_TWIN_PATIENCE = timedelta(minutes=10)
_MOST_WAITING, _MOST_BYTES_WAITING = 20_000, 16 << 20  # in one partition
Parse = Callable[[bytes | None, bytes | None, Mapping[str, Any]], Incoming | Tombstone | None]


@dataclass(frozen=True)
class Entry:
    message: Message
    content: Incoming | Tombstone | BadMessageError | None
    arrived: float
    moves_rows: bool

    @property
    def topic(self) -> str:
        return self.message.topic() or ""

    @property
    def partition(self) -> int:
        return self.message.partition() or 0

    @property
    def offset(self) -> int:
        return self.message.offset() or 0

    @property
    def time(self) -> datetime:
        return datetime.fromtimestamp(min(max(self.message.timestamp()[1] / 1000, 0), time.time()), UTC)

    @property
    def where(self) -> str:
        return f"topic {self.topic}, partition {self.partition}, offset {self.offset}"

    @property
    def half(self) -> bool | None:
        """Whether it is the second half of a key change. None if it is neither."""
        content = self.content
        if isinstance(content, Incoming) and (content.old_key is not None or content.has_new_key):
            return content.old_key is not None
        return None

    @property
    def place(self) -> tuple[int, ...]:
        """One that tells none goes first."""
        return self.content.stamp.place if isinstance(self.content, Incoming) and self.content.stamp else ()


@dataclass
class _Partition:
    next: int  # the offset after the last message that was given
    end: int  # as it was when the partition was found
    waiting: deque[Entry] = field(default_factory=deque)
    bytes: int = 0
    moves: int = 0  # how many of those that wait change a key
    is_at_end: bool = False
    is_paused: bool = False
    last_offset: int = 0  # where it was last seen to end
    time: datetime | None = None  # of the last message that was given

    @property
    def is_drained(self) -> bool:
        return self.is_at_end and not self.waiting


def matching(consumer: Consumer, globs: tuple[str, ...], is_ours: Callable[[str], bool]) -> dict[str, list[int]]:
    found = consumer.list_topics(timeout=TIMEOUT_SECONDS).topics
    names = (name for name in found if any(fnmatchcase(name, glob) for glob in globs))
    return {name: sorted(found[name].partitions) for name in sorted(names) if name in globs or not is_ours(name)}


class Partitions:
    def __init__(self, consumer: Consumer, parse: Parse) -> None:
        self._consumer, self._parse = consumer, parse
        self._topics: dict[str, dict[int, _Partition]] = {}
        self._heard = time.monotonic()
        self._halves: deque[tuple[str, tuple[int, ...], bool]] = deque(maxlen=1000)  # the last that were given
        self._blocked: set[str] = set()  # topics that wait for a twin
        self.counts: Callable[[Entry], bool] = lambda _: True  # whether it is to land, and so worth waiting for

    def __contains__(self, partition: tuple[str, int]) -> bool:
        return partition[1] in self._topics.get(partition[0], ())

    def kept(self, topic: str, number: int) -> range:
        return range(*self._consumer.get_watermark_offsets(TopicPartition(topic, number), timeout=TIMEOUT_SECONDS))

    def add(self, topic: str, number: int, offset: int, end: int) -> None:
        self._topics.setdefault(topic, {})[number] = _Partition(offset, end)
        self._consumer.incremental_assign([TopicPartition(topic, number, offset)])

    def drop(self, topic: str) -> None:
        if own := self._topics.pop(topic, None):
            self._consumer.incremental_unassign([TopicPartition(topic, number) for number in own])

    @property
    def complete_through(self) -> datetime | None:
        """By the clock of the feed's Kafka, which tells nothing of how far its connector is behind."""
        behind = [one for own in self._topics.values() for one in own.values() if not one.is_drained]
        times = [one.waiting[0].time if one.waiting else one.time for one in behind]
        return None if None in times else min(filter(None, times), default=datetime.now(UTC))

    def offsets(self) -> Iterator[tuple[str, int, int]]:
        """Each topic and partition, and the offset before which it has given all."""
        for topic, own in self._topics.items():
            for number, one in own.items():
                yield topic, number, max(one.next, one.last_offset * one.is_drained)

    @property
    def have_arrived(self) -> bool:
        """At the ends that they had when they were found."""
        flowing = (own for topic, own in self._topics.items() if topic not in self._blocked)
        return all(one.is_drained or one.next >= one.end for own in flowing for one in own.values())

    def entries(self) -> Iterator[Entry]:
        """Those that can be given after one more look at Kafka."""
        self._fetch()
        for topic, own in list(self._topics.items()):
            while topic in self._topics and (entry := self._next_of(topic)):
                one = own[entry.partition]
                one.waiting.popleft()
                one.next, one.bytes = entry.offset + 1, one.bytes - len(entry.message)
                one.time, one.moves = entry.time, one.moves - entry.moves_rows
                yield entry
            for number, one in own.items() if topic in self._topics else ():
                is_full = len(one.waiting) > _MOST_WAITING or one.bytes > _MOST_BYTES_WAITING
                if is_full != one.is_paused:
                    (self._consumer.pause if is_full else self._consumer.resume)([TopicPartition(topic, number)])
                    one.is_paused = is_full

    def _next_of(self, topic: str) -> Entry | None:
        partitions = self._topics[topic]
        self._blocked.discard(topic)
        heads = [one.waiting[0] for one in partitions.values() if one.waiting]
        if not heads or not all(one.waiting or one.is_at_end for one in partitions.values()):
            return None
        least = min(head.place for head in heads)
        tied = [head for head in heads if head.place == least]
        if len(heads) < len(partitions) and time.monotonic() < min(head.arrived for head in tied) + SETTLE_SECONDS:
            return None
        first = _first_of_tied(tied, partitions) if least and len(tied) > 1 else tied[0]
        if first.half is not None:
            if self._lacks_twin(first, partitions):
                self._blocked |= {topic} if time.monotonic() > first.arrived + SETTLE_SECONDS else set()
                return None
            self._halves.append((topic, first.place, first.half))
        return first

    def _lacks_twin(self, entry: Entry, partitions: Mapping[int, _Partition]) -> bool:
        """A connector that crashes may have sent only one half of a key change. It sends both when it is back."""
        if (
            datetime.now(UTC) > entry.time + _TWIN_PATIENCE
            or (entry.topic, entry.place, not entry.half) in self._halves
        ):
            return False
        # Heads first, where it mostly is.
        queued = filter(None, chain.from_iterable(zip_longest(*(one.waiting for one in partitions.values()))))
        return self.counts(entry) and not any(
            one.half == (not entry.half) and one.place == entry.place for one in queued
        )

    def _fetch(self) -> None:
        messages, now = self._consumer.consume(1000, 0.05), time.monotonic()
        for message in messages:
            one = self._topics.get(message.topic() or "", {}).get(message.partition() or 0)
            if (error := message.error()) and error.code() != KafkaError._PARTITION_EOF:
                raise KafkaException(error)
            if one:
                one.is_at_end = bool(error)
                one.last_offset = (message.offset() or 0) if error else one.last_offset
            if one and not error:
                content = self._content(message)
                moves = isinstance(content, Incoming) and tie_break.moves_rows(content)
                one.waiting.append(Entry(message, content, now, moves))
                one.moves += moves
                one.bytes += len(message)
        if messages or all(one.is_at_end or one.is_paused for own in self._topics.values() for one in own.values()):
            self._heard = now
        elif now > self._heard + TIMEOUT_SECONDS:
            raise TransientError("The feed's Kafka has stopped answering.")

    def _content(self, message: Message) -> Incoming | Tombstone | BadMessageError | None:
        try:
            return self._parse(message.key(), message.value(), dict(message.headers() or ()))
        except BadMessageError as error:
            return error


def _first_of_tied(heads: list[Entry], partitions: Mapping[int, _Partition]) -> Entry:
    def contents(entries: Iterable[Entry]) -> list[Incoming]:
        return [entry.content for entry in entries if isinstance(entry.content, Incoming)]

    if not any(partitions[head.partition].moves for head in heads):
        return min(zip(map(tie_break.rank, contents(heads)), heads, strict=True), key=itemgetter(0))[1]
    place = heads[0].place
    runs = [contents(takewhile(lambda one: one.place == place, partitions[head.partition].waiting)) for head in heads]
    first, is_doubtful = tie_break.first_of(runs)
    if first is None:
        return replace(heads[0], content=replace(runs[0][0], columns=_refuse))
    if is_doubtful:
        log.warning("Near %s a row is inserted and changes its key at once. That order is taken", heads[first].where)
    return heads[first]


def _refuse() -> NoReturn:
    raise BadMessageError("Its changes of keys cannot be put in order with another partition's. Give its topic one.")
