"""Finds where a reader goes on: in the same log, at the same transaction of another server, or in another history."""

import zlib
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

from lakeflow_cdc.config.schema import SourceConfig
from lakeflow_cdc.model.errors import SourceError
from lakeflow_cdc.model.position import Cursor, Epoch, Position
from lakeflow_cdc.sources.mysql import gtid_sets, logs, replication
from lakeflow_cdc.sources.mysql.binlog import gtids, kinds
from lakeflow_cdc.sources.mysql.binlog.history import History
from lakeflow_cdc.sources.mysql.connection import Connection, reachable
from lakeflow_cdc.sources.protocol import Handover


def find_handover(config: SourceConfig, epoch: Epoch, cursor: Cursor, landmark: Cursor | None) -> Handover:
    ahead = landmark and landmark.position.epoch == epoch.number and landmark.position > cursor.position
    places, found = (cursor, landmark) if landmark and ahead else (cursor,), []
    with ExitStack() as stack:
        servers = [stack.enter_context(closing(connection)) for connection in reachable(config, epoch)]
        for connection in (one for one in servers if not any(_has_replaced(other, one) for other in servers)):
            if connection.server == epoch.server and all(map(_Log.of(config, connection).holds, places)):
                return Handover(replace(epoch, host=connection.address), cursor)
            found.append(_on_another_log(config, connection, epoch, cursor))
    return min(found, key=lambda one: bool(one.break_reason))


def _has_replaced(promoted: Connection, former: Connection) -> bool:
    """A former primary may still answer. It follows no server then, and neither does the one that has gone further."""
    if promoted.server == former.server or any(any(replication.channels(one)) for one in (promoted, former)):
        return False
    newer, older = (gtid_sets.read_gtids(logs.executed_gtids(one) or "") for one in (promoted, former))
    return bool(older) and gtid_sets.covers(newer, older) and not gtid_sets.covers(older, newer)


def _on_another_log(config: SourceConfig, connection: Connection, epoch: Epoch, cursor: Cursor) -> Handover:
    connection.epoch = following = Epoch(epoch.number + 1, connection.server, epoch.timeline, connection.address)
    if connection.server == epoch.server:  # which would give other transactions the GTIDs that were read
        outcome: Position | str = "has been restored, or has had its binlog reset"
    elif cursor.executed is None:
        outcome = "is another server, and GTIDs were off or not yet known"
    else:
        outcome = _Log.of(config, connection).after(gtid_sets.read_gtids(cursor.executed, by_server=True))
    if isinstance(outcome, Position):
        return Handover(following, Cursor(outcome, executed=cursor.executed))
    end = logs.log_status(connection).position
    anew = replace(following, timeline=f"{connection.server} {end}")
    may_mend = connection.server != epoch.server
    return Handover(anew, Cursor(end), f"MySQL at {connection.address} {outcome}.", may_mend)


@dataclass(frozen=True)
class _Log:
    connection: Connection
    history: History

    @classmethod
    def of(cls, config: SourceConfig, connection: Connection) -> "_Log":
        return cls(connection, History.of(config, connection))

    def holds(self, cursor: Cursor) -> bool:
        """Whether it is the log that the cursor was read from. One that has purged that place is taken to be."""
        file, sizes = cursor.position.file, logs.log_sizes(self.connection)
        if file < min(sizes):
            return True
        if cursor.position.offset > sizes.get(file, 0):
            return False
        if cursor.file_created is None and cursor.last is None:
            return True
        try:
            with self.history.events(Position(file, cursor.last[0] if cursor.last else logs.FIRST_OFFSET)) as events:
                for kind, seconds, body in events:
                    if kind == kinds.FORMAT and (cursor.last is None or cursor.file_created not in (None, seconds)):
                        return cursor.file_created == seconds
                    if cursor.last and kind >= 0 and kind not in kinds.CHANGE_NOTHING:
                        return kind in kinds.GTIDS and zlib.crc32(body) == cursor.last[1]
        except SourceError:  # no event starts there
            return False
        return False

    def after(self, done: gtid_sets.Ranges) -> Position | str:
        """The position that has exactly these transactions before it, or why there is none."""
        connection = self.connection
        executed, end = logs.executed_gtids(connection), logs.log_status(connection).position
        if executed is None:
            return "is another server, and has GTIDs off"
        if not gtid_sets.covers(gtid_sets.read_gtids(executed, by_server=True), done):
            return "lacks transactions that capture has read"
        for file, name in sorted(logs.log_files(connection).items(), reverse=True):
            if gtid_sets.covers(
                done, passed := gtid_sets.read_gtids(logs.gtids_before(connection, name), by_server=True)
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
        with self.history.events(Position(file, logs.FIRST_OFFSET)) as events:
            for kind, _, body in events:
                if kind in kinds.GTIDS:
                    found = gtids.identity(kind, body, events.server_id)
                    if not found or not gtid_sets.covers(done, {found[0]: [found[1:]]}):
                        return Position(events.file, events.began)
                    gtid_sets.add(passed, *found)
        return None
