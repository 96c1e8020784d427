"""Finds the changes in each block of the stream, with their transactions and tables, in a few numpy steps.

Two of a small transaction's three messages only frame it, so neither those nor the rows are read one by one.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from lakeflow_cdc.model.errors import SourceError
from lakeflow_cdc.sources.postgres.position.lsn import aligned, printed
from lakeflow_cdc.sources.postgres.stream import messages
from lakeflow_cdc.sources.postgres.stream.batch import Numbers, Relation, ToUtf8
from lakeflow_cdc.sources.postgres.stream.messages import Block, Data, damaged, integers

# The rows of a matrix that has a column for each change. The first six are as in `Batch`.
START, END, SUBJECT, COMMIT_LSN, COMMIT_TIME, ORDINAL, XID, CELLS = FIELDS = range(8)

_ROW_KINDS = [messages.INSERT, messages.UPDATE, messages.DELETE]
_IS_CHANGE = np.isin(np.arange(256), [*_ROW_KINDS, messages.TRUNCATE])
_IS_PASSED_OVER = np.isin(np.arange(256), list(messages.PASSED_OVER))
_SHORTEST, _LONGEST = np.full(256, 1 << 62), np.full(256, 1 << 62)  # by kind. No message of an unknown kind fits.
_SHORTEST[[*_ROW_KINDS, messages.TRUNCATE, messages.RELATION, *messages.PASSED_OVER]] = 6
_SHORTEST[messages.BEGIN] = _LONGEST[messages.BEGIN] = 21  # the commit's LSN and time, and the transaction's id
_SHORTEST[messages.COMMIT] = _LONGEST[messages.COMMIT] = 26  # flags, the commit's LSN, its end, and its time
_LATE_MICROS = 1_000_000
_LAST_LSN = 2**63 - 8


@dataclass(frozen=True)
class OpenTransaction:
    commit_lsn: int
    commit_time: int
    xid: int
    changes: int  # so far


class Framing:
    """Follows the stream from block to block. It leaves out the changes of the first transaction that are delivered."""

    def __init__(self, lsn: int, delivered: int, to_utf8: ToUtf8 | None) -> None:
        self._to_utf8 = to_utf8
        self.reached = aligned(lsn)  # every commit before it has come whole
        self.first_end = 0  # where the first commit of the last block that had one ends
        self.open: OpenTransaction | None = None
        self.is_late = False  # the last message is of a transaction that committed well before it was sent
        self.subjects: dict[int, Relation | frozenset[int]] = {}  # by a number that is never used again
        self.last_relation = -1  # its number
        self._numbered = 0
        self._current: dict[int, tuple[int, int]] = {}  # by OID, the number of its last Relation, and its columns
        self._resumed, self._delivered = self.reached, delivered
        self._is_resuming = delivered > 0  # until that transaction has ended

    def changes_in(self, block: Block) -> Numbers:
        """Return the block's changes, as a matrix. Raise SourceError if the messages do not fit together."""
        data, (starts, ends, kinds) = block.data, _unwrapped(block)
        chosen, begins = np.flatnonzero(_IS_CHANGE[kinds]), np.flatnonzero(kinds == messages.BEGIN)
        commits = np.flatnonzero(kinds == messages.COMMIT)
        # The transactions in the block. One that was open before begins at index -1.
        transactions = np.stack(
            [
                integers(data, starts[begins] + 1, "i8"),
                integers(data, starts[begins] + 9, "i8"),
                integers(data, starts[begins] + 17, "u4"),
                -chosen.searchsorted(begins),  # with a change's index among the block's, this gives its ordinal
            ]
        )
        if earlier := self.open:
            begins = np.append(-1, begins)
            known = [earlier.commit_lsn, earlier.commit_time, earlier.xid, earlier.changes]
            transactions = np.column_stack([known, transactions])
        owners = begins.searchsorted(chosen) - 1
        if not _alternate(begins, commits) or (owners != commits.searchsorted(chosen)).any():
            raise damaged("its transactions do not begin and end in turn")
        lsns, times, xids, shifts = transactions
        self._pass_commits(data, starts[commits], lsns, times)
        self._check_resumed(lsns, chosen.searchsorted(commits[:1]) + shifts[: min(len(commits), 1)])
        self.open = None
        if len(begins) > len(commits):
            self.open = OpenTransaction(int(lsns[-1]), int(times[-1]), int(xids[-1]), int(shifts[-1]) + len(chosen))
        self._pass_keepalives(block, times)

        changes = np.empty((len(FIELDS), len(chosen)), np.int64)
        changes[START], changes[END] = starts[chosen], ends[chosen]
        changes[SUBJECT], columns = self._subjects_of(data, starts, ends, kinds, chosen)
        changes[COMMIT_LSN], changes[XID] = lsns[owners], xids[owners]
        changes[COMMIT_TIME] = times[owners] + messages.MICROS_BEFORE_2000
        changes[ORDINAL] = shifts[owners] + np.arange(len(chosen))
        changes[CELLS] = columns * (1 + (kinds[chosen] == messages.UPDATE))
        if len(chosen) and changes[COMMIT_LSN, 0] == self._resumed:
            return changes[:, (changes[COMMIT_LSN] != self._resumed) | (changes[ORDINAL] >= self._delivered)]
        return changes

    def forget_subjects(self, needed: Iterable[int]) -> None:
        """Keep only these subjects, and those that later changes can have."""
        if len(self.subjects) > len(self._current):
            kept = {*needed, *(number for number, _ in self._current.values())}
            self.subjects = {number: self.subjects[number] for number in kept}

    def _pass_commits(self, data: Data, at: Numbers, lsns: Numbers, times: Numbers) -> None:
        """Check that each Commit is that of its Begin, and that the transactions are in the log's order."""
        commit_ends, count = integers(data, at + 10, "i8"), len(at)
        fits = (integers(data, at + 2, "i8") == lsns[:count]) & (integers(data, at + 18, "i8") == times[:count])
        fits &= (commit_ends > lsns[:count]) & (commit_ends % 8 == 0)
        if not fits.all() or (lsns < np.append(self.reached, commit_ends)[: len(lsns)]).any() or (lsns % 8).any():
            raise damaged(f"the commits after {printed(self.reached)} are out of order")
        if count:
            self.first_end, self.reached = int(commit_ends[0]), int(commit_ends[-1])

    def _check_resumed(self, lsns: Numbers, first_count: Numbers) -> None:
        """Check that the transaction of which a part is delivered comes again, and with at least that part."""
        if self._is_resuming and len(lsns):
            if lsns[0] != self._resumed or (first_count < self._delivered).any():
                raise self._not_repeated()
            self._is_resuming = not len(first_count)

    def _pass_keepalives(self, block: Block, times: Numbers) -> None:
        """Take the position of a keepalive that follows the last transaction. An earlier one says nothing more."""
        last = int(block.bounds[-2])
        if block.data[last] != messages.KEEPALIVE:
            sent_at = int.from_bytes(block.data[last + messages.SENT_AT : last + messages.HEADER_BYTES].tobytes())
            self.is_late = bool(len(times)) and sent_at - int(times[-1]) > _LATE_MICROS
        elif not self.open:
            position, _ = messages.KEEPALIVE_FORM.unpack_from(block.data.data, last)
            if position > _LAST_LSN:
                raise damaged("a keepalive has no position")
            if self._is_resuming and position > self._resumed:
                raise self._not_repeated()
            self.reached, self.is_late = max(self.reached, aligned(position)), False

    def _subjects_of(
        self, data: Data, starts: Numbers, ends: Numbers, kinds: Data, chosen: Numbers
    ) -> tuple[Numbers, Numbers]:
        """Return the number of each change's subject, and how many columns that has."""
        is_row = kinds[chosen] != messages.TRUNCATE
        rows = chosen[is_row]
        oids = integers(data, starts[rows] + 1, "u4")
        # Each Relation that a row may have, under a key that sorts by OID and then by where it came.
        known = {oid << 31: self._current[oid] for oid in np.unique(oids).tolist() if oid in self._current}
        subjects, truncates = np.zeros((len(chosen), 2), np.int64), []
        for index in np.flatnonzero((kinds == messages.RELATION) | (kinds == messages.TRUNCATE)).tolist():
            message, number = data[starts[index] : ends[index]].tobytes(), self._numbered
            self._numbered += 1
            if message[0] == messages.TRUNCATE:
                self.subjects[number] = messages.read_truncate(message)
                truncates.append(number)
            else:
                self.subjects[number] = relation = messages.read_relation(message, self._to_utf8)
                known[relation.oid << 31 | index + 1] = self._current[relation.oid] = number, len(relation.columns)
                self.last_relation = number
        known[-1] = (0, 0)
        keys = np.array(sorted(known), np.int64)
        found = keys.searchsorted(oids << 31 | rows + 1) - 1
        if (keys[found] >> 31 != oids).any():
            raise damaged("a row comes before its table's description")
        subjects[is_row] = np.array([known[key] for key in keys.tolist()], np.int64)[found]
        subjects[~is_row, 0] = truncates
        return subjects[:, 0], subjects[:, 1]

    def _not_repeated(self) -> SourceError:
        return SourceError(
            f"Capture has sent a part of the transaction at {printed(self._resumed)}, and PostgreSQL does not send it "
            "again as it did. Name the same `publication` as before, or drop the slot to get a new copy of each table."
        )


