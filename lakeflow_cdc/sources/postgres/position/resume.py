"""Finds where capture resumes: at its checkpoint, at that LSN in a new epoch, or on a new timeline.

Nothing here changes the server. The snapshot job asks too, perhaps while capture confirms later checkpoints.
"""

from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import cast

from lakeflow_cdc.model.errors import TransientError
from lakeflow_cdc.model.log.position import Cursor, Epoch, SourceState
from lakeflow_cdc.sources.postgres.client.connection import Connection, primaries
from lakeflow_cdc.sources.postgres.config.keys import PostgresConfig
from lakeflow_cdc.sources.postgres.position import lsn
from lakeflow_cdc.sources.postgres.position.continuity import Commit, ServerId, find_fork, last_commit_before
from lakeflow_cdc.sources.postgres.position.slot import Slot, read_slot
from lakeflow_cdc.sources.protocol import ResumePoint

# The keys of a cursor's state: when the server started, the slot's name, the publication's OID, and the last `Commit`
# whose changes were read.
STARTED, SLOT, PUBLICATION, LAST_COMMIT = "started", "slot", "publication", "last_commit"
# When one process crashes, the server recovers without a new start time. It does reset its statistics.
_STARTED = "SELECT greatest(pg_postmaster_start_time(), stats_reset) FROM pg_stat_archiver"


def started_at(connection: Connection) -> datetime:
    """Return when the server last started, or recovered from a crash."""
    return cast(datetime, connection.value(_STARTED)).astimezone(UTC)


def log_state(connection: Connection, config: PostgresConfig) -> SourceState:
    """Return what a cursor must remember of the server, so that a restart and a new publication show."""
    oid = connection.value("SELECT (SELECT oid FROM pg_publication WHERE pubname = $1)", config.publication_name)
    return {STARTED: started_at(connection).isoformat(), SLOT: config.slot, PUBLICATION: oid or 0}


def find_resume_point(
    config: PostgresConfig, epoch: Epoch, cursor: Cursor, log_fingerprint: Cursor | None
) -> ResumePoint:
    """Return the resume point on the newest primary. After a break, it has no slot until `begin_again` makes one."""
    was = ServerId.parse(epoch.server)
    with ExitStack() as stack:
        connections = [stack.enter_context(closing(connection)) for connection in primaries(config, epoch)]
        connection = max(connections, key=lambda found: (found.system_id == was.system_id, found.timeline))
        server = replace(was, system_id=connection.system_id, wal_timeline=connection.timeline)
        next_epoch = Epoch(epoch.number + 1, str(server), epoch.timeline, connection.address)
        state = log_state(connection, config)
        if reason := _Log(connection, config, cursor, state, was, next_epoch).find_break():
            end = lsn.wal_end(connection)[1]
            new_timeline = replace(next_epoch, timeline=str(ServerId.of_new_slot(connection, end)))
            may_recover = server.system_id != was.system_id or server.wal_timeline < was.wal_timeline
            cause = f"PostgreSQL at {connection.address} {reason}."
            return ResumePoint(new_timeline, Cursor(lsn.position_at(end, next_epoch)), cause, may_recover)
    renewed = {**cursor.state, **state}
    if server != was or _may_have_lost_chunks(epoch, cursor, log_fingerprint, state):
        checkpoint = lsn.lsn_of(cursor.position)
        start = lsn.boundary(checkpoint) if cursor.delivered else checkpoint
        return ResumePoint(next_epoch, Cursor(lsn.position_at(start, next_epoch), state=renewed))
    # Any change to a cursor inside a transaction would count as a break.
    same_cursor = cursor if cursor.delivered else replace(cursor, state=renewed)
    return ResumePoint(replace(epoch, host=connection.address), same_cursor)


def require_unbroken(connection: Connection, config: PostgresConfig, cursor: Cursor) -> None:
    """Raise TransientError if a break may have come since the resume point was found.

    Call this once the stream has begun. The server skips silently to the slot's position, which is fixed only then.
    """
    slot, state = read_slot(connection, config.slot), log_state(connection, config)
    if not slot or slot.is_past(lsn.lsn_of(cursor.position)):
        raise TransientError(f"The slot {config.slot} has moved past capture's checkpoint.")
    if _differs(cursor, state, PUBLICATION) or (_differs(cursor, state, STARTED) and not cursor.delivered):
        raise TransientError("The server has restarted, or its publication was replaced, while capture was resuming.")


