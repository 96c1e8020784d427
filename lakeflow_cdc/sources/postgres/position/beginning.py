"""Makes the publication and the slot, for a first run and after a break. After a crash, all steps are done again."""

import hashlib
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from threading import Event

from lakeflow_cdc.model.errors import LakeflowError, TransientError
from lakeflow_cdc.model.log.position import Cursor, Epoch
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.sources.postgres.client.connection import Connection, connect, literal
from lakeflow_cdc.sources.postgres.config.keys import PostgresConfig
from lakeflow_cdc.sources.postgres.position import lsn, publication
from lakeflow_cdc.sources.postgres.position.continuity import ServerId
from lakeflow_cdc.sources.postgres.position.resume import SLOT, log_state
from lakeflow_cdc.sources.postgres.position.slot import create_slot, drop_slot, read_once_idle, read_slot
from lakeflow_cdc.sources.postgres.position.transactions import open_transactions
from lakeflow_cdc.sources.postgres.schema.catalog import describe_included, exactly_excluded, outline_all
from lakeflow_cdc.sources.postgres.schema.definition import PgTable
from lakeflow_cdc.sources.postgres.schema.eligibility import find_obstacle
from lakeflow_cdc.sources.postgres.stream.lineage import first_state
from lakeflow_cdc.sources.protocol import ResumePoint
from lakeflow_cdc.telemetry.failpoints import failpoint
from lakeflow_cdc.telemetry.logs import log
from lakeflow_cdc.waiting import wait_until

QUIET_SECONDS = 2.0  # A longer wait is explained in the log.
BUSY_SECONDS = 2.0  # A table that is locked for longer is left for capture to publish.
_POLL_SECONDS, _REMINDER_SECONDS = 0.02, 60.0
_WRITERS = """
SELECT CASE WHEN pid IS NULL THEN 'the prepared transaction ' || transactionid
            ELSE concat('process ', pid, ' of ', usename, ' in the database ', datname) END
FROM pg_locks LEFT JOIN pg_stat_activity USING (pid)
WHERE locktype = 'transactionid' AND granted AND mode = 'ExclusiveLock'
ORDER BY age(transactionid) DESC LIMIT 1
"""


@contextmanager
def alone(config: PostgresConfig, stop: Event) -> Iterator[None]:
    """Keep every other job from beginning with this slot, by an advisory lock that ends with the connection."""
    key = int.from_bytes(hashlib.sha256(f"lakeflow-cdc {config.slot}".encode()).digest()[:8], "big", signed=True)
    with closing(connect(config)) as connection:
        _wait(
            lambda: connection.value("SELECT pg_try_advisory_lock($1::bigint)", key),
            lambda: f"another job, which is creating the slot {config.slot}",
            stop,
        )
        yield


def begin(config: PostgresConfig, stop: Event | None = None) -> tuple[str, Cursor, dict[TableName, PgTable]]:
    """Make a new slot, and return the server's id, the first cursor, and the tables that capture must know of.

    Call this `alone`, and only if no beginning is recorded. A slot that exists is then left over, and is replaced.
    """
    with closing(connect(config)) as connection:
        if (slot := read_slot(connection, config.slot)) and not (slot.foreign_kind or slot.reader):
            log.warning("The slot %s is left from an earlier run, of which Kafka has no record", slot.name)
        return _make(connection, config, None, stop or Event())


def begin_again(config: PostgresConfig, broken: ResumePoint, last: Cursor, stop: Event) -> ResumePoint:
    """Replace the slot after a break. Until capture has saved the result, `find_resume_point` still sees a break."""
    with closing(connect(config, broken.epoch)) as connection:
        if isinstance(earlier := last.state.get(SLOT), str) and earlier != config.slot:
            _retire(connection, config, earlier, lsn.lsn_of(last.position))
        server, cursor, _ = _make(connection, config, broken.epoch, stop)
    return replace(broken, epoch=replace(broken.epoch, server=server, timeline=server), cursor=cursor)


