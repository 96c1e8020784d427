"""Follows the binlog event by event, and hands it on in segments of whole transactions."""

import time
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from lakeflow_cdc.model.log.derivations import Derivation
from lakeflow_cdc.model.log.position import Cursor, Position
from lakeflow_cdc.model.log.schema_change import SchemaChange
from lakeflow_cdc.model.log.segment import Ddl, Gap, Segment
from lakeflow_cdc.sources.mysql.binlog import event_types, gtids, xa
from lakeflow_cdc.sources.mysql.binlog.events import UNREADABLE, Event, Events
from lakeflow_cdc.sources.mysql.binlog.images import Incomplete, cascades, read_images
from lakeflow_cdc.sources.mysql.binlog.pending import Decoded, Pending, row_fault, unreadable
from lakeflow_cdc.sources.mysql.binlog.queries import is_begin, read_query
from lakeflow_cdc.sources.mysql.binlog.schema_history import Mapped, SchemaHistory
from lakeflow_cdc.sources.mysql.binlog.table_map import Layout
from lakeflow_cdc.sources.mysql.binlog.text_writes import TextWrites
from lakeflow_cdc.sources.mysql.binlog.values.charsets import Charsets
from lakeflow_cdc.sources.mysql.ddl.context import Query
from lakeflow_cdc.sources.mysql.ddl.derivations import derivations_of
from lakeflow_cdc.sources.mysql.ddl.statements import Reach, Statement, read_statement
from lakeflow_cdc.sources.mysql.ddl.tokens import unquote
from lakeflow_cdc.sources.mysql.position.binlog_state import BinlogState
from lakeflow_cdc.sources.mysql.position.server_monitor import Opening, ServerMonitor
from lakeflow_cdc.sources.mysql.position.tracker import PositionTracker

SEGMENT_BYTES = 16 << 20
LINGER_SECONDS = 0.15
LONGEST_LINGER_SECONDS = 3.0  # while the reader is behind the log
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_ANYTHING: tuple[Reach, ...] = ((None, None),)


