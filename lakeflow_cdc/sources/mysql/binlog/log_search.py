"""Searches other parts of the log than the one being followed, on a separate connection."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial

from lakeflow_cdc.model.log.position import Cursor, Epoch, Position
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.sources.mysql.binlog import event_types
from lakeflow_cdc.sources.mysql.binlog.dump import dump
from lakeflow_cdc.sources.mysql.binlog.events import UNREADABLE, Event, Events
from lakeflow_cdc.sources.mysql.binlog.queries import is_begin, read_query
from lakeflow_cdc.sources.mysql.binlog.values.charsets import Charsets
from lakeflow_cdc.sources.mysql.client.connection import Connect, Connection, connect
from lakeflow_cdc.sources.mysql.config.keys import MySqlConfig
from lakeflow_cdc.sources.mysql.ddl.statements import Statement, read_statement
from lakeflow_cdc.sources.mysql.position.binlog_files import FIRST_OFFSET, log_files


class LogSearch:
    """Random access to a server's binlog. Each search opens a new connection."""

    def __init__(self, connect: Connect, charsets: Charsets) -> None:
        self._connect, self._charsets = connect, charsets
        self._searched_to: Position | None = None
        self._ddl: list[tuple[Position, Statement]] = []

    @classmethod
    def of(cls, config: MySqlConfig, connection: Connection) -> "LogSearch":
        """Return a search of the server that `connection` is connected to."""
        epoch = replace(connection.epoch or Epoch.first(connection.server), host=connection.address)
        reconnect = partial(connect, config, epoch)
        return cls(reconnect, Charsets(connection, reconnect))

    def created(self, file: int) -> int:
        """Return the time at which a binlog file was created, in seconds."""
        with self.events(Position(file, FIRST_OFFSET)) as events:
            return next(seconds for kind, seconds, _ in events if kind == event_types.FORMAT)

    def is_redefined(self, name: TableName, start: Position, end: Position) -> bool:
        """Return whether DDL between the two positions may have changed the table."""
        return any(statement.redefines(name) for statement in self.ddl_between(start, end))

    def ddl_between(self, start: Position, end: Position) -> list[Statement]:
        """Return the DDL that redefines a table or removes stored code. `start` must not go back between calls."""
        unsearched = max(start, self._searched_to or start)
        self._ddl = [(position, statement) for position, statement in self._ddl if position >= start]
        if unsearched < end:
            self._ddl += self._search(unsearched, end)
            self._searched_to = end
        return [statement for position, statement in self._ddl if position < end]

    def has(self, position: Position) -> bool:
        """Return whether the server still has the position's binlog file."""
        with closing(self._connect()) as connection:
            return position.major in log_files(connection)

    @contextmanager
    def events(self, start: Position) -> Iterator[Events]:
        """Open the events from `start` to the end of the log."""
        with closing(self._connect()) as connection:
            events = Events(dump(connection, start, 0), Cursor(start))
            try:
                yield events
            except UNREADABLE as error:
                raise events.damaged(f"it cannot be parsed ({error!r})") from error

    def events_from(self, position: Position) -> Iterator[Event]:
        with self.events(position) as events:
            yield from events

    def events_before(self, end: Position) -> Iterator[tuple[Position, Event]]:
        """Yield the events before `end` in its file and the previous file, each with its transaction's position."""
        earlier = Position(end.major - 1, FIRST_OFFSET)
        began = earlier if self.has(earlier) else Position(end.major, FIRST_OFFSET)
        with self.events(began) as events:
            for event in events:
                if event[0] in event_types.GTIDS and (began := Position(events.file, events.began)) >= end:
                    return
                yield began, event

    def _search(self, start: Position, end: Position) -> Iterator[tuple[Position, Statement]]:
        with self.events(start) as events:
            for kind, _, body in events:
                if kind == event_types.QUERY and not is_begin(body):
                    statement = read_statement(read_query(body, self._charsets))
                    if statement.redefined or statement.removed_code:
                        yield Position(events.file, events.began), statement
                elif kind in event_types.GTIDS and Position(events.file, events.began) >= end:
                    return
