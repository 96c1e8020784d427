"""A named, durable consumer of a pipeline's changes."""

import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass, replace
from itertools import count
from math import inf
from threading import Event, RLock
from typing import Self

from lakeflow_cdc.model.errors import ConfigError, LakeflowError
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.subscribe.change import Change
from lakeflow_cdc.subscribe.subscription import Reading, Subscription
from lakeflow_cdc.subscribe.topics import names_beside
from lakeflow_cdc.telemetry.logs import log
from lakeflow_cdc.telemetry.outages import Retries
from lakeflow_cdc.topic.bookmarks import BookmarkStore, Record, Saved
from lakeflow_cdc.topic.client import Topic
from lakeflow_cdc.topic.election import Election
from lakeflow_cdc.topic.messages import Bookmark

NO_BATCH = -1
# A consumer whose tables are quiet must still move on, or it would seem to fall behind.
IDLE_SAVE_SECONDS = 30.0
_STANDBY_SECONDS = 0.1
Services = Callable[[], AbstractContextManager[tuple[Mapping[str, Topic], Event]]]  # the topics, and what stops it


@dataclass(frozen=True)
class Batch:
    id: int  # -1 if it is empty
    changes: tuple[Change, ...] = ()

    def __len__(self) -> int:
        return len(self.changes)

    def __iter__(self) -> Iterator[Change]:
        return iter(self.changes)


class Consumer:
    """Made by `Pipeline.changes`. Whatever was not acknowledged comes again, and nothing that was."""

    def __init__(self, name: str | None, subscription: Subscription, services: Services, restart: bool) -> None:
        """With no name, nothing is kept."""
        self._name = None if name is None else subscription.topic_name(name)
        self._subscription, self._services, self._restart = subscription, services, restart
        self._stack: ExitStack | None = None
        self._lock, self._ids = RLock(), count(1)
        self._election: Election | None = None
        self._store: BookmarkStore | None = None
        self._reading: Reading | None = None
        self._term: int | None = None
        self._saved: dict[str, Bookmark] = {}
        self._out: deque[tuple[int, dict[str, Bookmark]]] = deque()
        self._saved_at, self._sole_source = 0.0, ""

    def __enter__(self) -> Self:
        with self._lock, ExitStack() as stack:
            if self._stack:
                return self
            self._topics, self._stop = stack.enter_context(self._services())
            if self._name:
                any_topic = next(iter(self._topics.values()))
                name = names_beside(self._topics.values()).choose(self._name, [self._name])
                self._own = replace(any_topic, name=name)
                BookmarkStore.create(self._own)
                self._election = stack.enter_context(closing(Election(self._own)))
            stack.callback(self._let_go)
            if not self._lead():
                log.info("Standing by for %s", self._name)
                self._restart = False  # by the time of its turn, that would undo the other's work
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Batches that are still out go to whoever has the name next."""
        with self._lock:
            stack, self._stack = self._stack, None
            if stack:
                stack.close()

    @property
    def is_standby(self) -> bool:
        return bool(self._election and self._election.term is None)

    def get(self, batch_size: int = 1000, timeout: float | None = None) -> Batch:
        """The next changes, after any that are out. Waits `timeout` seconds for a first one, or else for ever."""
        if batch_size < 1:
            raise ConfigError("A batch needs room for at least one change. Give a `batch_size` such as 1000.")
        deadline = time.monotonic() + (inf if timeout is None else timeout)
        while True:
            with self._lock:
                if not self._stack:
                    raise LakeflowError("The consumer is not open. Use it in a `with` block.")
                if (leads := self._lead()) and (batch := self._take(batch_size)):
                    return batch
            if time.monotonic() >= deadline or self._stop.wait(0.001 if leads else _STANDBY_SECONDS):
                return Batch(NO_BATCH)

    def ack(self, batch_id: int) -> None:
        """The batch is done with, for good. It must be the oldest that is out."""
        self._commit(batch_id, ())

    def rollback(self) -> None:
        """All batches that are out will come again."""
        with self._lock:
            self._out.clear()
            if self._reading:
                self._reading.close()
            self._reading = None

    def __iter__(self) -> Iterator[Change]:
        """Until `Pipeline.stop`. A batch is acknowledged when the loop has got through it and asks for more."""
        self.rollback()
        while self._stack and not self._stop.is_set():
            batch = self.get()
            yield from batch.changes
            self.ack(batch.id)

    def _take(self, most: int) -> Batch:
        reading = self._reading = self._reading or Reading(self._subscription, self._topics, self._saved)
        try:
            changes = reading.take(most)
        except BaseException:
            # What was read for this batch is read again. Those that are out stay valid.
            reading.close()
            self._reading = Reading(self._subscription, self._topics, self._out[-1][1] if self._out else self._saved)
            raise
        if changes:
            self._out.append((next(self._ids), dict(reading.bookmarks)))
            return Batch(self._out[-1][0], tuple(changes))
        if not self._out and reading.bookmarks != self._saved and time.monotonic() > self._saved_at + IDLE_SAVE_SECONDS:
            self._save(dict(reading.bookmarks), ())
        return Batch(NO_BATCH)

    def _commit(self, batch_id: int, records: Iterable[Record]) -> None:
        with self._lock:
            if batch_id == NO_BATCH:
                return
            if batch_id not in (one for one, _ in self._out):
                raise LakeflowError(
                    f"Batch {batch_id} is not out: it was acknowledged or rolled back, or another process took over. "
                    "Go on with `get`."
                )
            if batch_id != self._out[0][0]:
                raise LakeflowError(f"Batch {self._out[0][0]} is still out. Acknowledge it before batch {batch_id}.")
            self._save(self._out[0][1], records)
            self._out.popleft()

    def _save(self, bookmarks: dict[str, Bookmark], records: Iterable[Record]) -> None:
        try:
            if self._store:
                self._store.save(Saved(sources=bookmarks, sole_source=self._sole_source), records)
        except BaseException:
            self._let_go()  # only a new writer can tell whether it was committed
            raise
        self._saved, self._saved_at = bookmarks, time.monotonic()

    def _lead(self) -> bool:
        """Whether it is this process's turn. When that has just come, it finds where the last one stopped."""
        term = self._election.term if self._election else 0
        if term is not None and term != self._term:
            self._let_go()
            self._store = BookmarkStore(self._own) if self._election else None
            stored = self._store.read() if self._store else None
            self._saved = stored.sources if stored and not self._restart else {}
            self._sole_source = _sole_source(stored, self._topics.keys())
            if (bookmarks := self._subscription.first_bookmarks(self._topics, self._saved)) != self._saved:
                self._save(bookmarks, ())
            self._term, self._restart = term, False
        return term is not None

    def _let_go(self) -> None:
        self.rollback()
        self._term, self._store = None, None