def _unwrapped(block: Block) -> tuple[Numbers, Numbers, Data]:
    """Return the bounds and the kind of each of pgoutput's messages in the block."""
    starts, ends = block.bounds[:-1], block.bounds[1:]
    wrappers = block.data[starts]
    is_wrapped = wrappers == messages.WRAPPED
    is_keepalive = (wrappers == messages.KEEPALIVE) & (ends - starts == messages.KEEPALIVE_FORM.size)
    starts, ends = starts[is_wrapped] + messages.HEADER_BYTES, ends[is_wrapped]
    kinds, sizes = block.data.take(starts, mode="clip"), ends - starts
    if not (is_wrapped | is_keepalive).all() or ((sizes < _SHORTEST[kinds]) | (sizes > _LONGEST[kinds])).any():
        raise damaged("a message has an unknown kind or the wrong length")
    for index in np.flatnonzero(_IS_PASSED_OVER[kinds]).tolist():
        messages.pass_over(block.data[starts[index] : ends[index]].tobytes())
    return starts, ends, kinds


def _alternate(begins: Numbers, commits: Numbers) -> bool:
    """Return whether each Begin but the last is followed by one Commit, and the last by one or none."""
    if len(begins) - len(commits) not in (0, 1):
        return False
    return bool((begins[: len(commits)] < commits).all() and (commits[: len(begins) - 1] < begins[1:]).all())
