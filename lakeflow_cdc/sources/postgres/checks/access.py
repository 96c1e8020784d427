"""Checks the login, and the way to the server. A replication connection is tried, not inferred from the role."""

from collections.abc import Iterator
from contextlib import closing

from lakeflow_cdc.model.errors import ConfigError, LakeflowError
from lakeflow_cdc.model.problems import Problem
from lakeflow_cdc.sources.postgres.checks.services import Service
from lakeflow_cdc.sources.postgres.client.connection import Connection, StandbyError, quote
from lakeflow_cdc.sources.postgres.client.failures import refusal_in
from lakeflow_cdc.sources.postgres.config.keys import PostgresConfig
from lakeflow_cdc.sources.protocol import UntrustedError

_MAY_REPLICATE = """
SELECT rolreplication OR rolsuper OR EXISTS (SELECT FROM pg_roles r WHERE rolname = $1 AND pg_has_role(r.oid, 'MEMBER'))
FROM pg_roles WHERE rolname = session_user
"""


def login_problem(name: str, config: PostgresConfig, error: LakeflowError) -> Problem:
    """Return the problem for an error that kept a connection from being made."""
    if isinstance(error, UntrustedError):
        return error.problem
    if isinstance(error, ConfigError):
        cause, _, fix = str(error).rpartition(". ")
        return Problem("error", f"{cause}.", fix) if cause else Problem("error", fix, f"Check `sources.{name}`.")
    if isinstance(error, StandbyError):
        return Problem("error", str(error), f"Name the primary in `sources.{name}.host`.")
    database, user, under = quote(config.database), quote(config.user), f"under `sources.{name}`"
    fixes = {
        "busy": "Try again once the server accepts more connections.",
        "tls": f"Check `tls` {under}.",
        "hba": f"Check `tls` {under}, or add this to pg_hba.conf with the client's address, and reload: "
        f"host {database} {user} ADDRESS scram-sha-256",
        "database": f"Check `database` {under}.",
        "connect": f"GRANT CONNECT ON DATABASE {database} TO {user};",
        "login": f"Check {'`user`, `password` and `tls`' if config.tls else '`user` and `password`'} {under}.",
    }
    return Problem(
        "error", str(error), fixes.get(refusal_in(error.__cause__) or "", f"Check `host` and `port` {under}.")
    )


def pooler_problem(connection: Connection, name: str, config: PostgresConfig) -> Problem | None:
    """Return a problem if a pooler shares the server's sessions, which lose their settings then.

    A pooler makes up the process id that it tells the client. But so does a proxy that passes everything on.
    """
    if not _is_relayed(connection):
        return None
    with closing(Connection(config, connection.host, connection.port)) as other:
        processes = {connection.value("SELECT pg_catalog.pg_backend_pid()") for _ in range(3)}
    is_shared = other.process == connection.process or processes != {connection.process}
    return _pooler(connection, name, "shares the server's sessions among its clients.") if is_shared else None


def replication_problems(
    connection: Connection, name: str, config: PostgresConfig, service: Service
) -> Iterator[Problem]:
    try:
        with closing(Connection(config, connection.host, connection.port, replication=True)) as sender:
            sender.query("IDENTIFY_SYSTEM")
    except LakeflowError as error:
        if not connection.value(_MAY_REPLICATE, service.replication_role or ""):
            yield Problem("error", f"The role {config.user} may not replicate.", service.to_replicate(config.user))
        elif refusal_in(error.__cause__) == "busy":
            return  # The WAL senders are counted apart, since a job may start beside a capture that has the last one.
        elif _is_relayed(connection):
            yield _pooler(connection, name, f"does not pass on a replication connection. {error}")
        else:
            problem = login_problem(name, config, error)
            yield Problem("error", f"A replication connection cannot be made. {problem.cause}", problem.fix)


def _is_relayed(connection: Connection) -> bool:
    return connection.pgconn.backend_pid != connection.process


def _pooler(connection: Connection, name: str, fault: str) -> Problem:
    fix = f"Give the server's direct address as `host` and `port` under `sources.{name}`."
    return Problem("error", f"{connection.address} is a pooler, which {fault}", fix)