def _retire(connection: Connection, config: PostgresConfig, name: str, checkpoint: int) -> None:
    """Drop the slot that `slot` named before, with its publication, unless another reader has taken it over."""
    slot = read_once_idle(connection, name)
    if slot and (slot.foreign_kind or slot.reader or slot.is_past(checkpoint)):
        fix = f"SELECT pg_drop_replication_slot({literal(name)[1:]});"
        log.warning(
            "The earlier slot %s stays, since another program has read it. If none needs it, run: %s", name, fix
        )
        return
    if slot:
        log.info("Dropping the earlier slot %s", name)
        drop_slot(connection, name)
    if name != config.publication:
        publication.drop_if_ours(connection, name)


def _make(
    connection: Connection, config: PostgresConfig, epoch: Epoch | None, stop: Event
) -> tuple[str, Cursor, dict[TableName, PgTable]]:
    """The publication comes before the slot, which reads the catalog as it was at each change."""
    exists = publication.require_usable(connection, config).oid is not None
    drop_slot(connection, config.slot)
    failpoint("slot.dropped")
    if not exists:
        publication.create_publication(connection, config.slot)
    elif config.publication_name != config.slot:  # The user's publication may have taken the place of our own.
        publication.drop_if_ours(connection, config.slot)
    failpoint("slot.publication_made")
    state = {**first_state(connection), **log_state(connection, config)}
    tables = outline_all(connection, exactly_excluded(config.selection)) | _publish(connection, config, stop)
    failpoint("slot.published")
    log.info("Creating the slot %s", config.slot)
    start = _create(connection, config, stop)
    failpoint("slot.created")
    # A commit before the slot's position may be in the WAL, and not yet visible.
    earlier = open_transactions(connection)
    _wait(lambda: not earlier & open_transactions(connection), lambda: _oldest_writer(connection), stop)
    failpoint("slot.ready")
    return str(ServerId.of_new_slot(connection, start)), Cursor(lsn.position_at(start, epoch), state=state), tables


def _publish(connection: Connection, config: PostgresConfig, stop: Event) -> dict[TableName, PgTable]:
    """Publish the eligible tables, and return the definitions of all included tables."""
    tables = describe_included(connection, config)

    def are_all_published() -> bool:
        nonlocal tables
        publication.align(connection, config, tables)
        tables = describe_included(connection, config)
        return all(table.membership.token or find_obstacle(table, config) for table in tables.values())

    wait_until(are_all_published, every=0.1, timeout=BUSY_SECONDS, stop=stop)
    return tables


def _create(connection: Connection, config: PostgresConfig, stop: Event) -> int:
    """Create the slot on another thread, since the server makes that wait for as long as a transaction stays open."""
    same_server = Epoch(0, connection.server, connection.server, connection.address)
    with closing(connect(config, same_server)) as watcher, ThreadPoolExecutor(1) as pool:
        creation = pool.submit(create_slot, connection, config.slot)
        try:
            _wait(creation.done, lambda: _oldest_writer(watcher), stop)
        finally:
            with suppress(LakeflowError):
                while not creation.done():
                    watcher.query("SELECT pg_cancel_backend($1)", connection.process)
                    wait([creation], _POLL_SECONDS)
        return creation.result()


def _oldest_writer(connection: Connection) -> str:
    writers = "".join(f". The oldest is {writer}" for (writer,) in connection.query(_WRITERS))
    return f"the open transactions to end, as a new slot must{writers}"


def _wait(is_over: Callable[[], bool], describe: Callable[[], str], stop: Event) -> None:
    due = time.monotonic() + QUIET_SECONDS
    while not wait_until(is_over, every=_POLL_SECONDS, timeout=due - time.monotonic(), stop=stop):
        if stop.is_set():
            raise TransientError("The job was stopped before the slot was ready.")
        log.info("Waiting for %s", describe())
        failpoint("slot.waiting")
        due = time.monotonic() + _REMINDER_SECONDS