def _differs(cursor: Cursor, state: SourceState, key: str) -> bool:
    return cursor.state.get(key, state[key]) != state[key]


def _may_have_lost_chunks(epoch: Epoch, cursor: Cursor, log_fingerprint: Cursor | None, state: SourceState) -> bool:
    """Return whether a chunk has read past the checkpoint, and the server has restarted since.

    A crash loses asynchronous commits, and a restore loses any. In a new epoch, apply voids just those copies.
    """
    if not log_fingerprint or log_fingerprint.position.epoch != epoch.number:
        return False
    return log_fingerprint.position > cursor.position and _differs(log_fingerprint, state, STARTED)


@dataclass(frozen=True)
class _Log:
    """One server's WAL and slot, beside capture's checkpoint. Each reason is the rest of a sentence on the server."""

    connection: Connection
    config: PostgresConfig
    cursor: Cursor
    state: SourceState  # as the server has it now
    was: ServerId
    next_epoch: Epoch

    @property
    def _checkpoint(self) -> int:
        return lsn.lsn_of(self.cursor.position)

    @property
    def _last_commit(self) -> Commit | None:
        return cast(Commit, tuple(stored)) if isinstance(stored := self.cursor.state.get(LAST_COMMIT), list) else None

    @property
    def _read_to(self) -> int:
        """Capture has read the commits that start before this LSN, the last one perhaps only in part."""
        return max(lsn.aligned(self._checkpoint), self._last_commit[0] + 1 if self._last_commit else 0)

    def find_break(self) -> str | None:
        return self._other_server() or self._other_publication() or self._other_slot()

    def _other_server(self) -> str | None:
        if self.connection.system_id != self.was.system_id:
            return f"is another server. If the earlier one still runs, drop the slot {self.config.slot} there"
        if self.connection.timeline == self.was.wal_timeline:
            return None
        is_later = self.connection.timeline > self.was.wal_timeline
        fork = find_fork(self.config, self.next_epoch, self.was.wal_timeline) if is_later else None
        if fork is None or fork < self._read_to:
            return "was promoted or restored, and lacks WAL that capture has read"
        return None

    def _other_publication(self) -> str | None:
        if _differs(self.cursor, self.state, SLOT):
            return f"was read through the slot {self.cursor.state[SLOT]}, and `slot` names {self.config.slot} now"
        if not self.state[PUBLICATION]:
            return f"has no publication {self.config.publication_name} any more"
        if _differs(self.cursor, self.state, PUBLICATION):
            return f"has another publication as {self.config.publication_name} than the one that capture has read"
        return None

    def _other_slot(self) -> str | None:
        if not (slot := read_slot(self.connection, self.config.slot)):
            return f"has no slot {self.config.slot} any more"
        slot.require_ours()
        if slot.confirmed is None:
            return (
                f"has invalidated the slot {slot.name}, as it does when a slot retains too much WAL or is idle too long"
            )
        if slot.is_past(self._checkpoint):
            # The reader may be a capture with a later checkpoint. If not, `require_unbroken` leads back here.
            return None if slot.reader else f"has the slot {slot.name} past capture's checkpoint"
        if _differs(self.cursor, self.state, STARTED) and self._is_restored(slot, slot.confirmed):
            return "has been restored from a backup"
        return None

    def _is_restored(self, slot: Slot, confirmed: int) -> bool:
        """Return whether the WAL before the checkpoint has changed. A copy of the server's files has the slot too."""
        is_new = confirmed == lsn.aligned(confirmed) != self.was.slot_start  # Capture confirms no such number.
        if confirmed >= self._checkpoint and not is_new:
            return False
        if lsn.parse(self.connection.value("SELECT pg_current_wal_flush_lsn()::text")) < self._read_to:
            return True
        expected = self._last_commit if self._last_commit and self._last_commit[0] >= confirmed else None
        if is_new and not expected:  # The slot cannot show what came before it.
            return True
        slot.require_idle()
        return last_commit_before(self.connection, self.config, self._read_to) != expected
