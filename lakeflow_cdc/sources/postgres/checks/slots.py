"""Checks the pipeline's slot, and that the server has the slots and WAL senders that the jobs need."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.problems import Problem
from lakeflow_cdc.sources.postgres.checks.services import Service
from lakeflow_cdc.sources.postgres.checks.settings import Settings
from lakeflow_cdc.sources.postgres.client.connection import APPLICATION_NAME, Connection
from lakeflow_cdc.sources.postgres.config.keys import PostgresConfig
from lakeflow_cdc.sources.postgres.position.slot import PLUGIN

_SPARE, _MAX_NAMED = 5, 5
_SLOTS = """
SELECT slot_name::text, plugin::text, database::text, temporary, wal_status = 'lost', active_pid, application_name
FROM pg_replication_slots LEFT JOIN pg_stat_activity ON pid = active_pid ORDER BY 1
"""
# Of the product's own senders, only another pipeline's capture counts. A check's or a copy's is gone in a moment.
_BUSY_SENDERS = """
SELECT count(*) FROM pg_stat_replication LEFT JOIN pg_replication_slots ON active_pid = pid
WHERE application_name <> $1 OR (slot_name <> $2 AND NOT temporary)
"""


@dataclass(frozen=True)
class _Slot:
    name: str
    plugin: str | None  # None for a physical slot
    database: str | None
    is_temporary: bool
    is_lost: bool | None
    process: int | None
    reader: str | None  # the `application_name` of that process

    @property
    def is_of_a_copy(self) -> bool:
        return self.is_temporary and self.reader == APPLICATION_NAME


def slot_problems(
    connection: Connection,
    name: str,
    config: PostgresConfig,
    settings: Settings,
    service: Service,
    keyless: Callable[[], Sequence[TableName]],
) -> Iterator[Problem]:
    """Yield the problems. `keyless` lists the tables whose copy takes one more slot and WAL sender for a moment."""
    slots = [_Slot(*row) for row in connection.query(_SLOTS)]
    if own := next((slot for slot in slots if slot.name == config.slot), None):
        yield from _own_problems(own, name, config)
    others = [slot for slot in slots if slot is not own and not slot.is_of_a_copy]
    idle = ", ".join([slot.name for slot in others if slot.process is None][:_MAX_NAMED])
    drop = f" Or drop a slot that nothing needs any more, with pg_drop_replication_slot. These are idle: {idle}."
    for what, setting, busy, otherwise in (
        ("replication slot", "max_replication_slots", len(others), drop if idle else ""),
        ("WAL sender", "max_wal_senders", connection.value(_BUSY_SENDERS, APPLICATION_NAME, config.slot), ""),
    ):
        limit = int(settings[setting])
        fact = f"PostgreSQL at {connection.address} has {setting} = {limit}, and others use {busy}."
        fix = service.to_set(setting, limit + _SPARE, restarts=True) + otherwise
        if busy >= limit:
            yield Problem("error", f"No {what} is free. {fact}", fix)
        elif busy == limit - 1 and (tables := keyless()):
            cause = f"{tables[0]} has no key, so its copy needs a second {what} for a moment. {fact}"
            yield Problem("warning", cause, fix)


def _own_problems(slot: _Slot, name: str, config: PostgresConfig) -> Iterator[Problem]:
    rename = f"Give `sources.{name}.slot` another name"
    drop = f"{rename}, or if nothing needs that slot: SELECT pg_drop_replication_slot('{slot.name}');"
    if slot.plugin is None:
        yield Problem("error", f"The slot {slot.name} is a physical one, as a standby uses.", drop)
    elif slot.database != config.database:
        yield Problem("error", f"The slot {slot.name} belongs to the database {slot.database}.", drop)
    elif slot.plugin != PLUGIN:
        yield Problem("error", f"The slot {slot.name} decodes with {slot.plugin}, and not with {PLUGIN}.", drop)
    elif slot.reader not in (None, APPLICATION_NAME):
        reader = f"{slot.reader or 'another program'}, in the server's process {slot.process}"
        cause = f"The slot {slot.name} is in use by {reader}. A slot has one reader."
        yield Problem("error", cause, f"{rename}, or stop that program for good.")
    elif slot.is_lost:
        cause = f"The slot {slot.name} is lost, since the server has removed WAL that it needed."
        yield Problem("warning", cause, "None is needed: capture makes a new slot, and each table gets a new copy.")
