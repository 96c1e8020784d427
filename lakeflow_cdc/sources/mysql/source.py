"""MySQL as a `RereadableSource`."""

import random
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import ClassVar, Self

import pyarrow as pa

from lakeflow_cdc.model.errors import TransientError
from lakeflow_cdc.model.log.cascades import ForeignKey
from lakeflow_cdc.model.log.derivations import Derivation
from lakeflow_cdc.model.log.position import Cursor, Epoch, Position
from lakeflow_cdc.model.log.segment import Definitions, Segment
from lakeflow_cdc.model.names import Selection, TableName
from lakeflow_cdc.model.problems import Problem
from lakeflow_cdc.model.schema.source_types import Declared
from lakeflow_cdc.sources.mysql.binlog.dump import dump
from lakeflow_cdc.sources.mysql.binlog.events import Events
from lakeflow_cdc.sources.mysql.binlog.log_search import LogSearch
from lakeflow_cdc.sources.mysql.binlog.reader import LogReader
from lakeflow_cdc.sources.mysql.binlog.schema_entries import SchemaEntry, describe_missing
from lakeflow_cdc.sources.mysql.binlog.schema_history import SchemaHistory
from lakeflow_cdc.sources.mysql.binlog.text_writes import TextWrites
from lakeflow_cdc.sources.mysql.binlog.values import json_columns
from lakeflow_cdc.sources.mysql.binlog.values.charsets import Charsets
from lakeflow_cdc.sources.mysql.binlog.xa import UndecidedXa
from lakeflow_cdc.sources.mysql.checks import retention
from lakeflow_cdc.sources.mysql.checks import server as server_checks
from lakeflow_cdc.sources.mysql.client.connection import Connection, connect
from lakeflow_cdc.sources.mysql.config.keys import MySqlConfig
from lakeflow_cdc.sources.mysql.config.url import URL_FORM
from lakeflow_cdc.sources.mysql.position import binlog_files
from lakeflow_cdc.sources.mysql.position.binlog_state import BinlogState
from lakeflow_cdc.sources.mysql.position.failover import find_resume_point
from lakeflow_cdc.sources.mysql.position.server_monitor import ServerMonitor
from lakeflow_cdc.sources.mysql.position.start import StartFinder
from lakeflow_cdc.sources.mysql.position.tracker import PositionTracker
from lakeflow_cdc.sources.mysql.schema import catalog
from lakeflow_cdc.sources.mysql.schema.to_lake import key_names
from lakeflow_cdc.sources.mysql.snapshot import visibility
from lakeflow_cdc.sources.mysql.snapshot.table_reader import MySqlTableReader
from lakeflow_cdc.sources.mysql.snapshot.xa_commits import wait_for_xa_commits
from lakeflow_cdc.sources.protocol import RereadableSource, ResumePoint, Rules, TableSession, TableSize
from lakeflow_cdc.sources.source_type import SourceType

_CAPTURE = 0  # capture's number among the readers of the binlog


class MySqlSession(TableSession):
    """One connection to a MySQL or MariaDB server."""

    def __init__(self, connection: Connection, config: MySqlConfig, rules: Rules, max_rows: int | None = None) -> None:
        self._max_rows = max_rows
        self._connection, self._config, self._selection, self._rules = connection, config, config.selection, rules

    @property
    def server(self) -> str:
        return self._connection.server

    def now(self) -> datetime:
        return datetime.fromisoformat(self._connection.value("SELECT UTC_TIMESTAMP(6)")).replace(tzinfo=UTC)

    def may_be_restored(self, position: Position, time: datetime | None) -> bool:
        """Look for a restart since the position: a restore restarts the server, which begins a new binlog file."""
        now = self.position()
        is_later_file = now.epoch == position.epoch and now.major != position.major
        return is_later_file and (time is None or self._started_at() >= time.replace(microsecond=0))

    def _started_at(self) -> datetime:
        [(_, seconds)] = self._connection.query("SHOW GLOBAL STATUS LIKE 'Uptime'")
        return self.now() - timedelta(seconds=int(seconds))

    def position(self) -> Position:
        return binlog_files.log_status(self._connection).position

    def start_position(self) -> Position:
        if self._config.start == "snapshot":
            return self.position()
        return StartFinder(self._connection, LogSearch.of(self._config, self._connection)).find(self._config.start)

    def oldest_position(self) -> Position:
        return Position(min(binlog_files.log_files(self._connection)), binlog_files.FIRST_OFFSET)

    def log_retention_seconds(self) -> float:
        return retention.retention_seconds(self._connection)

    def wait_until_visible(self) -> bool:
        connection = self._connection
        return visibility.wait_until_visible(connection) and wait_for_xa_commits(connection, self._config)

    def begin_snapshot(self) -> None:
        visibility.begin_snapshot(self._connection)

    def tables(self) -> list[TableName]:
        return catalog.list_included(self._connection, self._selection)

    def catalog(self) -> dict[TableName, list[str]]:
        return catalog.list_columns(self._connection)

    def is_access_denied(self, name: TableName) -> bool:
        return catalog.is_denied(self._connection, name)

    def definitions(self) -> Definitions:
        """Return the current definition of each included table, in its stored form."""
        return {name: entry.encode() for name, entry in describe_missing(self._connection, self._selection, {}).items()}

    def size(self, name: TableName) -> TableSize:
        return catalog.size(self._connection, name)

    def table(self, name: TableName) -> MySqlTableReader:
        return MySqlTableReader(self._connection, name, self._rules(name), self._max_rows)


