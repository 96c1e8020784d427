"""Checks whether capture would go on exactly where it was, after a failover to each of the other hosts."""

from collections.abc import Iterator
from contextlib import ExitStack, closing

from lakeflow_cdc.model.errors import LakeflowError
from lakeflow_cdc.model.problems import Problem
from lakeflow_cdc.sources.postgres.checks.access import login_problem
from lakeflow_cdc.sources.postgres.checks.services import Service, service_of
from lakeflow_cdc.sources.postgres.checks.settings import Settings, read_settings
from lakeflow_cdc.sources.postgres.checks.synchronous import synchronous_problem
from lakeflow_cdc.sources.postgres.client.certificate_advice import untrusted
from lakeflow_cdc.sources.postgres.client.connection import Connection
from lakeflow_cdc.sources.postgres.config.keys import PostgresConfig

_FIRST_TO_SYNC_SLOTS = 17
_COST = "so a failover would cost every table a new copy"


def failover_problems(name: str, config: PostgresConfig) -> list[Problem]:
    """Return the problems of each host, if there are several. They are warnings, since one primary is enough."""
    problems, connections = list[Problem](), list[Connection]()
    with ExitStack() as stack:
        for host, port in config.addresses if len(config.host) > 1 else ():
            try:
                connections.append(stack.enter_context(closing(Connection(config, host, port))))
            except LakeflowError as error:
                problem = login_problem(name, config, untrusted(config, str(error)) or error)
                problems.append(_no_failover(f"{host}:{port}", problem.cause, problem.fix))
        if primary := next((connection for connection in connections if not connection.is_standby), None):
            for other in (connection for connection in connections if connection is not primary):
                problems += _host_problems(name, primary, other)
    return list(dict.fromkeys(problems))


def _host_problems(name: str, primary: Connection, other: Connection) -> Iterator[Problem]:
    if other.system_id != primary.system_id or (not other.is_standby and other.timeline != primary.timeline):
        cause = f"PostgreSQL at {other.address} is no standby of {primary.address}, and may be read in its place."
        yield Problem("warning", cause, f"List only one primary and its standbys in `sources.{name}.host`.")
        return
    if not other.is_standby:
        return  # another address of the primary
    settings, service = read_settings(other), service_of(primary)
    if settings["wal_level"] != "logical":
        yield _no_failover(other.address, f"It has wal_level = {settings['wal_level']}.", service.to_decode())
    if problem := synchronous_problem(other):
        yield _no_failover(other.address, problem.cause, problem.fix)
    if primary.version < _FIRST_TO_SYNC_SLOTS:
        cause = f"PostgreSQL {primary.version} does not copy slots to its standbys, {_COST}."
        yield Problem("warning", cause, f"Nothing, or upgrade to {_FIRST_TO_SYNC_SLOTS} or later.")
    else:
        yield from _sync_problems(other.address, settings, primary.address, read_settings(primary), service)


def _sync_problems(
    standby: str, settings: Settings, primary: str, of_primary: Settings, service: Service
) -> Iterator[Problem]:
    for setting in ("sync_replication_slots", "hot_standby_feedback"):
        if settings[setting] != "on":
            cause = f"The standby {standby} has {setting} off, {_COST}."
            yield Problem("warning", cause, f"On {standby}: {service.to_set(setting, 'on')}")
    awaited = [slot.strip() for slot in of_primary["synchronized_standby_slots"].split(",") if slot.strip()]
    if not (slot := settings["primary_slot_name"]):
        fix = "Make one on the primary with pg_create_physical_replication_slot, and name it in primary_slot_name."
        yield Problem("warning", f"The standby {standby} follows the primary without a slot, {_COST}.", fix)
    elif slot not in awaited:
        cause = (
            f"Capture may get ahead of the standby {standby}, and a failover would then cost every table a new copy."
        )
        fix = service.to_set("synchronized_standby_slots", ",".join([*awaited, slot]))
        yield Problem("warning", cause, f"On {primary}: {fix}")


def _no_failover(address: str, cause: str, fix: str) -> Problem:
    return Problem("warning", f"A failover to {address} would not work. {cause}", fix)
