"""Waits for MariaDB's XA commits, which MariaDB does not order with its snapshots.

MariaDB lists a transaction as prepared until the commit is complete. Only the binlog distinguishes a transaction that
is committing from a transaction that waits for its coordinator.
"""

from collections.abc import Collection
from datetime import timedelta

from lakeflow_cdc.model.errors import SourceError, TransientError
from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.sources.mysql.binlog import xa
from lakeflow_cdc.sources.mysql.binlog.log_search import LogSearch
from lakeflow_cdc.sources.mysql.client.connection import Connection
from lakeflow_cdc.sources.mysql.config.keys import MySqlConfig
from lakeflow_cdc.sources.mysql.position import binlog_files
from lakeflow_cdc.sources.mysql.snapshot.visibility import holds_soon

_USUAL_SECONDS = 0.2  # nearly all prepared transactions are gone by then, which saves the search
# Without this limit, a transaction that its coordinator has forgotten would have the whole binlog searched.
_MAX_STALL = timedelta(hours=1)
# By server, the transactions that the last search found waiting, and where it ended. The next search starts there.
_waiting: dict[str, tuple[frozenset[str], Position]] = {}


def wait_for_xa_commits(connection: Connection, config: MySqlConfig) -> bool:
    """Wait until the XA commits that are in the binlog now are visible. Return False if the deadline passes first."""
    if not connection.is_mariadb or not (listed := _prepared(connection)):
        return True

    def are_gone() -> bool:
        listed.intersection_update(_prepared(connection))
        return not listed

    if holds_soon(are_gone, _USUAL_SECONDS):
        return True
    listed.intersection_update(_committing(listed, connection, LogSearch.of(config, connection)))
    return holds_soon(are_gone)


def _prepared(connection: Connection) -> set[str]:
    rows = connection.query_bytes("XA RECOVER")
    return {xa.xid_of(data[: int(length)], data[int(length) :], int(form)) for form, length, _, data in rows}


def _committing(xids: Collection[str], connection: Connection, history: LogSearch) -> set[str]:
    """Return those of the prepared transactions whose commit is in the binlog."""
    end, key = binlog_files.log_status(connection).position, f"{connection.address} {connection.server}"
    were_waiting, searched_to = _waiting.get(key, (frozenset(), end))
    try:
        resumes = were_waiting.issuperset(xids) and searched_to <= end
        last = xa.last_steps(history, searched_to, end) if resumes else None
    except (SourceError, TransientError):  # the binlog was reset or purged
        last = None
    if last is None:
        last = _search_back(xids, connection, history, end)
    committing = {xid for xid in xids if last.get(xid)}
    _waiting[key] = frozenset(xids) - committing, end
    return committing


def _search_back(xids: Collection[str], connection: Connection, history: LogSearch, end: Position) -> dict[str, bool]:
    """Search the newest files first, and return for each XA transaction whether its last logged step commits it."""
    since = float(connection.value("SELECT UNIX_TIMESTAMP()")) - _MAX_STALL.total_seconds()
    last: dict[str, bool] = {}
    for file in sorted((number for number in binlog_files.log_files(connection) if number <= end.major), reverse=True):
        start = Position(file, binlog_files.FIRST_OFFSET)
        last, end = xa.last_steps(history, start, end) | last, start
        if last.keys() >= set(xids) or history.created(file) < since:
            break
    return last
