"""Gathers the stream's changes into stretches, each of which becomes about one group."""

import time
from collections import Counter
from typing import Protocol

import numpy as np

from lakeflow_cdc.sources.group_limits import LINGER_SECONDS, LONGEST_LINGER_SECONDS, SEGMENT_BYTES, is_full
from lakeflow_cdc.sources.postgres.stream.batch import Batch, Numbers, Stretch, ToUtf8
from lakeflow_cdc.sources.postgres.stream.framing import (
    CELLS,
    COMMIT_LSN,
    END,
    FIELDS,
    ORDINAL,
    START,
    SUBJECT,
    XID,
    Framing,
)
from lakeflow_cdc.sources.postgres.stream.messages import Block, Data

_RECEIVE_SECONDS = 0.05
# A change counts for its bytes, or for its cells if that is more, since a NULL takes room too once it is decoded.
_CELL_BYTES, _CHANGE_BYTES = 6, 40


class Stream(Protocol):
    def receive(self, seconds: float) -> Block: ...


class _Pending:
    """The changes that have come since the last stretch, in the blocks that brought them."""

    def __init__(self) -> None:
        self._pieces: list[tuple[Data, Numbers]] = []
        self.count = self.held_bytes = 0
        self.bytes_by_subject: Counter[int] = Counter()
        # Of the last transaction that has changes here: its commit's LSN, and their number and bytes.
        self.last_lsn = self.last_count = self.last_bytes = 0

    def add(self, data: Data, changes: Numbers) -> None:
        if not changes.size:
            return
        first, end = changes[START, 0], changes[END, -1]
        changes[[START, END]] -= first
        self._pieces.append((data[first:end], changes))
        sizes = np.maximum(changes[END] - changes[START], changes[CELLS] * _CELL_BYTES) + _CHANGE_BYTES
        numbers, indexes = np.unique(changes[SUBJECT], return_inverse=True)
        self.bytes_by_subject.update(dict(zip(numbers.tolist(), np.bincount(indexes, sizes).tolist(), strict=True)))
        self.count += len(sizes)
        self.held_bytes += len(data)
        if (lsn := int(changes[COMMIT_LSN, -1])) != self.last_lsn:
            self.last_lsn, self.last_count, self.last_bytes = lsn, 0, 0
        last_sizes = sizes[changes[COMMIT_LSN].searchsorted(lsn) :]
        self.last_count += len(last_sizes)
        self.last_bytes += int(last_sizes.sum())

    def count_until(self, lsn: int) -> int:
        """Return how many of the changes commit at that LSN or before it."""
        return sum(int(changes[COMMIT_LSN].searchsorted(lsn, "right")) for _, changes in self._pieces)

    def split(self, count: int) -> tuple[Data, Numbers, "_Pending"]:
        """Return the first so many changes with their data, and the rest."""
        datas, taken, rest, size = [np.empty(0, np.uint8)], [np.empty((len(FIELDS), 0), np.int64)], _Pending(), 0
        for data, changes in self._pieces:
            first, later = changes[:, :count], changes[:, count:]
            rest.add(data, later)
            if first.size:
                datas.append(data[: first[END, -1]])
                first[[START, END]] += size
                taken.append(first)
                count, size = count - first.shape[1], size + len(datas[-1])
        return np.concatenate(datas), np.concatenate(taken, axis=1), rest


class Gatherer:
    """Cuts the stream into stretches. It skips the first `delivered` changes of the transaction that commits at `lsn`.

    A part of a large transaction never has the last change that has come, so the stretch that ends it is not empty.
    """

    def __init__(self, stream: Stream, lsn: int, delivered: int, to_utf8: ToUtf8 | None = None) -> None:
        self._stream, self._to_utf8 = stream, to_utf8
        self._framing, self._pending = Framing(lsn, delivered, to_utf8), _Pending()
        # While a transaction is given in parts: its commit's LSN, and how many of its changes have been given.
        self._large, self._delivered = self._framing.reached, delivered
        self._last_relation = -1  # the number of the last one that had come by the last stretch
        self._unused: set[int] = set()  # the numbers of the subjects until then that no stretch has had

    def next(self) -> Stretch:
        """Return the next stretch, which may be empty. Raise SourceError if the stream is damaged."""
        began, is_behind = time.monotonic(), False
        while True:
            linger = LONGEST_LINGER_SECONDS if is_behind and self._pending.count else LINGER_SECONDS
            left = began + linger - time.monotonic()
            if stretch := self._ready(is_due=left <= 0):
                return stretch
            block = self._stream.receive(min(left, _RECEIVE_SECONDS))
            if len(block.data):
                self._pending.add(block.data, self._framing.changes_in(block))
            is_behind = block.is_full or self._framing.is_late

    def _ready(self, is_due: bool) -> Stretch | None:
        """Return a stretch, if the pending changes make one or their time is up."""
        framing, pending = self._framing, self._pending
        if self._delivered and framing.reached > self._large:
            return self._rest_of_large()
        is_open = framing.open is not None and framing.open.commit_lsn == pending.last_lsn
        unfinished = pending.last_count if is_open else 0
        is_large = unfinished > 1 and pending.last_bytes >= SEGMENT_BYTES
        if self._delivered:
            return self._part() if is_large or is_due else None
        whole = pending.count - unfinished
        if is_large and not whole:
            self._large = pending.last_lsn
            return self._part()
        sizes = pending.bytes_by_subject.values()
        is_enough = is_large or is_full(max(sum(sizes), pending.held_bytes / 2), sizes, SEGMENT_BYTES)
        return self._take(whole, framing.reached) if is_due or (whole and is_enough) else None

    def _part(self) -> Stretch:
        count = max(self._pending.count - 1, 0)
        self._delivered += count
        return self._take(count, self._large)

    def _rest_of_large(self) -> Stretch:
        self._delivered = 0
        return self._take(self._pending.count_until(self._large), self._framing.first_end)

    def _take(self, count: int, reached: int) -> Stretch:
        framing = self._framing
        data, changes, self._pending = self._pending.split(count)
        numbers, changes[SUBJECT] = np.unique(changes[SUBJECT], return_inverse=True)
        subjects = [framing.subjects[number] for number in numbers.tolist()]
        starts, ends, subject_numbers, lsns, times, ordinals = changes[: ORDINAL + 1]
        xids = changes[XID, np.diff(lsns, prepend=-1) != 0].astype(np.uint32)
        # A Relation may have come with a transaction that was still open at the last stretch.
        has_relations = framing.last_relation > self._last_relation or not self._unused.isdisjoint(numbers.tolist())
        self._unused.update(range(self._last_relation + 1, framing.last_relation + 1))
        framing.forget_subjects(self._pending.bytes_by_subject)
        self._unused = {number for number in self._unused.difference(numbers.tolist()) if number in framing.subjects}
        self._last_relation = framing.last_relation
        batch = Batch(data, starts, ends, subject_numbers, subjects, lsns, times, ordinals, self._to_utf8)
        return Stretch(batch, xids, reached, self._delivered, has_relations)
