"""Follows XA transactions, whose rows are logged at PREPARE and take effect only at COMMIT."""

import re
import struct
from collections.abc import Iterator
from itertools import takewhile

from lakeflow_cdc.model.log.position import Cursor, Position
from lakeflow_cdc.sources.mysql.binlog import event_types
from lakeflow_cdc.sources.mysql.binlog.events import Event
from lakeflow_cdc.sources.mysql.binlog.log_search import LogSearch
from lakeflow_cdc.sources.mysql.binlog.queries import text_offset
from lakeflow_cdc.sources.mysql.position.binlog_state import BinlogState

# The limit for all undecided transactions together. A transaction that does not fit is read from the binlog again.
MAX_BUFFERED_BYTES = 32 << 20
_PREPARE = struct.Struct("<?III")  # one phase, the format, the lengths of the id's two parts
_DECISION = re.compile(r"XA (COMMIT|ROLLBACK) X'(\w*)',X'(\w*)',(-?\d+)")


def read_decision(sql: str) -> tuple[str, bool] | None:
    """Return the id in an XA COMMIT or XA ROLLBACK, and whether it commits. Return None for other statements."""
    match = _DECISION.match(sql)
    return match and (f"{match[2].lower()},{match[3].lower()},{int(match[4]) & 0xFFFFFFFF}", match[1] == "COMMIT")


def xid_of(transaction: bytes, branch: bytes, form: int) -> str:
    """Return a transaction's id as one string, from its three parts."""
    return f"{transaction.hex()},{branch.hex()},{form & 0xFFFFFFFF}"


def _read_prepare(body: bytes) -> tuple[str, bool]:
    """Return the id in a PREPARE event, and whether the event also commits."""
    one_phase, form, first, second = _PREPARE.unpack_from(body)
    data = body[_PREPARE.size :]
    return xid_of(data[:first], data[first : first + second], form), one_phase


def last_steps(log_search: LogSearch, start: Position, end: Position) -> dict[str, bool]:
    """Return, for each XA transaction logged between the positions, whether its last step there is a commit."""
    committed: dict[str, bool] = {}
    with log_search.events(start) as events:
        for kind, _, body in events:
            if kind in event_types.GTIDS and Position(events.file, events.began) >= end:
                break
            if kind == event_types.XA_PREPARE:
                xid, one_phase = _read_prepare(body)
                committed[xid] = one_phase
            elif kind == event_types.QUERY and (decision := read_decision(body[text_offset(body) :].decode("latin1"))):
                committed[decision[0]] = decision[1]
    return committed


def _undecided_at(end: Position, log_search: LogSearch) -> dict[str, Position]:
    """Return the positions of the transactions that are prepared but undecided at `end`, searching two files."""
    positions: dict[str, Position] = {}
    for began, (kind, _, body) in log_search.events_before(end):
        if kind == event_types.XA_PREPARE and not (prepare := _read_prepare(body))[1]:
            positions[prepare[0]] = began
        elif kind == event_types.QUERY and (decision := read_decision(body[text_offset(body) :].decode("latin1"))):
            positions.pop(decision[0], None)
    return positions


class UndecidedXa:
    """The XA transactions that have been prepared, and not yet committed or rolled back."""

    def __init__(self, start: Cursor, log_search: LogSearch, looks_back: bool) -> None:
        """`looks_back` says whether to search for a PREPARE that lies before `start`."""
        self.positions, self._log_search = dict(BinlogState.of(start).prepared), log_search
        self._unsearched = start.position if looks_back else None
        self._buffered: dict[str, list[Event]] = {}
        self._earlier: dict[str, Position] = {}
        self._bytes = 0

    def prepare(self, events: Iterator[Event], position: Position) -> str | None:
        """Consume the events up to the PREPARE. Return the transaction's id if the PREPARE also commits."""
        buffered: list[Event] = []
        size = 0
        for event in events:
            kind, _, body = event
            if kind == event_types.XA_PREPARE:
                xid, one_phase = _read_prepare(body)
                self.forget(xid)
                self.positions[xid] = position
                if self._bytes + size <= MAX_BUFFERED_BYTES:
                    self._buffered[xid], self._bytes = buffered, self._bytes + size
                return xid if one_phase else None
            # A transaction that is never prepared is logged if it also did what cannot be undone. That part is logged
            # separately.
            if kind == event_types.QUERY and re.match(rb"XA ROLLBACK |ROLLBACK$", body[text_offset(body) :]):
                return None
            if kind in event_types.GTIDS:
                break
            if kind >= 0 and self._bytes + (size := size + len(body)) <= MAX_BUFFERED_BYTES:
                buffered.append(event)
        raise ValueError("an XA transaction ends without its PREPARE")

    def commit(self, xid: str) -> Iterator[Event] | None:
        """Return the transaction's events, or None if they cannot be found or have been purged."""
        if xid not in self.positions and self._unsearched:
            self._earlier, self._unsearched = _undecided_at(self._unsearched, self._log_search), None
        if xid in self._earlier:
            self.positions.setdefault(xid, self._earlier.pop(xid))
        if xid in self._buffered:
            events = _with_pauses(self._buffered[xid])
        elif xid in self.positions and self._log_search.has(self.positions[xid]):
            logged = self._log_search.events_from(self.positions[xid])
            events = takewhile(lambda event: event[0] != event_types.XA_PREPARE, logged)
        else:
            return None
        return (event for event in events if _is_work(event))

    def forget(self, xid: str) -> None:
        self.positions.pop(xid, None)
        self._bytes -= sum(len(body) for _, _, body in self._buffered.pop(xid, ()))


def _with_pauses(events: list[Event]) -> Iterator[Event]:
    for event in events:
        yield event
        yield event_types.PAUSE, 0, b""


def _is_work(event: Event) -> bool:
    """Return whether an event is part of the transaction's work, and not of its framing.

    Buffered events and events that are read again must give the same result, since sequence numbers count them.
    """
    kind, _, body = event
    if kind == event_types.QUERY:
        return not re.search(rb"\0XA (START|END) X'\w*',X'\w*',-?\d+$", body)
    return kind not in event_types.GTIDS and kind not in event_types.CHANGE_NOTHING
