"""A throwaway PostgreSQL on loopback, for the demo and the tests.

PostgreSQL refuses to run as root. Under root it runs as `nobody`, who cannot reach root's home. So its programs are
then kept in the temporary folder, as its data always is.
"""

import fcntl
import os
import secrets
import shutil
import signal
import stat
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lakeflow_cdc.local import conda
from lakeflow_cdc.local.children import free_ports, keep, swept_folder
from lakeflow_cdc.local.errors import NotInstalledError
from lakeflow_cdc.local.keeper import as_account
from lakeflow_cdc.model.errors import JobError, LakeflowError
from lakeflow_cdc.model.text.printable import lines
from lakeflow_cdc.waiting import wait_until

VERSION = "17"
DATABASE = "app"
_START_SECONDS = 300
_LOG = "postgres.log"
_LOCAL = ("--listen_addresses=127.0.0.1", "--unix_socket_directories=", "--password_encryption=scram-sha-256")
LOGICAL = ("--wal_level=logical",)
# The user's PG* variables are meant for another server.
_LOOPBACK = {"host": "127.0.0.1", "hostaddr": "127.0.0.1", "sslmode": "prefer", "channel_binding": "prefer"}
_ROLES = """
CREATE ROLE app LOGIN PASSWORD '{password}';
CREATE ROLE cdc LOGIN REPLICATION PASSWORD '{password}' IN ROLE app
"""


@dataclass(frozen=True)
class LocalPostgres:
    """A server's programs, folder, port and password."""

    programs: Path
    folder: Path
    port: int
    # Of the superuser `postgres`, of `app`, which owns the database, and of `cdc`, which has what replication needs.
    password: str

    @property
    def data(self) -> Path:
        return self.folder / "data"

    def connect(self, schema: str | None = None, user: str = "app", dbname: str = DATABASE, **options: Any) -> Any:
        """Open a connection in autocommit, which finds tables in that schema."""
        login = {"port": self.port, "user": user, "password": self.password, "dbname": dbname}
        path = {"options": f"-c search_path={schema or 'public'},public", "client_encoding": "UTF8"}
        return _psycopg().connect(**_LOOPBACK | login | path | options, autocommit=True, prepare_threshold=None)

    def sql(self, script: str, schema: str | None = None, **options: Any) -> list[tuple[Any, ...]]:
        """Run a script as one transaction on a new connection, and return the rows of its last statement."""
        with self.connect(schema, **options) as connection:
            cursor = connection.execute(script)
            while cursor.nextset():
                pass
            return list(cursor.fetchall()) if cursor.description is not None else []

    def source(self, *include: str) -> dict[str, Any]:
        """Return an entry for `sources` in a pipeline file."""
        login = {"database": DATABASE, "user": "cdc", "password": self.password}
        return {"type": "postgres", "host": "127.0.0.1", "port": self.port, **login, "include": list(include)}

    def run(self, program: str, *arguments: str | Path) -> None:
        """Run one of the server's programs under the server's account."""
        command, environment = [self.programs / program, *arguments], os.environ | {"PGPASSWORD": self.password}
        done = subprocess.run(
            command, cwd=self.folder, env=environment, capture_output=True, text=True, **as_account(_account())
        )
        if done.returncode:
            raise LakeflowError(lines(f"PostgreSQL's {program} failed:", *done.stderr[-2000:].splitlines()))


@contextmanager
def local_postgres(
    version: str = VERSION, settings: Sequence[str] = LOGICAL, extensions: Sequence[str] = ()
) -> Iterator[LocalPostgres]:
    """Create a new server, and run it within the block. PostgreSQL is installed first if it is missing."""
    programs = _installed(version, extensions)
    with server_folder() as folder:
        server = LocalPostgres(programs, folder, free_ports(1)[0], secrets.token_hex(12))
        (folder / "password").write_text(server.password)
        (folder / "password").chmod(0o644)  # for the server's account. No other can enter the folder.
        login = ("--username=postgres", "--pwfile=password", "--auth=scram-sha-256")
        server.run("initdb", "--no-sync", *login, "--encoding=UTF8", "--locale=C", server.data)
        with serving(server, settings):
            server.sql(_ROLES.format(password=server.password), user="postgres", dbname="postgres")
            server.sql(f"CREATE DATABASE {DATABASE} OWNER app", user="postgres", dbname="postgres")
            yield server


@contextmanager
def server_folder() -> Iterator[Path]:
    """Yield a temporary folder that belongs to the server's account."""
    with swept_folder("lakeflow-cdc-postgres-", _temporary_folder()) as folder:
        if account := _account():
            shutil.chown(folder, account)
        yield folder


@contextmanager
def serving(server: LocalPostgres, settings: Sequence[str] = LOGICAL) -> Iterator[None]:
    """Run the server within the block. Its data folder must exist."""
    command = [str(server.programs / "postgres"), "-D", str(server.data), f"--port={server.port}", *_LOCAL, *settings]
    with (server.folder / "users.lock").open("a") as users:
        fcntl.flock(users, fcntl.LOCK_SH)
        log = server.folder / _LOG
        keeper = keep(command, log, server.folder / "users.lock", account=_account(), ending=signal.SIGINT)
        try:
            wait_until(lambda: keeper.poll() is not None or _answers(server), every=0.05, timeout=_START_SECONDS)
            if not _answers(server):
                raise LakeflowError(lines("PostgreSQL did not start:", *log.read_text()[-2000:].splitlines()))
            yield
        finally:
            fcntl.flock(users, fcntl.LOCK_UN)
            keeper.wait()


def _installed(version: str, extensions: Sequence[str]) -> Path:
    earlier = os.umask(0o022)  # so that the server's account can run them
    try:
        return conda.installed("postgresql", version, extensions, _folder_for_programs()) / "bin"
    finally:
        os.umask(earlier)


def _account() -> str:
    return "nobody" if os.geteuid() == 0 else ""


def _temporary_folder() -> Path:
    """Return the temporary folder, or the usual one if the server's account cannot enter that."""
    folder = Path(tempfile.gettempdir()).resolve()
    is_open = all(each.stat().st_mode & stat.S_IXOTH for each in (folder, *folder.parents))
    return folder if is_open or not _account() else Path("/tmp")


def _folder_for_programs() -> Path | None:
    if not _account():
        return None
    folder = _temporary_folder() / "lakeflow-cdc-programs"
    folder.mkdir(0o755, exist_ok=True)
    found = folder.lstat()
    if found.st_uid != 0 or not stat.S_ISDIR(found.st_mode) or found.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise JobError(f"Another user can write to {folder}, where PostgreSQL is to be installed. Delete that folder.")
    return folder


def _answers(server: LocalPostgres) -> bool:
    psycopg = _psycopg()
    address = psycopg.conninfo.make_conninfo(**_LOOPBACK, port=server.port, user="postgres")
    return bool(psycopg.pq.PGconn.ping(address.encode()) == psycopg.pq.Ping.OK)


def _psycopg() -> Any:
    try:
        import psycopg
    except ImportError:
        raise NotInstalledError(
            "A local PostgreSQL needs psycopg. Install lakeflow-cdc with its `demo` extra."
        ) from None
    return psycopg
