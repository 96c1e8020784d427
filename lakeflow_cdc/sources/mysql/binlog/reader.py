"""Follows the binlog event by event, and yields it in segments of whole transactions."""

import time
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from lakeflow_cdc.model.log.derivations import Derivation
from lakeflow_cdc.model.log.position import Cursor, Position
from lakeflow_cdc.model.log.schema_change import SchemaChange
from lakeflow_cdc.model.log.segment import Ddl, Gap, Segment
from lakeflow_cdc.sources.group_limits import LINGER_SECONDS, LONGEST_LINGER_SECONDS, SEGMENT_BYTES
from lakeflow_cdc.sources.mysql.binlog import event_types, gtids, xa
from lakeflow_cdc.sources.mysql.binlog.events import UNREADABLE, Event, Events
from lakeflow_cdc.sources.mysql.binlog.images import IncompleteRowsError, cascades, read_images
from lakeflow_cdc.sources.mysql.binlog.pending import Decoded, Pending, row_fault, unreadable
from lakeflow_cdc.sources.mysql.binlog.queries import is_begin, read_query
from lakeflow_cdc.sources.mysql.binlog.runs import Run
from lakeflow_cdc.sources.mysql.binlog.schema_history import Mapped, SchemaHistory
from lakeflow_cdc.sources.mysql.binlog.table_map import RowLayout
from lakeflow_cdc.sources.mysql.binlog.text_writes import TextWrites
from lakeflow_cdc.sources.mysql.binlog.values.charsets import Charsets
from lakeflow_cdc.sources.mysql.ddl.context import LoggedQuery
from lakeflow_cdc.sources.mysql.ddl.derivations import derivations_of
from lakeflow_cdc.sources.mysql.ddl.statements import Reach, Statement, read_statement
from lakeflow_cdc.sources.mysql.ddl.tokens import unquote
from lakeflow_cdc.sources.mysql.position.binlog_state import BinlogState
from lakeflow_cdc.sources.mysql.position.server_monitor import Opening, ServerMonitor
from lakeflow_cdc.sources.mysql.position.tracker import PositionTracker

_UNIX_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_ANYTHING: tuple[Reach, ...] = ((None, None),)


