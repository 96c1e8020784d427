"""An XA transaction's rows are logged when it is prepared, and take effect only when it is committed."""

import re
import struct
from collections.abc import Iterable, Iterator
from itertools import takewhile

from lakeflow_cdc.model.position import Position
from lakeflow_cdc.sources.mysql.binlog import kinds
from lakeflow_cdc.sources.mysql.binlog.events import Event
from lakeflow_cdc.sources.mysql.binlog.history import History

# For all undecided transactions together. One that does not fit is read from the binlog again.
HELD_BYTES = 32 << 20
_PREPARE = struct.Struct("<?III")  # one phase, the format, the lengths of the id's two parts
_DECISION = re.compile(r"XA (COMMIT|ROLLBACK) X'(\w*)',X'(\w*)',(-?\d+)")


def read_decision(sql: str) -> tuple[str, bool] | None:
    """The transaction's id, and whether it is committed."""
    found = _DECISION.match(sql)
    return found and (f"{found[2].lower()},{found[3].lower()},{int(found[4]) & 0xFFFFFFFF}", found[1] == "COMMIT")


class Undecided:
    def __init__(self, prepared: Iterable[tuple[str, Position]], history: History) -> None:
        self.positions, self._history = dict(prepared), history
        self._held: dict[str, list[Event]] = {}
        self._bytes = 0

    def prepare(self, events: Iterator[Event], position: Position) -> tuple[str, bool]:
        """Take the events up to the PREPARE. Return the id, and whether that also commits."""
        held: list[Event] = []
        size = 0
        for event in events:
            kind, _, body = event
            if kind == kinds.XA_PREPARE:
                one_phase, form, first, second = _PREPARE.unpack_from(body)
                data = body[_PREPARE.size :]
                xid = f"{data[:first].hex()},{data[first : first + second].hex()},{form}"
                self.forget(xid)
                self.positions[xid] = position
                if self._bytes + size <= HELD_BYTES:
                    self._held[xid], self._bytes = held, self._bytes + size
                return xid, one_phase
            if kind in kinds.GTIDS:
                break
            if kind >= 0 and self._bytes + (size := size + len(body)) <= HELD_BYTES:
                held.append(event)
        raise ValueError("an XA transaction ends without its PREPARE")

    def commit(self, xid: str) -> Iterator[Event] | None:
        """Its events. None if they lie before where reading began, or have been purged."""
        if xid in self._held:
            events = _with_pauses(self._held[xid])
        elif xid in self.positions and self._history.has(self.positions[xid]):
            logged = self._history.events_from(self.positions[xid])
            events = takewhile(lambda event: event[0] != kinds.XA_PREPARE, logged)
        else:
            return None
        return (event for event in events if _is_work(event))

    def forget(self, xid: str) -> None:
        self.positions.pop(xid, None)
        self._bytes -= sum(len(body) for _, _, body in self._held.pop(xid, ()))


def _with_pauses(events: list[Event]) -> Iterator[Event]:
    for event in events:
        yield event
        yield kinds.PAUSE, 0, b""


def _is_work(event: Event) -> bool:
    """The same events must pass whether they were held or read again, since a row's place counts them."""
    kind, _, body = event
    if kind == kinds.QUERY:
        return not re.search(rb"\0XA (START|END) X'\w*',X'\w*',-?\d+$", body)
    return kind not in kinds.GTIDS and kind not in kinds.CHANGE_NOTHING and kind != kinds.IDLE
