"""Translates a source's keys into libpq's options.

libpq takes what it is not given from PG* variables, `~/.pgpass` and `~/.postgresql`. Those differ between the driver
and the executors, and could weaken TLS. So it is given every option.
"""

import os
import ssl
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType

from lakeflow_cdc.model.errors import ConfigError
from lakeflow_cdc.sources.certificates import LOOPBACK
from lakeflow_cdc.sources.postgres.config.keys import PostgresConfig
from lakeflow_cdc.sources.postgres.config.tls import PostgresTls

APPLICATION_NAME = "lakeflow-cdc"
CONNECT_SECONDS = 10
# A peer that has vanished is noticed after a minute. A peer that is only slow still answers the probes.
KEEPALIVES = {"keepalives_idle": "30", "keepalives_interval": "10", "keepalives_count": "3"}
_NO_FILE = f"{os.devnull}/none"  # for an empty path, libpq would look in the home folder
_OPEN_FILES = Path("/proc/self/fd")
_OPTIONS = {
    **KEEPALIVES,
    **dict.fromkeys(("passfile", "sslrootcert", "sslcert", "sslkey", "sslcrl"), _NO_FILE),
    "tcp_user_timeout": "60000",  # no probe is sent while a query waits for its acknowledgement
    "connect_timeout": str(CONNECT_SECONDS),
    "application_name": APPLICATION_NAME,
    "client_encoding": "UTF8",
    "gssencmode": "disable",
    "require_auth": "!gss,!sspi",  # Kerberos would log in with the ticket of whoever runs the process
    "sslcertmode": "allow",
    "min_protocol_version": "3.0",
    "max_protocol_version": "3.0",
}


def driver() -> ModuleType:
    try:
        import psycopg
    except ImportError:
        raise ConfigError(
            "A `postgres` source needs psycopg. Install lakeflow-cdc with its `postgres` extra: "
            "pip install 'lakeflow-cdc[postgres]'"
        ) from None
    return psycopg


def tls_for(config: PostgresConfig, host: str) -> PostgresTls:
    is_local = host in LOOPBACK or host.startswith("/")
    return config.tls or (PostgresTls(mode="disable") if is_local else PostgresTls())


@contextmanager
def libpq_options(config: PostgresConfig, host: str, port: int, replication: bool) -> Iterator[dict[str, str]]:
    """Yield the options. The files that they name exist only within the block, which libpq needs no longer."""
    tls = tls_for(config, host)
    options = _defaults() | {
        "host": host,
        "port": str(port),
        "dbname": config.database,
        "user": config.user,
        "password": config.password.get_secret_value(),
        "replication": "database" if replication else "",
        "sslmode": tls.mode,
        "channel_binding": tls.channel_binding,
    }
    texts = {
        "sslrootcert": tls.verifies and (tls.ca or system_authorities()),
        "sslcert": tls.cert,
        "sslkey": tls.key and tls.key.get_secret_value(),
    }
    with ExitStack() as files:
        yield options | {name: files.enter_context(_private_file(text)) for name, text in texts.items() if text}


@cache
def _defaults() -> dict[str, str]:
    """Return a value for each option that this libpq would look up. A `service` then has nothing left to set."""
    known = {option.keyword.decode(): option for option in driver().pq.Conninfo.parse(b"")}
    compiled = {name: (option.compiled or b"").decode() for name, option in known.items() if option.envvar}
    del compiled["service"]
    return compiled | {name: value for name, value in _OPTIONS.items() if name in known}


@cache
def system_authorities() -> str:
    """Return the certificates that Python trusts. The OpenSSL in psycopg's wheel looks where it was built."""
    paths = ssl.get_default_verify_paths()
    files = [Path(paths.cafile)] if paths.cafile else Path(paths.capath).glob("*.[0-9]") if paths.capath else []
    return "\n".join(file.read_text(errors="replace") for file in files if file.exists())


@contextmanager
def _private_file(text: str) -> Iterator[str]:
    """Yield the path of a file that only this user can read. On Linux it has no name, so even a kill leaves nothing."""
    has_name = not _OPEN_FILES.is_dir()
    with (tempfile.NamedTemporaryFile if has_name else tempfile.TemporaryFile)("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        yield file.name if has_name else str(_OPEN_FILES / str(file.fileno()))
