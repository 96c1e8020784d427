"""A topic's headers, indexed so that planning a table visits only the headers that concern it."""

import heapq
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from lakeflow_cdc.model.log.cascades import Cause
from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.topic.messages import GapHeader, Header, Heartbeat, ParentChangesHeader, SchemaChangeHeader

Subject = TableName | Cause  # what a message is about
Ends = Mapping[str, tuple[Position, datetime]]  # for each source, a position and the time through which it is complete


@dataclass(frozen=True)
class Message:
    """A Kafka message without its value."""

    offset: int
    header: Header


class Visit(NamedTuple):
    """A message that a walk has reached, with what the walk knows of the messages that it skipped."""

    message: Message
    passed: Position | None  # of the last heartbeat that was skipped on the way here
    follows: bool  # whether no earlier message of its group is missing


class HeaderIndex:
    """Consecutive messages of one topic. A message's number is its index in `messages`."""

    def __init__(self, messages: Iterable[Message] = ()) -> None:
        self.messages: list[Message] = []
        self._about: dict[Subject, list[int]] = {}
        self._for_all: list[int] = []  # gaps, holes, and heartbeats that say something new
        self._holes: set[int] = set()  # the messages before which a message of their group is missing
        self._beats: list[int] = []  # the heartbeats
        self._beat_positions: list[Position] = []
        self._entries: list[int] = []  # the messages at which a walk can start
        self._entry_positions: list[Position] = []
        self._advanced: Heartbeat | None = None  # the last heartbeat that was further than the one before it
        self._ordered_from = 0  # no heartbeat after this message goes back
        self.extend(messages)

    @property
    def last_heartbeat(self) -> Heartbeat | None:
        header = self.messages[self._beats[-1]].header if self._beats else None
        return header if isinstance(header, Heartbeat) else None

    @property
    def last_heartbeat_offset(self) -> int:
        return self.messages[self._beats[-1]].offset

    def mentions(self, subject: Subject) -> bool:
        return subject in self._about

    def extend(self, messages: Iterable[Message]) -> None:
        for message in messages:
            self._add(len(self.messages), message.header)
            self.messages.append(message)

    def since(self, number: int) -> "HeaderIndex":
        """Return a new index of the messages from that number on."""
        return HeaderIndex(self.messages[number:])

    def entry(self, position: Position) -> int | None:
        """Return the number of the last message from which on the index holds every change after `position`.

        Return None if the index does not reach back that far.
        """
        count = bisect_right(self._entry_positions, position)
        return self._entries[count - 1] if count else None

    def has_any(self, subjects: Iterable[Subject], start: int) -> bool:
        """Return whether a message about any of the subjects lies between the number `start` and the last heartbeat."""
        end = self._beats[-1] if self._beats else 0
        return any(next(_from(self._about.get(subject, []), start), end) < end for subject in subjects)

    def walk(self, start: int, subjects: Iterable[Subject], marks: Iterable[Position]) -> Iterator[Visit]:
        """Yield the messages from the number `start` on, skipping other subjects and heartbeats that say nothing new.

        The walk keeps the first and last heartbeats, and the heartbeats on either side of each mark and of each message
        that it keeps.
        """
        last = start - 1
        for number in self._numbers(start, subjects, marks):
            if number > last:
                before = bisect_left(self._beats, number) - 1
                passed = self._beat_positions[before] if before >= 0 and self._beats[before] > last else None
                yield Visit(self.messages[number], passed, number == start or number not in self._holes)
                last = number

    def _numbers(self, start: int, subjects: Iterable[Subject], marks: Iterable[Position]) -> Iterator[int]:
        """Yield the numbers for `walk`. The caller must skip a number that is not above all the numbers before it."""
        if start < self._ordered_from:
            yield from range(start, len(self.messages))
            return
        first, count = bisect_left(self._beats, start), len(self._beats)
        beats = {first, first + 1, count - 1}
        for mark in marks:
            beats |= {find(self._beat_positions, mark, first) for find in (bisect_left, bisect_right)}
        marked = sorted(self._beats[beat] for beat in beats if first <= beat < count)
        lists = [self._for_all, *(self._about[subject] for subject in subjects if subject in self._about)]
        closing = start  # the heartbeat that ends the last number's group
        for number in heapq.merge([start], marked, *(_from(numbers, start) for numbers in lists)):
            beat = bisect_left(self._beats, number)
            if number > closing:
                yield closing
            if beat > first:
                yield self._beats[beat - 1]
            yield number
            closing = self._beats[beat] if beat < count else len(self.messages)

    def _add(self, number: int, header: Header) -> None:
        is_for_all = isinstance(header, GapHeader)
        if self.messages:
            before = self.messages[-1].header
            after, index = (before.position, 0) if isinstance(before, Heartbeat) else (before.after, before.index + 1)
            if header.index != index:
                self._holes.add(number)
            is_for_all |= header.index != index or header.after != after
        if header.index == 0:
            self._add_entry(number, header.after)
        if isinstance(header, Heartbeat):
            is_for_all |= self._add_heartbeat(number, header)
        elif not isinstance(header, GapHeader):
            self._about.setdefault(subject_of(header), []).append(number)
        if is_for_all:
            self._for_all.append(number)

    def _add_heartbeat(self, number: int, beat: Heartbeat) -> bool:
        """Index a heartbeat, and return whether it says something new."""
        last = self.last_heartbeat
        is_new = not last or beat.timeline != last.timeline or beat.after.epoch < beat.position.epoch
        if last and beat.position < last.position:
            self._ordered_from = number
        if not last or beat.position > last.position:
            is_new |= not self._advanced or beat.periods != self._advanced.periods
            self._advanced = beat
        self._beats.append(number)
        self._beat_positions.append(beat.position)
        self._add_entry(number, beat.position)
        return is_new

    def _add_entry(self, number: int, position: Position) -> None:
        kept = bisect_left(self._entry_positions, position)  # The rest are earlier, and serve no other position.
        self._entries[kept:], self._entry_positions[kept:] = [number], [position]


def ends_of(indexes: Mapping[str, HeaderIndex]) -> Ends:
    """Return the position and time of each source's last heartbeat."""
    beats = {source: index.last_heartbeat for source, index in indexes.items()}
    return {source: (beat.position, beat.complete_through) for source, beat in beats.items() if beat}


def subject_of(header: Header) -> Subject:
    assert not isinstance(header, Heartbeat | GapHeader)
    if isinstance(header, ParentChangesHeader):
        return header.cause
    return header.schema_change.table if isinstance(header, SchemaChangeHeader) else header.table


def _from(numbers: list[int], start: int) -> Iterator[int]:
    return map(numbers.__getitem__, range(bisect_left(numbers, start), len(numbers)))
