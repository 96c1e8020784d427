"""Removes from the embedded broker the changes that every table and consumer has read. Its data is in the state."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.context import Context
from lakeflow_cdc.local.broker import embedded_broker
from lakeflow_cdc.model.errors import TransientError
from lakeflow_cdc.model.state.progress import is_live
from lakeflow_cdc.topic import clearing
from lakeflow_cdc.topic.client import Topic
from lakeflow_cdc.waiting import wait_until

_CAPTURE_SECONDS = 5  # A running capture sends a heartbeat within this time.
_READER_SECONDS, _REMOVAL_SECONDS = 60, 45
_POLL_SECONDS = 0.2
_SEGMENT_MS = 24 * 3600 * 1000  # the value that the topic is created with


def has_embedded_broker(config: PipelineConfig) -> bool:
    return not config.kafka.bootstrap_servers and (config.local_folder / "kafka" / "data").exists()


def clear_broker(context: Context, sources: Collection[str]) -> tuple[bool, list[str]]:
    """Drop the changes of those sources. Return whether they are all gone, and notes on what is left."""
    config = context.config
    folder, prefix = config.local_folder, f"{config.kafka.topic_prefix}.{config.first_name}."
    with embedded_broker(folder / "kafka", folder / "logs" / "kafka.log") as broker:
        topics = {name: replace(Topic.of(config, name, broker.address), auth=broker.auth) for name in sorted(sources)}
        names = clearing.topic_names(next(iter(topics.values())))
        of_sources = {f"{prefix}{source}.{kind}" for source in config.sources for kind in ("changes", "positions")}
        consumers = [name for name in names if name.startswith(f"{prefix}consumer.") and name not in of_sources]
        cleaners = (_TopicCleaner(context, source, topic, consumers) for source, topic in topics.items())
        left = [note for cleaner in cleaners if cleaner.topic.name in names and (note := cleaner.run())]
    others = ", ".join(name for name in names if not name.startswith(prefix))
    return not left, left + [f"These topics of the embedded broker are left as they are: {others}."] * bool(others)


@dataclass(frozen=True)
class _TopicCleaner:
    context: Context
    source: str
    topic: Topic
    consumers: Collection[str]  # the names of the consumers' topics

    def run(self) -> str | None:
        """Drop the topic's changes so far. Return why some are left, or None."""
        if self.source in self.context.config.feeds:
            return f"{self.topic.name} keeps its changes, since a feed's new copy is made from them."
        is_running = self._end_segment(end := self.topic.offsets().stop)
        boundary = min(start for start in self._segments() if start >= end)
        route_states = self.context.control.route_states().items()
        can_catch_up = is_running and not any(
            state.is_paused for route, state in route_states if route.table.source == self.source
        )
        if not wait_until(
            lambda: self._have_all_passed(boundary), every=_POLL_SECONDS, timeout=_READER_SECONDS * can_catch_up
        ):
            behind = ", ".join(self._readers_behind(boundary))
            return f"The embedded broker keeps its changes for {behind}. Erase again when they have caught up."
        clearing.drop_before(self.topic, max(boundary, self.topic.offsets().start))
        if not wait_until(lambda: min(self._segments()) >= boundary, every=_POLL_SECONDS, timeout=_REMOVAL_SECONDS):
            return "The embedded broker has dropped its changes, and removes their files within 5 minutes of running."
        return None

    def _segments(self) -> list[int]:
        """Return the offsets at which the topic's segment files begin, including files that are about to be removed."""
        folder = self.context.config.local_folder / "kafka" / "data" / f"{self.topic.name}-0"
        return [int(file.name.partition(".")[0]) for file in folder.glob("*.log*")]

    def _end_segment(self, end: int) -> bool:
        """Make a new segment begin at `end` or later, and return whether a capture is writing."""

        def has_ended() -> bool:
            return max(self._segments()) >= end

        def ends_at_a_write() -> bool:
            if not has_ended():
                clearing.append_aborted(self.topic)
            return has_ended()

        try:
            clearing.configure(self.topic, {"segment.ms": 1, "file.delete.delay.ms": 1000})
            # A write of our own could come between the messages of one of capture's transactions.
            is_running = wait_until(
                lambda: self.topic.offsets().stop > end and has_ended(), every=_POLL_SECONDS, timeout=_CAPTURE_SECONDS
            )
            if not wait_until(ends_at_a_write, every=_POLL_SECONDS, timeout=_REMOVAL_SECONDS):
                raise TransientError(f"The embedded broker did not end a segment of {self.topic.name}. Erase again.")
        finally:
            clearing.configure(self.topic, {"segment.ms": _SEGMENT_MS})
        return bool(is_running)

    def _have_all_passed(self, boundary: int) -> bool:
        if is_needed := any(self._readers_behind(boundary)):
            self.context.control.hurry.ask()
        return not is_needed

    def _readers_behind(self, boundary: int) -> Iterator[str]:
        """Yield the tables and consumers that still need a message before that offset."""

        def needs(offset: int, is_between_groups: bool) -> bool:
            if offset >= boundary or not is_between_groups:
                return offset < boundary
            return bool((group := self.topic.first_group(offset)) and group[0] < boundary)

        for route, state in self.context.control.route_states().items():
            if route.table.source == self.source and state.copy and (not state.halt or state.halt.kind == "stop"):
                live = bool(state.applied and is_live(state.copy, state.applied))
                # A live route has already applied the heartbeat at its offset.
                if needs((state.applied or state.copy).topic_offset + live, live):
                    yield f"{route}, which is paused" if state.is_paused else str(route)
        for name in self.consumers:
            saved = clearing.bookmarks_in(self.topic, name)
            if (bookmark := saved and saved.sources.get(self.source)) and needs(
                bookmark.offset, bool(bookmark.after and not bookmark.index)
            ):
                yield f"the consumer {name.partition('.consumer.')[2]}"
