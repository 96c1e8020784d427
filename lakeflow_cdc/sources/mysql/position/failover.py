"""Finds where capture resumes: in the same log, at the same transaction on another server, or on a new timeline."""

import zlib
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

from lakeflow_cdc.model.errors import SourceError
from lakeflow_cdc.model.log.position import Cursor, Epoch, Position
from lakeflow_cdc.sources.mysql.binlog import event_types, gtids
from lakeflow_cdc.sources.mysql.binlog.log_search import LogSearch
from lakeflow_cdc.sources.mysql.client.connection import Connection, reachable
from lakeflow_cdc.sources.mysql.config.keys import MySqlConfig
from lakeflow_cdc.sources.mysql.position import binlog_files, gtid_sets
from lakeflow_cdc.sources.mysql.position.binlog_state import BinlogState
from lakeflow_cdc.sources.mysql.position.replication import Role, role_of
from lakeflow_cdc.sources.protocol import ResumePoint


@dataclass(frozen=True)
class Survey:
    """What a check of all hosts shows about the server that capture reads."""

    departure: str | None = None  # why capture must leave the server
    rival: str | None = None  # the address of another primary, if each server has transactions that the other lacks


@dataclass(frozen=True)
class _Server:
    """A host that answers, and so a candidate for capture to read."""

    connection: Connection

    @cached_property
    def role(self) -> Role:
        return role_of(self.connection)

    def executed(self) -> gtid_sets.Ranges:
        return gtid_sets.read_gtids(binlog_files.executed_gtids(self.connection) or "")

    def has_more_than(self, peer: "_Server") -> bool:
        """Return whether this server has transactions that the peer lacks.

        This server's GTIDs are read first, so that a replica of the peer never seems to be ahead.
        """
        executed = self.executed()
        return not gtid_sets.covers(peer_executed := peer.executed(), executed) and bool(peer_executed)

    def has_replaced(self, former: "_Server") -> bool:
        """Return whether new changes arrive at this server instead of at `former`.

        Answering proves nothing: a former primary may still answer, and so does a replica that has stopped.
        """
        if self.connection.server == former.connection.server or former.role.follows:
            return False
        takes_writes = not (self.role.read_only or any(channel.runs for channel in self.role.channels))
        is_current = takes_writes or (self.role.follows and bool(former.role.channels))
        return is_current and self.has_more_than(former) and not former.has_more_than(self)


def find_resume_point(config: MySqlConfig, epoch: Epoch, cursor: Cursor, log_fingerprint: Cursor | None) -> ResumePoint:
    """Return a resume point in the same log if possible, and otherwise on the server that best continues that log."""
    is_fingerprint_ahead = (
        log_fingerprint
        and log_fingerprint.position.epoch == epoch.number
        and log_fingerprint.position > cursor.position
    )
    cursors, candidates = (cursor, log_fingerprint) if log_fingerprint and is_fingerprint_ahead else (cursor,), []
    with _servers(config, epoch) as servers:
        for server in (host for host in servers if not any(peer.has_replaced(host) for peer in servers)):
            connection, is_primary = server.connection, server.role.is_primary
            if connection.server == epoch.server and all(map(_Log.of(config, connection).contains, cursors)):
                return ResumePoint(replace(epoch, host=connection.address), cursor, is_primary=is_primary)
            candidates.append(replace(_on_another_log(config, connection, epoch, cursor), is_primary=is_primary))
    return min(candidates, key=lambda candidate: bool(candidate.break_reason))


def survey(config: MySqlConfig, epoch: Epoch, refusing: set[str]) -> Survey:
    """Check all hosts, and report a departure if `find_resume_point` would choose another server.

    An address that refuses the connection is added to `refusing`.
    """
    with _servers(config, epoch, refusing) as servers:
        current = next((host for host in servers if host.connection.server == epoch.server), None)
        if current is None:  # the current server may only be refusing new connections
            has_moved = any(host.connection.address == epoch.host for host in servers)
            return Survey(f"The address {epoch.host} leads to another server now." if has_moved else None)
        peers = [host for host in servers if host.connection.server != epoch.server]
        if successor := next((host for host in peers if host.has_replaced(current)), None):
            return Survey(
                f"MySQL at {successor.connection.address} has gone further than {epoch.host}, which stands still."
            )
        rivals = (
            host for host in peers if not current.role.follows and host.role.is_primary and host.has_more_than(current)
        )
        return Survey(rival=next((host.connection.address for host in rivals), None))


