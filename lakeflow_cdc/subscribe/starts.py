"""Finds the bookmark at which a new consumer begins in a topic."""

from bisect import bisect_left

from lakeflow_cdc.model.errors import FellBehindError
from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.topic.client import Topic
from lakeflow_cdc.topic.messages import Bookmark


def earliest(topic: Topic) -> Bookmark:
    start = topic.offsets().start
    return _before(topic, start) or Bookmark(offset=start)


def latest(topic: Topic) -> Bookmark:
    """Return the bookmark after the last heartbeat, so that a large transaction which is being sent arrives whole."""
    checkpoint = topic.positions().checkpoint
    if checkpoint is None:
        return Bookmark(offset=topic.offsets().stop)
    # The offset is also 0 while there has been no heartbeat.
    offset = checkpoint.heartbeat_offset + bool(checkpoint.heartbeat_offset or not checkpoint.index)
    return Bookmark(offset=offset, after=checkpoint.after)


def at_position(topic: Topic, position: Position) -> Bookmark:
    """Return the bookmark before the last group that begins at or before the position."""
    kept = topic.offsets()

    def is_later(offset: int) -> bool:
        bookmark = _before(topic, offset)
        return bookmark is None or bookmark.after is None or bookmark.after > position

    index = bisect_left(kept, True, key=is_later)
    if not index or not (bookmark := _before(topic, kept[index - 1])):
        raise FellBehindError(
            f"The lake stands at {position}, and {topic.name} no longer keeps the changes from there. "
            "Let the pipeline catch up first."
        )
    return bookmark.model_copy(update={"since": position})


def _before(topic: Topic, offset: int) -> Bookmark | None:
    """Return the bookmark before the first group that begins at or after the offset."""
    group = topic.first_group(offset)
    return group and Bookmark(offset=group[0], after=group[1].after)
