"""Begins a snapshot whose position in the WAL is known exactly. Only a new slot gives one."""

import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager

from tenacity import retry, retry_if_exception_type, stop_after_delay, wait_random

from lakeflow_cdc.model.errors import RetryableTableError, TransientError
from lakeflow_cdc.sources.postgres.client.connection import Connection, connect, literal, quote, sqlstate_of
from lakeflow_cdc.sources.postgres.config.keys import MAX_NAME_BYTES, PostgresConfig
from lakeflow_cdc.sources.postgres.position.lsn import parse
from lakeflow_cdc.sources.postgres.schema.catalog import ONE_MOMENT

TRANSACTION_SECONDS = 120.0  # A new slot waits for each open transaction that has written.
FREE_SLOT_SECONDS = 10.0  # Other readers give theirs back within moments.
_NO_FREE_SLOT, _TIMED_OUT = "53400", "55P03"
_NEED = "It has no key, so its copy needs a temporary replication slot"


class _NoFreeSlotError(RetryableTableError):
    """The server has no slot or WAL sender to spare."""


def begin_exact_snapshot(connection: Connection, config: PostgresConfig) -> int:
    """Begin a transaction that sees exactly the commits before the returned LSN. The slot is gone on return."""

    @retry(
        retry=retry_if_exception_type(_NoFreeSlotError),
        stop=stop_after_delay(FREE_SLOT_SECONDS),
        wait=wait_random(0.05, 0.5),
        reraise=True,
    )
    def begin() -> int:
        suffix = f"_copy_{uuid.uuid4().hex[:12]}"
        slot = quote(config.slot[: MAX_NAME_BYTES - len(suffix)] + suffix)
        with _explained(), closing(connect(config, connection.epoch, replication=True)) as replication:
            replication.query(f"SET lock_timeout = {round(TRANSACTION_SECONDS * 1000)}")
            create = f"CREATE_REPLICATION_SLOT {slot} TEMPORARY LOGICAL pgoutput EXPORT_SNAPSHOT"
            [(_, lsn, snapshot, _)] = replication.query(create)
            connection.query(f"BEGIN {ONE_MOMENT}")
            connection.query(f"SET TRANSACTION SNAPSHOT {literal(snapshot)}")
            replication.query(f"DROP_REPLICATION_SLOT {slot}")
        return parse(lsn)

    return begin()


@contextmanager
def _explained() -> Iterator[None]:
    """Blame the table for what concerns no table with a key."""
    try:
        yield
    except TransientError as error:
        if sqlstate_of(error) == _TIMED_OUT:
            raise RetryableTableError(
                f"{_NEED}, which waited {TRANSACTION_SECONDS:g} s for an open transaction. "
                "End the oldest one in pg_stat_activity or pg_prepared_xacts, or give the table a key."
            ) from error
        if sqlstate_of(error) == _NO_FREE_SLOT:
            remedy = "Raise max_replication_slots, drop an unused slot, or give the table a key."
            raise _NoFreeSlotError(f"{_NEED}, and none is free. {remedy}") from error
        if "max_wal_senders" in str(error):  # libpq gives no code for a refused connection
            remedy = "Raise max_wal_senders, or give the table a key."
            raise _NoFreeSlotError(f"{_NEED}, and no WAL sender is free. {remedy}") from error
        raise
