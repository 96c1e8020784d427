"""Follows the binlog event by event, and hands it on in segments of whole transactions."""

import struct
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime, timedelta
from itertools import pairwise

from lakeflow_cdc.model.changes import Gap, Segment
from lakeflow_cdc.model.errors import SourceError, TableError
from lakeflow_cdc.model.position import Cursor, Position
from lakeflow_cdc.model.tables import Selection, TableName
from lakeflow_cdc.sources.mysql.binlog import pending, queries, rows
from lakeflow_cdc.sources.mysql.binlog.charsets import Charset
from lakeflow_cdc.sources.mysql.binlog.dump import HEARTBEAT_SECONDS
from lakeflow_cdc.sources.mysql.binlog.statements import Reach, read_statement
from lakeflow_cdc.sources.mysql.binlog.table_map import Layout, Scanner, read_layout, read_name
from lakeflow_cdc.sources.mysql.catalog import SYSTEM_DATABASES
from lakeflow_cdc.sources.mysql.logs import file_number
from lakeflow_cdc.sources.mysql.packets import HEADER, Block

SEGMENT_BYTES = 16 << 20
_LINGER_SECONDS = 0.15

_EVENT = struct.Struct("<IB4xII2x")  # time, type, size, the low 32 bits of where it ends
_QUERY, _ROTATE, _FORMAT, _XID, _TABLE_MAP, _XA_PREPARE, _PARTIAL_UPDATE, _TAGGED_GTID = 2, 4, 15, 16, 19, 38, 39, 42
_ROWS = {30: rows.INSERT, 31: rows.UPDATE, 32: rows.DELETE, _PARTIAL_UPDATE: rows.UPDATE}
_GTIDS, _HEARTBEATS = (33, 34, _TAGGED_GTID), (27, 41)
# Stop; the context of a logged statement; ignorable; a row event's SQL; earlier GTIDs; group replication's own.
_CHANGE_NOTHING = {3, 5, 13, 14, 28, 29, 35, 36, 37}
_UNREAD = {
    26: "MySQL logged an incident: it could not write some changes to the binlog.",
    40: "A session compressed a transaction, which is not supported yet. Turn binlog_transaction_compression off.",
}
_COMMIT_TIME = slice(42, 49)  # in a GTID event
_CRC_OF_A_SOUND_EVENT = 0x2144DF1C
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_ANYTHING: tuple[Reach, ...] = ((None, None),)
_KNOWN_MAPS = 10_000

# What to do with a table's rows: decode them, report why they cannot be, or pass over them.
Mapped = Layout | tuple[TableName, str] | None


