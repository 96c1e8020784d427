"""Reads the slot for capture. Before it hands on a transaction, it waits until readers see it, and looks for DDL."""

import time
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace

from lakeflow_cdc.model.log.position import Cursor, Position
from lakeflow_cdc.model.log.segment import Definitions, Segment
from lakeflow_cdc.sources.postgres.checks.synchronous import require_not_synchronous
from lakeflow_cdc.sources.postgres.client.connection import Connection
from lakeflow_cdc.sources.postgres.config.keys import PostgresConfig
from lakeflow_cdc.sources.postgres.position.lsn import boundary, lsn_of
from lakeflow_cdc.sources.postgres.position.resume import log_state, require_unbroken
from lakeflow_cdc.sources.postgres.position.transactions import are_visible
from lakeflow_cdc.sources.postgres.stream.batch import Stretch
from lakeflow_cdc.sources.postgres.stream.encodings import converter
from lakeflow_cdc.sources.postgres.stream.freshness import Freshness
from lakeflow_cdc.sources.postgres.stream.gathering import Gatherer
from lakeflow_cdc.sources.postgres.stream.history import SchemaHistory
from lakeflow_cdc.sources.postgres.stream.lineage import Lineage
from lakeflow_cdc.sources.postgres.stream.segments import SegmentCutter
from lakeflow_cdc.sources.postgres.stream.watch import CatalogWatch
from lakeflow_cdc.sources.postgres.stream.wire import ReplicationStream
from lakeflow_cdc.sources.protocol import Rules
from lakeflow_cdc.telemetry.failpoints import failpoint
from lakeflow_cdc.telemetry.logs import log

SETTLE_SECONDS = 30.0  # how long a reader with an end goes on past it, to take in the tables that DDL has changed
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS, _QUIET_SECONDS = 0.002, 0.1, 10.0


class LogReader:
    """Yields the stream as segments, from a cursor up to `end` or forever."""

    def __init__(
        self,
        connection: Connection,
        config: PostgresConfig,
        rules: Rules,
        start: Cursor,
        end: Position | None,
        known: Definitions,
    ) -> None:
        self._connection, self._config, self._end = connection, config, end and lsn_of(end)
        self._watch, self._freshness = CatalogWatch(connection, config), Freshness(connection)
        lineage = Lineage(connection, start.state)
        self._history = SchemaHistory(config, rules, connection.epoch, known, self._watch, lineage)
        self._start, renewed = start, replace(start, state={**start.state, **log_state(connection, config)})
        self._cutter = SegmentCutter(renewed, connection.epoch, rules, self._history, self._freshness, self._confirm)
        self._stream: ReplicationStream | None = None
        self._deadline: float | None = None  # set once the catalog has been read at the end

    def segments(self) -> Generator[Segment, None, None]:
        cutter, cursor, has_ended = self._cutter, self._start, False
        while not has_ended:
            require_not_synchronous(self._connection)
            with closing(ReplicationStream(self._config, self._connection.epoch, cutter.lsn)) as self._stream:
                require_unbroken(self._connection, self._config, cursor)
                self._history.read_catalog(cutter.lsn)
                gatherer = Gatherer(self._stream, cutter.lsn, cutter.delivered, converter(self._connection))
                has_ended = yield from self._follow(gatherer)
            cursor = cutter.cursor

    def _follow(self, gatherer: Gatherer) -> Generator[Segment, None, bool]:
        """Yield segments, and return True at the end. Return False if the stream must be opened again.

        That is so once a newly published table is carried. Releases from before May 2025 may have cached that the
        table is not published, and would never send its changes.
        """
        cutter = self._cutter
        while True:
            end_lsn, stretch = self._freshness.sample(), gatherer.next()
            yield from self._until_visible(stretch)
            if not cutter.delivered:
                self._read_catalog_if_due(stretch, end_lsn)
            yield from cutter.cut(stretch)
            must_reopen = not stretch.delivered and (yield from cutter.settle(stretch.reached))
            if not stretch.delivered and self._has_ended():
                if len(stretch.batch):  # Capture commits this at once, while the stream is open to confirm it.
                    yield cutter.idle()
                return True
            if must_reopen:
                return False
            del stretch  # or it would stay in memory while the next is gathered

    def _until_visible(self, stretch: Stretch) -> Iterator[Segment]:
        """Wait until readers see the stretch's commits. The slot's position is a low watermark only because of this."""
        pause, warn_at = _FIRST_PAUSE_SECONDS, time.monotonic() + _QUIET_SECONDS
        while len(stretch.xids) and not are_visible(self._connection, stretch.xids):
            failpoint("postgres.invisible")
            require_not_synchronous(self._connection)  # or the commit would wait for capture in turn
            yield self._cutter.idle()
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            if time.monotonic() > warn_at:
                log.warning(
                    "Capture waits for a logged commit to become visible. Look for a stalled synchronous standby"
                )
                warn_at = float("inf")

    def _read_catalog_if_due(self, stretch: Stretch, end_lsn: int) -> None:
        """Read the catalog if the stretch may show DDL. The server describes a table anew after any DDL on it."""
        arrives = bool(
            self._end and not self._deadline and max(boundary(stretch.reached), self._cutter.lsn) >= self._end
        )
        if stretch.has_relations or stretch.delivered or arrives or self._watch.is_due(end_lsn):
            require_not_synchronous(self._connection)
            self._history.read_catalog(self._cutter.lsn)
        if arrives:
            self._deadline = time.monotonic() + SETTLE_SECONDS

    def _has_ended(self) -> bool:
        if not self._deadline:
            return False
        if not (self._history.unsettled or self._watch.has_tables_to_publish):
            return True
        if has_timed_out := time.monotonic() > self._deadline:
            log.warning("Capture leaves some new or altered tables for its next run, since a transaction is still open")
        return has_timed_out

    def _confirm(self, lsn: int) -> None:
        if self._stream:
            self._stream.confirm(lsn)