def _sole_source(stored: Saved | None, sources: Collection[str]) -> str:
    began_with = stored.sources.keys() if stored else sources
    sole = next(iter(began_with)) if len(began_with) == 1 else ""
    if stored and stored.sole_source is not None:
        sole = stored.sole_source
    return next(iter(sources)) if sole and len(sources) == 1 else sole  # it may have been renamed


def prefix_of(consumer: Consumer, prefix: str, source: str) -> str:
    """A source keeps its topics when others are added to the pipeline, or taken out."""
    return prefix if source == consumer._sole_source else f"{prefix}.{source}"


def own_topics(consumer: Consumer) -> Collection[Topic]:
    return consumer._topics.values()


def children_of(consumer: Consumer) -> set[TableName]:
    """Its tables into which foreign keys cascade now."""
    decoders = (consumer._subscription.decoder(name, topic) for name, topic in consumer._topics.items())
    return {name for decoder in decoders for name in decoder.children()}


def cut(consumer: Consumer, batch: Batch, count: int) -> Batch:
    """The first changes of the batch that came last. The others will come again."""
    with consumer._lock:
        assert consumer._reading
        bookmarks = consumer._reading.bookmarks_after(count)
        consumer._reading.close()
        consumer._reading = Reading(consumer._subscription, consumer._topics, bookmarks)
        consumer._out[-1] = batch.id, bookmarks
    return Batch(batch.id, batch.changes[:count])


def publish(consumer: Consumer, batch: Batch, records: Iterable[Record]) -> None:
    """Acknowledges the batch in the same Kafka transaction."""
    consumer._commit(batch.id, records)


def retries_of(consumer: Consumer, once: bool) -> Retries:
    return Retries("Publishing", consumer._stop, for_ever=not once)


def batches(consumer: Consumer, once: bool) -> Iterator[Batch]:
    """Until it is stopped; or, with `once`, until it has had all that was there when it began."""
    while not consumer._stop.is_set():
        if batch := consumer.get(timeout=0.5 * (not once)):
            yield batch
        if once and consumer._reading and consumer._reading.has_arrived:
            return
