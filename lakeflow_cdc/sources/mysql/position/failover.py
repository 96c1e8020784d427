"""Finds where a reader goes on: in the same log, at the same transaction of another server, or in another history."""

import zlib
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

from lakeflow_cdc.model.errors import SourceError
from lakeflow_cdc.model.log.position import Cursor, Epoch, Position
from lakeflow_cdc.sources.mysql.binlog import event_types, gtids
from lakeflow_cdc.sources.mysql.binlog.log_search import History
from lakeflow_cdc.sources.mysql.client.connection import Connection, reachable
from lakeflow_cdc.sources.mysql.config.keys import MySqlConfig
from lakeflow_cdc.sources.mysql.position import binlog_files, gtid_sets
from lakeflow_cdc.sources.mysql.position.binlog_state import BinlogState
from lakeflow_cdc.sources.mysql.position.replication import Role, role_of
from lakeflow_cdc.sources.protocol import ResumePoint


@dataclass(frozen=True)
class Survey:
    """What the hosts say of the server that is being read."""

    departure: str | None = None  # why capture must leave it
    rival: str | None = None  # the address of another primary, if each has transactions that the other lacks


@dataclass(frozen=True)
class _Server:
    connection: Connection

    @cached_property
    def role(self) -> Role:
        return role_of(self.connection)

    def executed(self) -> gtid_sets.Ranges:
        return gtid_sets.read_gtids(binlog_files.executed_gtids(self.connection) or "")

    def has_more_than(self, other: "_Server") -> bool:
        """Its own are read first, so that a replica of the other never seems to."""
        own = self.executed()
        return not gtid_sets.covers(theirs := other.executed(), own) and bool(theirs)

    def has_replaced(self, former: "_Server") -> bool:
        """A former primary may still answer, and so does a replica that has stopped. The changes go elsewhere then."""
        if self.connection.server == former.connection.server or former.role.follows:
            return False
        takes_writes = not (self.role.read_only or any(channel.runs for channel in self.role.channels))
        is_current = takes_writes or (self.role.follows and bool(former.role.channels))
        return is_current and self.has_more_than(former) and not former.has_more_than(self)


def find_resume_point(config: MySqlConfig, epoch: Epoch, cursor: Cursor, log_fingerprint: Cursor | None) -> ResumePoint:
    ahead = (
        log_fingerprint
        and log_fingerprint.position.epoch == epoch.number
        and log_fingerprint.position > cursor.position
    )
    places, found = (cursor, log_fingerprint) if log_fingerprint and ahead else (cursor,), []
    with _servers(config, epoch) as servers:
        for server in (one for one in servers if not any(other.has_replaced(one) for other in servers)):
            connection, is_primary = server.connection, server.role.is_primary
            if connection.server == epoch.server and all(map(_Log.of(config, connection).holds, places)):
                return ResumePoint(replace(epoch, host=connection.address), cursor, is_primary=is_primary)
            found.append(replace(_on_another_log(config, connection, epoch, cursor), is_primary=is_primary))
    return min(found, key=lambda one: bool(one.break_reason))


def survey(config: MySqlConfig, epoch: Epoch, refusing: set[str]) -> Survey:
    """It finds a departure where `find_handover` would choose another server. `refusing` is as for `reachable`."""
    with _servers(config, epoch, refusing) as servers:
        read = next((one for one in servers if one.connection.server == epoch.server), None)
        if read is None:  # it may only be refusing new connections
            has_moved = any(one.connection.address == epoch.host for one in servers)
            return Survey(f"The address {epoch.host} leads to another server now." if has_moved else None)
        others = [one for one in servers if one.connection.server != epoch.server]
        if heir := next((one for one in others if one.has_replaced(read)), None):
            return Survey(f"MySQL at {heir.connection.address} has gone further than {epoch.host}, which stands still.")
        rivals = (one for one in others if not read.role.follows and one.role.is_primary and one.has_more_than(read))
        return Survey(rival=next((one.connection.address for one in rivals), None))