@contextmanager
def _servers(config: MySqlConfig, epoch: Epoch, refusing: set[str] | None = None) -> Iterator[list[_Server]]:
    with ExitStack() as stack:
        yield [_Server(stack.enter_context(closing(connection))) for connection in reachable(config, epoch, refusing)]


def _on_another_log(config: MySqlConfig, connection: Connection, epoch: Epoch, cursor: Cursor) -> ResumePoint:
    """Begin the next epoch on this server: at the same transaction if GTIDs find it, or else at the log's end."""
    connection.epoch = next_epoch = Epoch(epoch.number + 1, connection.server, epoch.timeline, connection.address)
    executed = BinlogState.of(cursor).executed
    if connection.server == epoch.server:  # a restored server reuses the GTIDs that were read
        outcome: Position | str = "has been restored, or has had its binlog reset"
    elif executed is None:
        outcome = "is another server, and GTIDs were off or not yet known"
    else:
        outcome = _Log.of(config, connection).after(gtid_sets.read_gtids(executed, by_server=True))
    if isinstance(outcome, Position):
        return ResumePoint(next_epoch, BinlogState(executed=executed).cursor_at(outcome))
    end = binlog_files.log_status(connection).position
    new_timeline = replace(next_epoch, timeline=f"{connection.server} {end}")
    may_recover = connection.server != epoch.server
    return ResumePoint(new_timeline, Cursor(end), f"MySQL at {connection.address} {outcome}.", may_recover)


@dataclass(frozen=True)
class _Log:
    """One server's binlog, in which a cursor or a GTID set can be looked up."""

    connection: Connection
    history: LogSearch

    @classmethod
    def of(cls, config: MySqlConfig, connection: Connection) -> "_Log":
        return cls(connection, LogSearch.of(config, connection))

    def contains(self, cursor: Cursor) -> bool:
        """Return whether the cursor was read from this log. If the log has purged the cursor's file, assume so."""
        file, sizes = cursor.position.major, binlog_files.log_sizes(self.connection)
        if file < min(sizes):
            return True
        if cursor.position.minor > sizes.get(file, 0):
            return False
        state = BinlogState.of(cursor)
        if state.file_created is None and state.last is None:
            return True
        start = Position(file, state.last[0] if state.last else binlog_files.FIRST_OFFSET)
        try:
            with self.history.events(start) as events:
                for kind, seconds, body in events:
                    if kind == event_types.FORMAT and (state.last is None or state.file_created not in (None, seconds)):
                        return state.file_created == seconds
                    if state.last and kind >= 0 and kind not in event_types.CHANGE_NOTHING:
                        return kind in event_types.GTIDS and zlib.crc32(body) == state.last[1]
        except SourceError:  # no event starts there
            return False
        return False

    def after(self, done: gtid_sets.Ranges) -> Position | str:
        """Return the position that has exactly the transactions of `done` before it, or the reason why none has."""
        connection = self.connection
        executed, end = binlog_files.executed_gtids(connection), binlog_files.log_status(connection).position
        if executed is None:
            return "is another server, and has GTIDs off"
        if not gtid_sets.covers(gtid_sets.read_gtids(executed, by_server=True), done):
            return "lacks transactions that capture has read"
        for file, name in sorted(binlog_files.log_files(connection).items(), reverse=True):
            passed = gtid_sets.read_gtids(binlog_files.gtids_before(connection, name), by_server=True)
            if gtid_sets.covers(done, passed):
                position = self._first_not_in(file, done, passed) or end
                if not gtid_sets.covers(passed, done):
                    return "has transactions of its own among those that capture has read"
                return position
        return "has purged transactions that capture has not read"

    def _first_not_in(self, file: int, done: gtid_sets.Ranges, passed: gtid_sets.Ranges) -> Position | None:
        """Return the start of the first transaction that is not in `done`, and add the earlier ones to `passed`."""
        with self.history.events(Position(file, binlog_files.FIRST_OFFSET)) as events:
            for kind, _, body in events:
                if kind in event_types.GTIDS:
                    gtid = gtids.identity(kind, body, events.server_id)
                    if not gtid or not gtid_sets.covers(done, {gtid[0]: [gtid[1:]]}):
                        return Position(events.file, events.began)
                    gtid_sets.add(passed, *gtid)
        return None
