"""What it takes to find a reader's place again: on the same server after a restore, or on another after a failover."""

import zlib

from lakeflow_cdc.model.log.position import Cursor, Position
from lakeflow_cdc.sources.mysql.binlog import gtids
from lakeflow_cdc.sources.mysql.binlog.events import Events
from lakeflow_cdc.sources.mysql.client.connection import Connection
from lakeflow_cdc.sources.mysql.position import binlog_files, gtid_sets
from lakeflow_cdc.sources.mysql.position.binlog_state import BinlogState
from lakeflow_cdc.sources.mysql.snapshot import visibility


class PositionTracker:
    def __init__(self, start: Cursor, asked: Connection | None) -> None:
        """If `start` does not know its GTIDs, they are asked of that connection, which spares a search of the log."""
        state = BinlogState.of(start)
        self._file, self._last = start.position.major, state.last
        self._open: tuple[int, int, bytes, int, int] | None = None
        self._exact_from, text = start.position, state.executed
        if (
            text is None
            and asked
            and binlog_files.executed_gtids(asked) is not None
            and visibility.wait_until_visible(asked)
        ):
            # It has all before the start, and nothing past the log's end. Reading up to there makes it exact.
            text, self._exact_from = binlog_files.executed_gtids(asked), binlog_files.log_status(asked).position
        self._executed = None if text is None else gtid_sets.read_gtids(text, by_server=True)

    def begin(self, events: Events, kind: int, body: bytes) -> None:
        self._open = events.file, events.began, body, kind, events.server_id

    def commit(self) -> None:
        if self._open:
            (self._file, began, body, kind, server_id), self._open = self._open, None
            self._last = began, zlib.crc32(body)
            if self._executed is not None:
                if found := gtids.identity(kind, body, server_id):
                    gtid_sets.add(self._executed, *found)
                else:
                    self._executed = None

    def at(self, position: Position) -> tuple[tuple[int, int] | None, str | None]:
        """A cursor's `last` and `executed`."""
        last = self._last if self._file == position.major else None
        if self._executed is None or position < self._exact_from:
            return last, None
        return last, gtid_sets.as_text(self._executed)
