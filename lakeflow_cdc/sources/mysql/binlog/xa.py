"""An XA transaction's rows are logged when it is prepared, and take effect only when it is committed."""

import re
import struct
from collections.abc import Iterator
from itertools import takewhile

from lakeflow_cdc.model.log.position import Cursor, Position
from lakeflow_cdc.sources.mysql.binlog import event_types
from lakeflow_cdc.sources.mysql.binlog.events import Event
from lakeflow_cdc.sources.mysql.binlog.log_search import History
from lakeflow_cdc.sources.mysql.binlog.queries import text_offset
from lakeflow_cdc.sources.mysql.position.binlog_state import BinlogState

# For all undecided transactions together. One that does not fit is read from the binlog again.
HELD_BYTES = 32 << 20
_PREPARE = struct.Struct("<?III")  # one phase, the format, the lengths of the id's two parts
_DECISION = re.compile(r"XA (COMMIT|ROLLBACK) X'(\w*)',X'(\w*)',(-?\d+)")


def read_decision(sql: str) -> tuple[str, bool] | None:
    """The transaction's id, and whether it is committed."""
    found = _DECISION.match(sql)
    return found and (f"{found[2].lower()},{found[3].lower()},{int(found[4]) & 0xFFFFFFFF}", found[1] == "COMMIT")


def xid_of(transaction: bytes, branch: bytes, form: int) -> str:
    return f"{transaction.hex()},{branch.hex()},{form & 0xFFFFFFFF}"


def _read_prepare(body: bytes) -> tuple[str, bool]:
    one_phase, form, first, second = _PREPARE.unpack_from(body)
    data = body[_PREPARE.size :]
    return xid_of(data[:first], data[first : first + second], form), one_phase


def last_steps(history: History, start: Position, end: Position) -> dict[str, bool]:
    """For each transaction that the log names in that stretch, whether the last that it has of it is its COMMIT."""
    found: dict[str, bool] = {}
    with history.events(start) as events:
        for kind, _, body in events:
            if kind in event_types.GTIDS and Position(events.file, events.began) >= end:
                break
            if kind == event_types.XA_PREPARE:
                xid, one_phase = _read_prepare(body)
                found[xid] = one_phase
            elif kind == event_types.QUERY and (decision := read_decision(body[text_offset(body) :].decode("latin1"))):
                found[decision[0]] = decision[1]
    return found


def _undecided_at(end: Position, history: History) -> dict[str, Position]:
    found: dict[str, Position] = {}
    for began, (kind, _, body) in history.events_before(end):
        if kind == event_types.XA_PREPARE and not (prepare := _read_prepare(body))[1]:
            found[prepare[0]] = began
        elif kind == event_types.QUERY and (decision := read_decision(body[text_offset(body) :].decode("latin1"))):
            found.pop(decision[0], None)
    return found


class Undecided:
    def __init__(self, start: Cursor, history: History, looks_back: bool) -> None:
        """`looks_back` says whether a PREPARE from before `start` is worth a search."""
        self.positions, self._history = dict(BinlogState.of(start).prepared), history
        self._unsearched = start.position if looks_back else None
        self._held: dict[str, list[Event]] = {}
        self._earlier: dict[str, Position] = {}
        self._bytes = 0

    def prepare(self, events: Iterator[Event], position: Position) -> str | None:
        """Take the events up to the PREPARE. Return the id if that also commits."""
        held: list[Event] = []
        size = 0
        for event in events:
            kind, _, body = event
            if kind == event_types.XA_PREPARE:
                xid, one_phase = _read_prepare(body)
                self.forget(xid)
                self.positions[xid] = position
                if self._bytes + size <= HELD_BYTES:
                    self._held[xid], self._bytes = held, self._bytes + size
                return xid if one_phase else None
            # One that is never prepared is logged if it also did what cannot be undone, which is logged by itself.
            if kind == event_types.QUERY and re.match(rb"XA ROLLBACK |ROLLBACK$", body[text_offset(body) :]):
                return None
            if kind in event_types.GTIDS:
                break
            if kind >= 0 and self._bytes + (size := size + len(body)) <= HELD_BYTES:
                held.append(event)
        raise ValueError("an XA transaction ends without its PREPARE")

    def commit(self, xid: str) -> Iterator[Event] | None:
        """Its events. None if they cannot be found, or have been purged."""
        if xid not in self.positions and self._unsearched:
            self._earlier, self._unsearched = _undecided_at(self._unsearched, self._history), None
        if xid in self._earlier:
            self.positions.setdefault(xid, self._earlier.pop(xid))
        if xid in self._held:
            events = _with_pauses(self._held[xid])
        elif xid in self.positions and self._history.has(self.positions[xid]):
            logged = self._history.events_from(self.positions[xid])
            events = takewhile(lambda event: event[0] != event_types.XA_PREPARE, logged)
        else:
            return None
        return (event for event in events if _is_work(event))

    def forget(self, xid: str) -> None:
        self.positions.pop(xid, None)
        self._bytes -= sum(len(body) for _, _, body in self._held.pop(xid, ()))


def _with_pauses(events: list[Event]) -> Iterator[Event]:
    for event in events:
        yield event
        yield event_types.PAUSE, 0, b""


def _is_work(event: Event) -> bool:
    """The same events must pass whether they were held or read again, since a row's place counts them."""
    kind, _, body = event
    if kind == event_types.QUERY:
        return not re.search(rb"\0XA (START|END) X'\w*',X'\w*',-?\d+$", body)
    return kind not in event_types.GTIDS and kind not in event_types.CHANGE_NOTHING
