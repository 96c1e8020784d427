"""Sorts psycopg's errors into outages, errors of one table, and errors that end the job."""

import re
from collections.abc import Collection
from typing import TYPE_CHECKING, Literal

from lakeflow_cdc.model.errors import DeniedError, LakeflowError, OutdatedError, SourceError, TransientError
from lakeflow_cdc.sources.postgres.client.login import driver

if TYPE_CHECKING:
    import psycopg

# By SQLSTATE, or by its class: a lost connection, a rolled back transaction, a lack of resources, a shutdown, a lock,
# a slot that is in use, a timeout, and a snapshot that is too old.
_TRANSIENT = ("08", "40", "53", "57", "55P03", "55006", "25P03", "25P04", "72")
_AFTER_DDL = ("42P01", "42703", "3F000")  # no such table, column or schema
_DENIED = "42501"  # a grant is missing, or a policy would hide rows
_INTERNAL, _BESIDE_DDL = "XX000", re.compile("could not open relation with OID|cache lookup failed")
# Errors of the whole server: the login, the database, a write that is refused, and a setting.
OF_SERVER = ("28", "3D", "25006", "F0")

Refusal = Literal["busy", "tls", "hba", "replication", "database", "connect", "login"]
# libpq does not tell the SQLSTATE of a failed login. The first pattern that its message has decides.
_REFUSALS: dict[Refusal, str] = {
    "busy": "too many|connection slots|standby connections|the database system|SSL SYSCALL|unexpected eof",
    "hba": r"pg_hba\.conf",
    "tls": "certificate|SSL error|support SSL|channel binding|insecure|SSL required|SSL connection is required",
    "replication": "(?i)wal ?sender",
    "database": "database .* does not exist|no such database|not currently accepting",
    "connect": "permission denied for database",
    "login": "(?i)password|authentication|role .* (does not exist|not permitted)|user not found|conversion between",
}
_PREAMBLE = re.compile(r"connection (failed|is bad): |connection to server (at|on) .*? failed: |FATAL: +")


def translated(error: "psycopg.Error", address: str) -> LakeflowError:
    """Return the product's error for one that an open connection has raised."""
    message = error.diag.message_primary or " ".join(str(error).split())
    cause = f"PostgreSQL at {address}: {message.rstrip('.')}."
    if (state := error.sqlstate) is None:  # the server has said nothing
        is_of_use = isinstance(error, driver().DataError | driver().ProgrammingError)
        return SourceError(cause) if is_of_use else TransientError(cause)
    if state.startswith(_TRANSIENT) or (state == _INTERNAL and _BESIDE_DDL.search(message)):
        return TransientError(cause)
    if state in _AFTER_DDL:
        return OutdatedError(f"DDL changed it while it was being read. {cause}")
    return DeniedError(cause) if state == _DENIED else SourceError(cause)


def login_failure(error: "psycopg.Error", address: str, names: Collection[str]) -> LakeflowError:
    """Return the product's error for a failed attempt to connect. `names` are those of the user and the database."""
    attempts = str(error).partition("\nMultiple connection attempts failed")
    parts = (line.strip().rstrip(".") for line in _PREAMBLE.sub("", attempts[2] or attempts[0]).splitlines())
    message = ". ".join(
        dict.fromkeys(filter(None, (re.sub("^- host: .*?': |.*All failures were:", "", p) for p in parts)))
    )
    cause = f"PostgreSQL at {address}: {message}."
    # A server that speaks another language still names, in quotes, the user or the database that it refuses.
    names_one = any(re.search(rf"[\"«»] ?{re.escape(name)} ?[\"«»]", message) for name in names)
    refusal = refusal_in(error) or ("login" if names_one and "resolve host" not in message else "busy")
    return TransientError(cause) if refusal == "busy" else SourceError(cause)


def refusal_in(error: BaseException | None) -> Refusal | None:
    """Return why a server that answered has refused the connection, if psycopg's error shows that."""
    if error is None or "failed to resolve host" in str(error):
        return None
    text = _PREAMBLE.sub("", re.sub("- host: .*?': ", "", str(error)))
    without_names = re.sub('"[^"]*"', '""', text)
    return next((kind for kind, pattern in _REFUSALS.items() if re.search(pattern, without_names)), None)