class LogReader:
    def __init__(
        self,
        start: Cursor,
        end: Position | None,
        selection: Selection,
        charsets: dict[int, Charset],
        clock: Callable[[], datetime],
    ) -> None:
        self._start, self._end, self._selection, self._charsets, self._clock = start, end, selection, charsets, clock
        self._file, self._offset = start.position.file, start.position.offset
        self._file_created = start.file_created
        self._checksum = 0  # bytes at the end of each event
        self._known_maps: dict[bytes, Mapped] = {}
        self._tables: dict[bytes, Mapped] = {}  # by id, in this transaction
        self._whole_images: set[tuple[int, bytes]] = set()
        # The transaction that is open, if `_began` is not None.
        self._began: int | None = None
        self._explicit = False  # it ends in a commit, and not with its one statement
        self._commit_time = 0
        self._delivered = start.delivered
        self._xid: str | None = None
        self._prepared: dict[str, tuple[Reach, ...]] = {}
        # Gathered for the next segment. The first `_whole` events are of transactions that have ended.
        self._events: list[rows.RowEvent] = []
        self._gaps: list[Gap] = []
        self._whole = self._bytes = 0
        self._complete_through: datetime | None = None
        self._last_commit_time = 0
        self._handed_on = start

    def segments(self, blocks: Iterable[Block]) -> Iterator[Segment]:
        due = time.monotonic() + _LINGER_SECONDS
        for block in blocks:
            try:
                self._read(block)
            except (ValueError, LookupError, StopIteration, struct.error) as error:
                raise self._damaged(f"it cannot be parsed ({error!r})") from error
            if self._reached_end():
                yield self._whole_transactions()
                return
            # The parts of a large transaction share no segment with whole ones, and its end is announced at once.
            ended_large = self._handed_on.delivered and not self._delivered
            if ended_large or self._bytes >= SEGMENT_BYTES or time.monotonic() >= due:
                if not self._handed_on.delivered or ended_large:
                    yield self._whole_transactions()
                if self._bytes >= SEGMENT_BYTES:
                    yield self._part_of_a_transaction()
                due = time.monotonic() + _LINGER_SECONDS

    @property
    def _position(self) -> Position:
        return Position(self._file, self._offset if self._began is None else self._began)

    def _reached_end(self) -> bool:
        return self._end is not None and self._position >= self._end and not self._delivered

    def _whole_transactions(self) -> Segment:
        events, self._events, self._whole = self._events[: self._whole], self._events[self._whole :], 0
        self._bytes = sum(len(event[1]) for event in self._events)
        position = self._position
        gaps = [gap for gap in self._gaps if gap.position < position]
        self._gaps = self._gaps[len(gaps) :]
        if self._last_commit_time:
            self._complete(_EPOCH + timedelta(microseconds=self._last_commit_time))
        self._handed_on = Cursor(position, 0, self._file_created)
        return Segment(*pending.decode(events, gaps), self._handed_on, self._complete_through)

    def _part_of_a_transaction(self) -> Segment:
        assert self._began is not None
        decoded = pending.decode(self._events, self._gaps)
        self._events, self._gaps, self._bytes = [], [], 0
        self._delivered = self._offset - self._began
        self._handed_on = Cursor(self._position, self._delivered, self._file_created)
        return Segment(*decoded, self._handed_on, None)

    def _complete(self, through: datetime) -> None:
        self._complete_through = max(through, self._complete_through or through)

    def _read(self, block: Block) -> None:
        data, view, kind = block.data, memoryview(block.data), 0
        for packet, packet_end in pairwise(block.bounds):
            at = packet + HEADER + 1
            seconds, kind, size, ends_at = _EVENT.unpack_from(data, at)
            if kind in _HEARTBEATS:
                continue
            if kind in (_ROTATE, _FORMAT):
                self._file_event(kind, seconds, data[at:packet_end], ends_at)
            else:
                if size != packet_end - at or (self._offset + size) & 0xFFFFFFFF != ends_at:
                    raise self._damaged("its size or place is not what its header says")
                if self._checksum and zlib.crc32(view[at:packet_end]) != _CRC_OF_A_SOUND_EVENT:
                    raise self._damaged("its checksum is wrong")
                self._event(kind, seconds, data[at + _EVENT.size : packet_end - self._checksum])
                self._offset += size
            if self._end and self._began is None and self._reached_end():
                return
        if kind in _HEARTBEATS and self._began is None:  # the server had nothing more to send
            self._complete(self._clock() - timedelta(seconds=HEARTBEAT_SECONDS))

    def _event(self, kind: int, seconds: int, body: bytes) -> None:
        if kind in _ROWS:
            self._rows(kind, body)
        elif kind == _TABLE_MAP:
            described = body[8:]
            if described not in self._known_maps:
                self._learn(described)
            self._tables[body[:6]] = self._known_maps[described]
        elif kind == _XID:
            self._commit()
        elif kind in _GTIDS:
            if self._began is not None:
                raise self._damaged("a transaction starts before the last has ended")
            self._began = self._offset
            micros = 0 if kind == _TAGGED_GTID else int.from_bytes(body[_COMMIT_TIME], "little") & (1 << 55) - 1
            self._commit_time = micros or seconds * 1_000_000
        elif kind == _QUERY:
            name_length, settings_length = queries.HEAD.unpack_from(body)
            if body[queries.HEAD.size + settings_length + name_length + 1 :] == b"BEGIN":
                self._explicit = True
            else:
                self._query(queries.read_query(body, self._charsets))
        elif kind == _XA_PREPARE:
            if self._xid and not body[0]:  # not ONE PHASE
                self._prepared[self._xid] = self._touched()
            self._commit()
        elif kind not in _CHANGE_NOTHING:
            self._gap(_UNREAD.get(kind, f"The binlog holds an event of type {kind}, which is not supported yet."))
            if not self._explicit:
                self._commit()

    def _commit(self) -> None:
        self._began, self._explicit, self._delivered, self._xid = None, False, 0, None
        self._whole, self._last_commit_time = len(self._events), self._commit_time
        self._tables.clear()

    def _learn(self, described: bytes) -> None:
        if len(self._known_maps) >= _KNOWN_MAPS:
            self._known_maps.clear()
        body = Scanner(described)
        name = read_name(body)
        wanted = name in self._selection and name.database not in SYSTEM_DATABASES
        try:
            self._known_maps[described] = read_layout(name, body, self._charsets) if wanted else None
        except TableError as error:
            self._known_maps[described] = name, str(error)

    def _rows(self, kind: int, body: bytes) -> None:
        layout = self._tables[body[:6]]
        if layout is None:
            return
        if self._began is None:
            raise self._damaged("it holds rows outside any transaction")
        place = self._offset - self._began
        if place < self._delivered:
            return
        if isinstance(layout, tuple):
            self._gap(layout[1], ((layout[0].database, layout[0].table),))
            return
        code, columns = _ROWS[kind], len(layout.fields)
        maps_at = 8 + (body[8] | body[9] << 8) + (1 if columns < 251 else 3)
        images_at = maps_at + (columns + 7) // 8 * (2 if code == rows.UPDATE else 1)
        present = (columns, body[maps_at:images_at])
        if kind == _PARTIAL_UPDATE or self._xid or present not in self._whole_images:
            if reason := self._why_unusable(kind, *present):
                self._gap(reason, ((layout.table.database, layout.table.table),))
                return
            self._whole_images.add(present)
        event = (layout, body[images_at:], code, self._file, self._began, place + images_at, self._commit_time)
        self._events.append(event)
        self._bytes += len(body)

    def _why_unusable(self, kind: int, columns: int, bitmaps: bytes) -> str | None:
        if self._xid:
            return "An XA transaction changed it, and those are not supported yet."
        if kind == _PARTIAL_UPDATE:
            return "A session logged JSON as differences, which is not supported yet. Unset binlog_row_value_options."
        size, every = (columns + 7) // 8, (1 << columns) - 1
        if any(~int.from_bytes(bitmaps[at : at + size], "little") & every for at in range(0, len(bitmaps), size)):
            return "A session logged only some columns of its rows. Have it keep binlog_row_image=FULL."
        return None

    def _query(self, query: queries.Query) -> None:
        sql = query.sql
        if sql is None:
            self._gap("A statement in a character set that is not supported yet may have changed it.")
        elif sql == "COMMIT":
            self._explicit = False
        elif sql.startswith("ROLLBACK"):
            self._gap("A transaction logged rows and then rolled back, which is not supported yet.", self._touched())
            self._explicit = sql != "ROLLBACK"
        elif sql.startswith("XA "):
            self._xa(*sql.split(" ", 2)[1:])
        else:
            statement = read_statement(sql, query.database, query.backslash_escapes)
            if statement.is_ddl:
                self._gap(f"{statement.summary} was run on it, and DDL is not followed yet.", statement.reach)
            else:
                reason = f"A session logged {statement.summary} as text, not as rows. Have it keep binlog_format=ROW."
                self._gap(reason, statement.reach)
            self._explicit |= sql.endswith(" START TRANSACTION")  # CREATE TABLE ... SELECT
        if not self._explicit:
            self._commit()

    def _xa(self, step: str, xid: str) -> None:
        if step == "START":
            self._explicit, self._xid = True, xid
        elif step == "COMMIT":
            # Its rows were logged at PREPARE, perhaps before a copy that did not see them yet.
            reason = "An XA transaction may have changed it, and those are not supported yet."
            self._gap(reason, self._prepared.pop(xid, _ANYTHING))
        elif step == "ROLLBACK":
            self._prepared.pop(xid, None)

    def _touched(self) -> tuple[Reach, ...]:
        mapped = filter(None, self._tables.values())
        names = {one.table if isinstance(one, Layout) else one[0] for one in mapped}
        return tuple((name.database, name.table) for name in sorted(names))

    def _gap(self, reason: str, reach: tuple[Reach, ...] = _ANYTHING) -> None:
        for database, table in reach:
            gap = Gap(self._position, reason, database, table)
            if self._gaps[-1:] != [gap]:
                self._gaps.append(gap)

    def _file_event(self, kind: int, seconds: int, event: bytes, ends_at: int) -> None:
        """The server makes these two up when a dump starts, so neither need be where its header says."""
        if kind == _ROTATE:
            # The first one comes before the format description that says whether there are checksums.
            body = event[_EVENT.size : -4 if zlib.crc32(event) == _CRC_OF_A_SOUND_EVENT else None]
            file = file_number(body[8:].decode())
            if file != self._file:
                if self._began is not None:
                    raise self._damaged("the file ends inside a transaction")
                self._file, self._offset, self._file_created = file, int.from_bytes(body[:8], "little"), None
            return
        if self._file_created not in (None, seconds):
            raise SourceError(
                f"Binlog file {self._file} is not the one that was being read: the binlog was reset, or the server "
                "was restored. Following that is not supported yet. Start a pipeline with a new name and sink."
            )
        self._file_created, self._checksum = seconds, 4 if event[-5] else 0
        self._offset = max(self._offset, ends_at)

    def _damaged(self, how: str) -> SourceError:
        return SourceError(
            f"The event at offset {self._offset} of binlog file {self._file} is damaged: {how}. "
            "Check the file with mysqlbinlog."
        )