class LogReader:
    def __init__(
        self,
        events: Events,
        start: Cursor,
        end: Position | None,
        tables: SchemaHistory,
        undecided: xa.Undecided,
        charsets: Charsets,
        monitor: ServerMonitor | None,
        tracker: PositionTracker,
        writes: TextWrites,
    ) -> None:
        self._events, self._end, self._tables, self._charsets, self._writes = events, end, tables, charsets, writes
        self._pending, self._xa, self._tracker, self._monitor = Pending(), undecided, tracker, monitor
        self._handed_on, self._gathering_since = start, time.monotonic()
        # The transaction that is open, if `_began` is not None.
        self._began: int | None = None
        self._explicit = False  # it ends in a commit, and not with its one statement
        self._commit_time = 0
        self._opening: tuple[int, Opening] | None = None  # with the id of the server where it was made
        self._place = 0  # the bytes of its events so far, unpacked
        self._delivered = start.delivered
        self._mapped: dict[bytes, Mapped] = {}  # by table id
        self._savepoints: dict[str, int] = {}
        self._statements: list[Ddl] = []  # for the segment in which their transactions end
        self._derivations: list[Derivation] = []

    def segments(self) -> Iterator[Segment]:
        try:
            yield from self._follow(iter(self._events))
        except UNREADABLE as error:
            raise self._events.damaged(f"it cannot be parsed ({error!r})") from error

    def _follow(self, events: Iterator[Event]) -> Iterator[Segment]:
        row_kinds, maps, stream = event_types.ROWS, self._tables.maps, self._events
        end = self._end and (self._end.major, self._end.minor)  # a tuple, since it is compared for each transaction
        for kind, seconds, body in events:
            if kind in row_kinds:
                self._rows(kind, body)
            elif kind == event_types.TABLE_MAP:
                described = body[8:]
                known = maps[described] if described in maps else self._tables.learn(described, self._position)
                self._mapped[body[:6]] = known
            elif kind == event_types.XID:
                self._commit()
            elif kind == event_types.QUERY and is_begin(body):
                self._explicit = True
            elif kind < 0:
                yield from self._pause()
            elif kind == event_types.QUERY and (statement := self._as_ddl(seconds, body)):
                yield from self._ddl(statement)
            elif (committed := self._other(kind, seconds, body, events)) is not None:
                xid, work = committed
                self._explicit = True
                yield from self._follow(work)
                self._xa.forget(xid)
                self._commit()
            self._place += len(body)
            if self._began is None and end and (stream.file, stream.ended) >= end and not self._delivered:
                yield self._whole_transactions()
                return

    @property
    def _position(self) -> Position:
        return Position(self._events.file, self._events.ended if self._began is None else self._began)

    def _pause(self) -> Iterator[Segment]:
        # The parts of a large transaction share no segment with whole ones, and its end is announced at once.
        ended_large = self._handed_on.delivered and not self._delivered
        if ended_large or self._pending.is_full(SEGMENT_BYTES) or self._is_due():
            if not self._handed_on.delivered or ended_large:
                yield self._whole_transactions()
            if self._pending.has_large_transaction(SEGMENT_BYTES):
                self._delivered = self._place
                yield self._segment(self._pending.take_all(), self._delivered, None)
            self._gathering_since = time.monotonic()

    def _is_due(self) -> bool:
        """Each table in a segment has a fixed cost, so a backlog is read in fewer segments."""
        is_behind = self._monitor and self._monitor.is_ahead_of(self._position)
        return time.monotonic() - self._gathering_since >= (LONGEST_LINGER_SECONDS if is_behind else LINGER_SECONDS)

    def _whole_transactions(self, schema_changes: tuple[SchemaChange, ...] = ()) -> Segment:
        through = self._monitor.through(self._position) if self._monitor else None
        decoded = self._pending.take_whole(self._position)
        # A gap that is found now must lie in this segment, or a table could have passed it.
        misread = self._tables.audit(self._position) if self._position > self._handed_on.position else []
        segment = self._segment(decoded, 0, through)
        statements = tuple(one for one in self._statements if one.position < self._position)
        del self._statements[: len(statements)]
        return replace(segment, gaps=(*segment.gaps, *misread), schema_changes=schema_changes, statements=statements)

    def _segment(self, decoded: Decoded, delivered: int, through: datetime | None) -> Segment:
        changes, gaps, parent_changes, growths = decoded
        self._tables.count(growths)
        prepared = tuple(self._xa.positions.items())
        state = BinlogState(self._events.file_created, prepared, *self._tracker.at(self._position))
        self._handed_on = state.cursor_at(self._position, delivered)
        news, derivations, self._derivations = self._tables.news(self._position), tuple(self._derivations), []
        return replace(Segment(changes, gaps, self._handed_on, through, parent_changes, *news), derivations=derivations)

    def _commit(self) -> None:
        self._began, self._explicit, self._delivered = None, False, 0
        self._pending.whole = len(self._pending.events)
        if self._monitor and self._opening:
            self._monitor.commit(*self._opening)
        self._tracker.commit()
        self._mapped.clear()
        self._savepoints.clear()

    def _rows(self, kind: int, body: bytes) -> None:
        layout = self._mapped[body[:6]]
        if layout is None:
            return
        if self._began is None:
            raise self._events.damaged("it holds rows outside any transaction")
        if self._place < self._delivered:
            return
        if isinstance(layout, tuple):
            self._gap(layout[1], ((layout[0].database, layout[0].table),))
            return
        if layout.refusal:
            name = layout.table
            self._pending.add_gap(Gap(self._position, layout.refusal, name.database, name.table, cascades=False))
            if not layout.causes:
                return
        code = event_types.ROWS[kind]
        if code == event_types.INSERT and not layout.included and not layout.counted:
            return
        try:
            images = read_images(kind, body, layout)
        except Exception as error:
            cause = str(error) if isinstance(error, Incomplete) else row_fault(error)
            self._gap(unreadable(self._position, cause), ((layout.table.database, layout.table.table),))
            return
        event = (layout, images, code, self._events.file, self._began, self._place, self._commit_time, cascades(body))
        self._pending.events.append(event)

    def _other(
        self, kind: int, seconds: int, body: bytes, events: Iterator[Event]
    ) -> tuple[str, Iterator[Event]] | None:
        """Return the XA transaction that takes effect here, if one does."""
        if kind in event_types.GTIDS:
            if self._began is not None:
                raise self._events.damaged("a transaction starts before the last has ended")
            self._began, self._place = self._events.began, 0
            self._tracker.begin(self._events, kind, body)
            self._commit_time = gtids.commit_micros(kind, seconds, body)
            self._opening = self._events.server_id, (kind, seconds, body)
            if kind == event_types.MARIADB_GTID:
                self._explicit = gtids.stands_for_begin(body)
                return self._prepare(events) if gtids.stands_for_xa_start(body) else None
        elif kind == event_types.QUERY:
            query = read_query(body, self._charsets, seconds)
            if query.sql.startswith("XA START "):
                return self._prepare(events)
            if decision := xa.read_decision(query.sql):
                return self._decide(*decision)
            self._query(query)
        elif kind == event_types.ROTATE and self._began is not None:
            raise self._events.damaged("the file ends inside a transaction")
        elif kind not in event_types.CHANGE_NOTHING:
            incident = "MySQL logged an incident: it could not write some changes to the binlog."
            self._gap(
                incident if kind == event_types.INCIDENT else f"The binlog holds an event of the unknown type {kind}."
            )
            if not self._explicit:
                self._commit()
        return None

    def _as_ddl(self, seconds: int, body: bytes) -> Statement | None:
        query = read_query(body, self._charsets, seconds, self._events.flags)
        statement = None if query.sql.startswith(("SAVEPOINT ", "COMMIT")) else read_statement(query)
        return statement if statement and statement.is_ddl else None

    def _ddl(self, statement: Statement) -> Iterator[Segment]:
        """It gets a segment of its own, so that a table can take all that came before it first."""
        self._explicit |= statement.query.sql.endswith(" START TRANSACTION")  # CREATE TABLE ... SELECT
        found: list[SchemaChange | Gap] = []
        if self._place >= self._delivered and self._tables.is_concerned_by(statement):
            if not self._delivered:
                yield replace(self._whole_transactions(), precedes_ddl=True)
            found = self._tables.follow(statement, self._position)
            if reach := self._tables.included_in(statement):
                time = _EPOCH + timedelta(microseconds=self._commit_time)
                self._statements.append(Ddl(self._position, time, reach, statement.query.sql))
        self._derivations += derivations_of(statement, self._position, self._explicit)
        for one in found:
            if isinstance(one, Gap):
                self._pending.add_gap(one)
            elif self._explicit:  # it would share its transaction with rows
                reason = "It was made anew from a query."
                self._pending.add_gap(Gap(one.position, reason, one.table.database, one.table.table, "replaced"))
        if not self._explicit:
            self._commit()
            if found:
                yield self._whole_transactions(tuple(one for one in found if isinstance(one, SchemaChange)))

    def _prepare(self, events: Iterator[Event]) -> tuple[str, Iterator[Event]] | None:
        if xid := self._xa.prepare(events, self._position):
            return self._decide(xid, True)
        self._commit()
        return None

    def _decide(self, xid: str, commits: bool) -> tuple[str, Iterator[Event]] | None:
        if commits:
            if (work := self._xa.commit(xid)) is not None:
                return xid, work
            self._gap("An XA transaction was committed whose rows were purged, or lie long before where capture began.")
        self._xa.forget(xid)
        self._commit()
        return None

    def _query(self, query: Query) -> None:
        sql = query.sql
        if sql == "COMMIT":
            self._explicit = False
        elif sql.startswith("SAVEPOINT "):
            self._savepoints[unquote(sql.removeprefix("SAVEPOINT ")).lower()] = self._place
        elif sql.startswith("ROLLBACK"):
            self._roll_back(sql)
        else:
            statement = read_statement(query)
            reason = f"A session logged {statement.summary} as text, not as rows. Have it keep binlog_format=ROW."
            self._gap(reason, self._writes.reach(statement, self._position))
        if not self._explicit:
            self._commit()

    def _roll_back(self, sql: str) -> None:
        """Undone rows are logged if the transaction also wrote what cannot be undone, such as a MyISAM table."""
        place = 0 if sql == "ROLLBACK" else self._savepoints.get(unquote(sql.removeprefix("ROLLBACK TO ")).lower())
        names = {one.table if isinstance(one, Layout) else one[0] for one in self._mapped.values() if one}
        if place is not None and place >= self._delivered:
            self._pending.undo(place)
            names = {name for name in names if not self._tables.is_transactional(name)}
        if self._place >= self._delivered:  # else it was dealt with before that part was sent
            reach = tuple((name.database, name.table) for name in sorted(names))
            self._gap("A transaction logged rows and then rolled them back.", reach)
        self._explicit = sql != "ROLLBACK"

    def _gap(self, reason: str, reach: tuple[Reach, ...] = _ANYTHING) -> None:
        for database, table in reach:
            self._pending.add_gap(Gap(self._position, reason, database, table))
