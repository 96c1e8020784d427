"""The replication slot, which keeps the WAL from the position that capture has confirmed."""

from dataclasses import dataclass

from lakeflow_cdc.model.errors import SourceError, TransientError
from lakeflow_cdc.sources.postgres.client.connection import Connection
from lakeflow_cdc.sources.postgres.config.keys import PostgresConfig
from lakeflow_cdc.sources.postgres.position import lsn
from lakeflow_cdc.waiting import wait_until

PLUGIN = "pgoutput"
RELEASE_SECONDS = 1.0
_FIRST_WITH_FAILOVER = 17
_SLOT = """
SELECT CASE WHEN slot_type <> 'logical' THEN 'is a physical slot'
            WHEN database <> current_database() THEN 'belongs to the database ' || database
            WHEN plugin <> $2 THEN 'uses the plugin ' || plugin
            WHEN temporary THEN 'is the temporary slot of another program' END,
  CASE WHEN wal_status IS DISTINCT FROM 'lost' THEN confirmed_flush_lsn::text END, active_pid,
  coalesce(CASE WHEN wal_status <> 'lost' THEN greatest(pg_current_wal_lsn() - restart_lsn, 0)::bigint END, 0)
FROM pg_replication_slots WHERE slot_name = $1
"""


@dataclass(frozen=True)
class Slot:
    name: str
    foreign_kind: str | None  # what shows that the product has not made it, as the rest of a sentence
    confirmed: int | None  # None if the server has invalidated it, or is still creating it
    reader: int | None  # the server process that is using it
    retained_bytes: int

    def is_past(self, checkpoint: int) -> bool:
        """Return whether the server would leave out WAL that follows the checkpoint."""
        return self.confirmed is not None and self.confirmed > lsn.aligned(checkpoint)

    def require_ours(self) -> None:
        if self.foreign_kind:
            raise SourceError(f"The slot {self.name} {self.foreign_kind}. Give the source another name in `slot`.")

    def require_idle(self) -> None:
        if self.reader:
            raise TransientError(
                f"The slot {self.name} is in use, by the server's process {self.reader}. "
                "Stop the program that reads it. If that is another pipeline, give one of them another name in `slot`."
            )


def read_slot(connection: Connection, name: str) -> Slot | None:
    for foreign_kind, confirmed, reader, retained_bytes in connection.query(_SLOT, name, PLUGIN):
        return Slot(name, foreign_kind, confirmed and lsn.parse(confirmed), reader, retained_bytes)
    return None


def read_once_idle(connection: Connection, name: str) -> Slot | None:
    """Read the slot, after a brief wait if it is in use. The server frees it a moment after its reader has gone."""

    def is_free() -> bool:
        slot = read_slot(connection, name)
        return not (slot and slot.reader)

    wait_until(is_free, every=0.02, timeout=RELEASE_SECONDS)
    return read_slot(connection, name)


def confirmed_lsn(connection: Connection, config: PostgresConfig) -> int:
    """Return the position that capture has confirmed. Every commit before it is visible."""
    slot = read_slot(connection, config.slot)
    if not slot or slot.foreign_kind or slot.confirmed is None:
        raise TransientError(f"The slot {config.slot} is missing or lost. Capture must make a new one first: run it.")
    return slot.confirmed


def create_slot(connection: Connection, name: str) -> int:
    """Create the slot, and return its position. The server waits for the open transactions of all its databases."""
    failover = ", failover => true" if connection.version >= _FIRST_WITH_FAILOVER else ""
    create = f"SELECT lsn::text FROM pg_create_logical_replication_slot($1, $2{failover})"
    return lsn.parse(connection.value(create, name, PLUGIN))


def drop_slot(connection: Connection, name: str) -> None:
    """Drop the slot if it exists. Raise an error if it is in use, or of a kind that the product does not make."""
    if slot := read_once_idle(connection, name):
        slot.require_ours()
        slot.require_idle()
        connection.query("SELECT pg_drop_replication_slot($1)", name)