class LogReader:
    """The state machine that turns binlog events into segments.

    Row events are buffered undecoded. At each pause in the stream, the reader yields a segment if the buffer is full or
    has lingered long enough. DDL gets a separate segment, and a very large transaction is yielded in parts.
    """

    def __init__(
        self,
        events: Events,
        start: Cursor,
        end: Position | None,
        tables: SchemaHistory,
        undecided: xa.UndecidedXa,
        charsets: Charsets,
        monitor: ServerMonitor | None,
        tracker: PositionTracker,
        writes: TextWrites,
    ) -> None:
        self._events, self._end, self._tables, self._charsets, self._writes = events, end, tables, charsets, writes
        self._pending, self._xa, self._tracker, self._monitor = Pending(), undecided, tracker, monitor
        self._last_cursor, self._buffering_since = start, time.monotonic()
        # The open transaction. `_began` is its offset, or None between transactions.
        self._began: int | None = None
        self._explicit = False  # it ends with a commit event, and not with its only statement
        self._commit_time = 0
        self._opening: tuple[int, Opening] | None = None  # the id of the originating server, and the GTID event
        self._sequence = 0  # the unpacked bytes of its events so far, which order its rows
        self._delivered = start.delivered  # the sequence number up to which it has been yielded in parts
        self._mapped: dict[bytes, Mapped] = {}  # by table id
        self._savepoints: dict[str, int] = {}
        self._statements: list[Ddl] = []  # for the segment in which their transactions end
        self._derivations: list[Derivation] = []

    def segments(self) -> Iterator[Segment]:
        """Yield segments up to the end position, or forever if there is none."""
        try:
            yield from self._follow(iter(self._events))
        except UNREADABLE as error:
            raise self._events.damaged(f"it cannot be parsed ({error!r})") from error

    def _follow(self, events: Iterator[Event]) -> Iterator[Segment]:
        """Handle each event. This is the hot loop, so the commonest types come first."""
        row_kinds, stream = event_types.ROWS, self._events
        end = self._end and (self._end.major, self._end.minor)  # a tuple, since it is compared for each transaction
        for kind, seconds, body in events:
            if kind in row_kinds:
                self._rows(kind, body)
            elif kind == event_types.TABLE_MAP:
                self._table_map(body[:6], body[8:])
            elif kind == event_types.XID:
                self._commit()
                while run := stream.take_run(self._end):
                    self._follow_run(run)
            elif kind == event_types.QUERY and is_begin(body):
                self._explicit = True
            elif kind < 0:  # `event_types.PAUSE`, which `Events` yields after each block
                yield from self._pause()
            elif kind == event_types.QUERY and (statement := self._as_ddl(seconds, body)):
                yield from self._ddl(statement)
            elif (committed := self._other_event(kind, seconds, body, events)) is not None:
                xid, work = committed
                self._explicit = True
                yield from self._follow(work)
                self._xa.forget(xid)
                self._commit()
            self._sequence += len(body)
            if self._began is None and end and (stream.file, stream.ended) >= end and not self._delivered:
                yield self._whole_transactions()
                return

    def _follow_run(self, run: Run) -> None:
        """Handle a run of plain transactions, with the same outcome as if `_follow` had seen each of their events."""
        data, stream = run.data, self._events
        for kind, start, stop, stream.began, began, self._sequence, self._commit_time in run.work:
            if began != self._began:
                self._began = began
                self._mapped.clear()
            if kind == event_types.TABLE_MAP:
                self._table_map(data[start : start + 6], data[start + 8 : stop])
            else:
                self._rows(kind, data[start:stop])
        kind, _, body = run.last_opening
        stream.began, self._opening = run.last_began, (run.server_id, run.last_opening)
        self._tracker.begin(stream, kind, body, earlier=run.transactions - 1)
        self._commit()

    def _table_map(self, table_id: bytes, map_bytes: bytes) -> None:
        maps = self._tables.maps
        self._mapped[table_id] = maps[map_bytes] if map_bytes in maps else self._tables.learn(map_bytes, self._position)

    @property
    def _position(self) -> Position:
        """The start of the open transaction, or the end of the last event if none is open."""
        return Position(self._events.file, self._events.ended if self._began is None else self._began)

    def _pause(self) -> Iterator[Segment]:
        """Yield the segments that are due at a pause in the stream."""
        # The parts of a large transaction share no segment with whole ones, and its end is announced at once.
        ended_large = self._last_cursor.delivered and not self._delivered
        if ended_large or self._pending.is_full(SEGMENT_BYTES) or self._is_due():
            if not self._last_cursor.delivered or ended_large:
                yield self._whole_transactions()
            if self._pending.has_large_transaction(SEGMENT_BYTES):
                self._delivered = self._sequence
                yield self._segment(self._pending.take_all(), self._delivered, None)
            self._buffering_since = time.monotonic()

    def _is_due(self) -> bool:
        """Return whether the buffer has lingered long enough.

        Each table in a segment has a fixed cost, so a backlog is read in fewer segments.
        """
        is_behind = self._monitor and self._monitor.is_ahead_of(self._position)
        return time.monotonic() - self._buffering_since >= (LONGEST_LINGER_SECONDS if is_behind else LINGER_SECONDS)

    def _whole_transactions(self, schema_changes: tuple[SchemaChange, ...] = ()) -> Segment:
        """Return a segment of the buffered transactions that have ended."""
        through = self._monitor.through(self._position) if self._monitor else None
        decoded = self._pending.take_whole(self._position)
        # A gap that is found now must lie in this segment, or a table could have passed it.
        misread = self._tables.audit(self._position) if self._position > self._last_cursor.position else []
        segment = self._segment(decoded, 0, through)
        statements = tuple(ddl for ddl in self._statements if ddl.position < self._position)
        del self._statements[: len(statements)]
        return replace(segment, gaps=(*segment.gaps, *misread), schema_changes=schema_changes, statements=statements)

    def _segment(self, decoded: Decoded, delivered: int, through: datetime | None) -> Segment:
        changes, gaps, parent_changes, growths = decoded
        self._tables.count(growths)
        prepared = tuple(self._xa.positions.items())
        state = BinlogState(self._events.file_created, prepared, *self._tracker.at(self._position))
        self._last_cursor = state.cursor_at(self._position, delivered)
        updates = self._tables.take_updates(self._position)
        derivations, self._derivations = tuple(self._derivations), []
        segment = Segment(changes, gaps, self._last_cursor, through, parent_changes, *updates)
        return replace(segment, derivations=derivations)

    def _commit(self) -> None:
        self._began, self._explicit, self._delivered = None, False, 0
        self._pending.whole = len(self._pending.events)
        if self._monitor and self._opening:
            self._monitor.commit(*self._opening)
        self._tracker.commit()
        self._mapped.clear()
        self._savepoints.clear()

    def _rows(self, kind: int, body: bytes) -> None:
        """Buffer a row event, or record a gap if its rows cannot be read."""
        layout = self._mapped[body[:6]]
        if layout is None:
            return
        if self._began is None:
            raise self._events.damaged("it holds rows outside any transaction")
        if self._sequence < self._delivered:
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
            cause = str(error) if isinstance(error, IncompleteRowsError) else row_fault(error)
            self._gap(unreadable(self._position, cause), ((layout.table.database, layout.table.table),))
            return
        file = self._events.file
        event = (layout, images, code, file, self._began, self._sequence, self._commit_time, cascades(body))
        self._pending.events.append(event)

    def _other_event(
        self, kind: int, seconds: int, body: bytes, events: Iterator[Event]
    ) -> tuple[str, Iterator[Event]] | None:
        """Handle any less common event. Return the id and events of an XA transaction that takes effect here."""
        if kind in event_types.GTIDS:
            if self._began is not None:
                raise self._events.damaged("a transaction starts before the last has ended")
            self._began, self._sequence = self._events.began, 0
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
        """Follow a DDL statement. It gets a separate segment, so that a table can first apply all earlier changes."""
        self._explicit |= statement.query.sql.endswith(" START TRANSACTION")  # CREATE TABLE ... SELECT
        outcomes: list[SchemaChange | Gap] = []
        if self._sequence >= self._delivered and self._tables.is_concerned_by(statement):
            if not self._delivered:
                yield replace(self._whole_transactions(), precedes_ddl=True)
            outcomes = self._tables.follow(statement, self._position)
            if reach := self._tables.included_in(statement):
                time = _UNIX_EPOCH + timedelta(microseconds=self._commit_time)
                self._statements.append(Ddl(self._position, time, reach, statement.query.sql))
        self._derivations += derivations_of(statement, self._position, self._explicit)
        for outcome in outcomes:
            if isinstance(outcome, Gap):
                self._pending.add_gap(outcome)
            elif self._explicit:  # the schema change would share its transaction with rows
                name, reason = outcome.table, "It was made anew from a query."
                self._pending.add_gap(Gap(outcome.position, reason, name.database, name.table, "replaced"))
        if not self._explicit:
            self._commit()
            if outcomes:
                schema_changes = tuple(outcome for outcome in outcomes if isinstance(outcome, SchemaChange))
                yield self._whole_transactions(schema_changes)

    def _prepare(self, events: Iterator[Event]) -> tuple[str, Iterator[Event]] | None:
        """Set an XA transaction's events aside. Return its id and events if it commits in one phase."""
        if xid := self._xa.prepare(events, self._position):
            return self._decide(xid, True)
        self._commit()
        return None

    def _decide(self, xid: str, commits: bool) -> tuple[str, Iterator[Event]] | None:
        """Follow an XA COMMIT or XA ROLLBACK. Return the transaction's id and events if they take effect."""
        if commits:
            if (work := self._xa.commit(xid)) is not None:
                return xid, work
            self._gap("An XA transaction was committed whose rows were purged, or lie long before where capture began.")
        self._xa.forget(xid)
        self._commit()
        return None

    def _query(self, query: LoggedQuery) -> None:
        """Handle a statement that is not DDL: transaction control, or a write that was logged as text."""
        sql = query.sql
        if sql == "COMMIT":
            self._explicit = False
        elif sql.startswith("SAVEPOINT "):
            self._savepoints[unquote(sql.removeprefix("SAVEPOINT ")).lower()] = self._sequence
        elif sql.startswith("ROLLBACK"):
            self._roll_back(sql)
        else:
            statement = read_statement(query)
            reason = f"A session logged {statement.summary} as text, not as rows. Have it keep binlog_format=ROW."
            self._gap(reason, self._writes.reach(statement, self._position))
        if not self._explicit:
            self._commit()

    def _roll_back(self, sql: str) -> None:
        """Drop the rows that a ROLLBACK undoes, and record a gap for each table where that is not possible.

        Undone rows are logged if the transaction also wrote what cannot be undone, such as a MyISAM table.
        """
        sequence = 0 if sql == "ROLLBACK" else self._savepoints.get(unquote(sql.removeprefix("ROLLBACK TO ")).lower())
        names = {
            mapped.table if isinstance(mapped, RowLayout) else mapped[0] for mapped in self._mapped.values() if mapped
        }
        if sequence is not None and sequence >= self._delivered:
            self._pending.undo(sequence)
            names = {name for name in names if not self._tables.is_transactional(name)}
        if self._sequence >= self._delivered:  # otherwise this rollback was handled before its part was sent
            reach = tuple((name.database, name.table) for name in sorted(names))
            self._gap("A transaction logged rows and then rolled them back.", reach)
        self._explicit = sql != "ROLLBACK"

    def _gap(self, reason: str, reach: tuple[Reach, ...] = _ANYTHING) -> None:
        for database, table in reach:
            self._pending.add_gap(Gap(self._position, reason, database, table))