@contextmanager
def _servers(config: MySqlConfig, epoch: Epoch, refusing: set[str] | None = None) -> Iterator[list[_Server]]:
    with ExitStack() as stack:
        yield [_Server(stack.enter_context(closing(connection))) for connection in reachable(config, epoch, refusing)]


def _on_another_log(config: MySqlConfig, connection: Connection, epoch: Epoch, cursor: Cursor) -> ResumePoint:
    connection.epoch = following = Epoch(epoch.number + 1, connection.server, epoch.timeline, connection.address)
    executed = BinlogState.of(cursor).executed
    if connection.server == epoch.server:  # which would give other transactions the GTIDs that were read
        outcome: Position | str = "has been restored, or has had its binlog reset"
    elif executed is None:
        outcome = "is another server, and GTIDs were off or not yet known"
    else:
        outcome = _Log.of(config, connection).after(gtid_sets.read_gtids(executed, by_server=True))
    if isinstance(outcome, Position):
        return ResumePoint(following, BinlogState(executed=executed).cursor_at(outcome))
    end = binlog_files.log_status(connection).position
    anew = replace(following, timeline=f"{connection.server} {end}")
    may_recover = connection.server != epoch.server
    return ResumePoint(anew, Cursor(end), f"MySQL at {connection.address} {outcome}.", may_recover)


@dataclass(frozen=True)
class _Log:
    connection: Connection
    history: History

    @classmethod
    def of(cls, config: MySqlConfig, connection: Connection) -> "_Log":
        return cls(connection, History.of(config, connection))

    def holds(self, cursor: Cursor) -> bool:
        """Whether it is the log that the cursor was read from. One that has purged that place is taken to be."""
        file, sizes = cursor.position.major, binlog_files.log_sizes(self.connection)
        if file < min(sizes):
            return True
        if cursor.position.minor > sizes.get(file, 0):
            return False
        state = BinlogState.of(cursor)
        if state.file_created is None and state.last is None:
            return True
        try:
            with self.history.events(
                Position(file, state.last[0] if state.last else binlog_files.FIRST_OFFSET)
            ) as events:
                for kind, seconds, body in events:
                    if kind == event_types.FORMAT and (state.last is None or state.file_created not in (None, seconds)):
                        return state.file_created == seconds
                    if state.last and kind >= 0 and kind not in event_types.CHANGE_NOTHING:
                        return kind in event_types.GTIDS and zlib.crc32(body) == state.last[1]
        except SourceError:  # no event starts there
            return False
        return False

    def after(self, done: gtid_sets.Ranges) -> Position | str:
        """The position that has exactly these transactions before it, or why there is none."""
        connection = self.connection
        executed, end = binlog_files.executed_gtids(connection), binlog_files.log_status(connection).position
        if executed is None:
            return "is another server, and has GTIDs off"
        if not gtid_sets.covers(gtid_sets.read_gtids(executed, by_server=True), done):
            return "lacks transactions that capture has read"
        for file, name in sorted(binlog_files.log_files(connection).items(), reverse=True):
            if gtid_sets.covers(
                done, passed := gtid_sets.read_gtids(binlog_files.gtids_before(connection, name), by_server=True)
            ):
                position = self._first_other(file, done, passed) or end
                return (
                    position
                    if gtid_sets.covers(passed, done)
                    else "has transactions of its own among those that capture has read"
                )
        return "has purged transactions that capture has not read"

    def _first_other(self, file: int, done: gtid_sets.Ranges, passed: gtid_sets.Ranges) -> Position | None:
        """Adds those before it to `passed`."""
        with self.history.events(Position(file, binlog_files.FIRST_OFFSET)) as events:
            for kind, _, body in events:
                if kind in event_types.GTIDS:
                    found = gtids.identity(kind, body, events.server_id)
                    if not found or not gtid_sets.covers(done, {found[0]: [found[1:]]}):
                        return Position(events.file, events.began)
                    gtid_sets.add(passed, *found)
        return None
