"""Asks which transactions have ended. A commit is in the WAL, and so in the stream, before readers can see it."""

import numpy as np
import numpy.typing as npt

from lakeflow_cdc.sources.postgres.client.connection import Connection

# `pg_current_snapshot` does not list the newest transactions. A prepared one has no process, and so no database here.
_OPEN = """
SELECT transactionid::text::bigint FROM pg_locks LEFT JOIN pg_stat_activity USING (pid)
WHERE locktype = 'transactionid' AND granted AND mode = 'ExclusiveLock'
  AND coalesce(datname = current_database(), true) AND pid IS DISTINCT FROM pg_backend_pid()
"""


def open_transactions(connection: Connection) -> frozenset[int]:
    """Return the ids of the transactions that have written, and are not yet visible or rolled back."""
    return frozenset(xid for (xid,) in connection.query(_OPEN))


def are_visible(connection: Connection, xids: npt.NDArray[np.uint32]) -> bool:
    return sees_all(connection.value("SELECT pg_current_snapshot()::text"), xids)


def sees_all(snapshot: str, xids: npt.NDArray[np.uint32]) -> bool:
    """Return whether the snapshot sees the committed transactions, of whose ids the stream has only 32 bits."""
    _, first_unseen, running = snapshot.split(":")
    low_bits = np.array([int(xid) for xid in (first_unseen, *running.split(",")) if xid], np.uint64).astype(np.uint32)
    is_older = (xids - low_bits[0]).view(np.int32) < 0
    return bool(is_older.all() and not np.isin(xids, low_bits[1:]).any())