@dataclass(frozen=True)
class MySqlSource(RereadableSource):
    """A MySQL or MariaDB server, with the other hosts that may take its place after a failover."""

    visibility_advice: ClassVar[str] = (
        "Look for a stalled commit, such as a semi-synchronous one. On a busy server, turn GTIDs on."
    )

    name: str
    config: MySqlConfig
    rules: Rules
    epoch: Epoch | None = None  # set by `for_epoch`
    max_rows: int | None = None  # set by `sampled`

    @property
    def selection(self) -> Selection:
        return self.config.selection

    def problems(self) -> list[Problem]:
        return server_checks.find_problems(self.name, self.config)

    def failover_problems(self) -> list[Problem]:
        return list(server_checks.failover_problems(self.name, self.config))

    def for_epoch(self, epoch: Epoch) -> Self:
        return replace(self, epoch=epoch)

    def sampled(self, rows: int) -> Self:
        return replace(self, max_rows=rows)

    def beginning(self) -> tuple[str, Cursor, Definitions]:
        with self.connect() as session:
            start = self.for_epoch(Epoch.first(session.server)).log_fingerprint(session.start_position())
            return session.server, start, session.definitions()

    def log_fingerprint(self, position: Position) -> Cursor:
        with closing(connect(self.config, self.epoch)) as connection:
            return BinlogState(LogSearch.of(self.config, connection).created(position.major)).cursor_at(position)

    def moved_fingerprint(self, earlier: Cursor, position: Position) -> Cursor | None:
        return replace(earlier, position=position) if position.major == earlier.position.major else None

    def log_bytes_between(self, start: Position, end: Position) -> int | None:
        return end.minor - start.minor if start.major == end.major else None

    def resume_point(self, epoch: Epoch, cursor: Cursor, log_fingerprint: Cursor | None) -> ResumePoint:
        return find_resume_point(self.config, epoch, cursor, log_fingerprint)

    def is_settled_at(self, definition: str, position: Position) -> bool:
        return SchemaEntry.decode(definition).latest <= position

    @contextmanager
    def connect(self) -> Iterator[MySqlSession]:
        with closing(connect(self.config, self.epoch)) as connection:
            yield MySqlSession(connection, self.config, self.rules, self.max_rows)

    def changes(self, start: Cursor, end: Position | None, known: Definitions) -> Generator[Segment, None, None]:
        return self._read_log(start, end, self.selection, _CAPTURE, known)

    def changes_between(
        self, start: Position, end: Position, selection: Selection, reader: int | None
    ) -> Generator[Segment, None, None]:
        return self._read_log(Cursor(start), end, selection, reader, {})

    def _read_log(
        self, start: Cursor, end: Position | None, selection: Selection, reader: int | None, known: Definitions
    ) -> Generator[Segment, None, None]:
        """Assemble a binlog reader and yield its segments. Only capture monitors the server and looks up GTIDs."""
        reconnect = partial(connect, self.config, self.epoch)
        with ExitStack() as stack:
            connection, monitor = stack.enter_context(closing(reconnect())), None
            if reader == _CAPTURE:
                monitor = stack.enter_context(closing(ServerMonitor(self.config, connection, start.position, not end)))
                end = end and monitor.far_enough(end)
            charsets = Charsets(connection, reconnect)
            history = LogSearch(reconnect, charsets)
            tables = SchemaHistory(start.position, known, selection, self.rules, reconnect, history, charsets)
            tables.complete(connection)
            tracker = PositionTracker(start, connection if reader == _CAPTURE else None)
            events = Events(dump(connection, start.position, self._server_id(reader)), start)
            # A chunk's reader does not search for an earlier XA PREPARE. It leaves that transaction to capture.
            undecided = UndecidedXa(start, history, looks_back=reader == _CAPTURE)
            writes = TextWrites(reconnect, history)
            log = LogReader(events, start, end, tables, undecided, charsets, monitor, tracker, writes)
            for segment in log.segments():
                yield replace(segment, changes=(), parent_changes=()) if self.max_rows else segment
                del segment  # frees the segment before the next one is gathered
            if reader is None and end and Position(events.file, events.ended) < end:
                raise TransientError("MySQL ended the binlog stream before its last commits were flushed.")

    def derivations(self, start: Position) -> list[Derivation]:
        with self.connect() as session:
            end = session.position()
        segments = self.changes_between(start, end, Selection(()), 1) if start < end else ()
        return [derivation for segment in segments for derivation in segment.derivations]

    def decode(self, rows: pa.Table) -> pa.Table:
        return json_columns.decode_columns(rows)

    def declared_in(self, definition: str) -> Declared:
        table = SchemaEntry.decode(definition).table
        return Declared(
            types={column.name: column.declared for column in table.columns},
            key=key_names(table, self.rules(table.name)),
            generated=table.generated,
        )

    def foreign_keys_in(self, definition: str) -> tuple[ForeignKey, ...]:
        return SchemaEntry.decode(definition).table.foreign_keys

    def _server_id(self, reader: int | None) -> int:
        """Return the reader's id. The server drops a binlog connection when another comes with the same nonzero id."""
        if reader is None:
            return 0
        if self.config.server_id is None:
            return random.SystemRandom().randrange(2**30, 2**31)
        first, last = self.config.server_id
        return first if reader == _CAPTURE else first + 1 + (reader - 1) % (last - first)


MYSQL = SourceType(MySqlConfig, lambda name, config, rules, _: MySqlSource(name, config, rules), URL_FORM)
