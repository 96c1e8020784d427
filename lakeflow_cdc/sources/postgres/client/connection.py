"""A connection with the session settings that every read relies on, and the choice among several hosts."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from lakeflow_cdc.model.errors import LakeflowError, SourceError, TableError, TransientError
from lakeflow_cdc.model.log.position import Epoch
from lakeflow_cdc.sources.postgres.client.certificate_advice import untrusted
from lakeflow_cdc.sources.postgres.client.failures import OF_SERVER, login_failure, translated
from lakeflow_cdc.sources.postgres.client.login import APPLICATION_NAME as APPLICATION_NAME
from lakeflow_cdc.sources.postgres.client.login import CONNECT_SECONDS as CONNECT_SECONDS
from lakeflow_cdc.sources.postgres.client.login import KEEPALIVES, libpq_options
from lakeflow_cdc.sources.postgres.client.login import driver as driver
from lakeflow_cdc.sources.postgres.config.keys import PostgresConfig

if TYPE_CHECKING:
    import psycopg

# A role's defaults could print values otherwise, hide rows, or end a long read. A server skips those that it lacks.
_SETTINGS = {
    "TimeZone": "UTC",
    "DateStyle": "ISO, YMD",
    "IntervalStyle": "iso_8601",
    "extra_float_digits": "3",
    "bytea_output": "hex",
    "lc_monetary": "C",
    "search_path": "pg_catalog",
    "row_security": "off",
    "standard_conforming_strings": "on",
    "array_nulls": "on",
    "quote_all_identifiers": "off",
    "default_transaction_isolation": "read committed",
    "default_transaction_read_only": "off",
    "statement_timeout": "0",
    "lock_timeout": "0",
    "transaction_timeout": "0",
    "idle_in_transaction_session_timeout": "0",
    "idle_session_timeout": "0",
    "jit": "off",
    # With these the server, too, notices a client that has vanished, and frees its slot and its snapshot.
    **{f"tcp_{name}": value for name, value in KEEPALIVES.items()},
}
# Each chunk connects, so one round trip makes the settings and identifies the server. The role's own `search_path`
# still applies to it. Aurora refuses to tell the WAL's position unless `wal_level` is logical.
_SETUP = """
SELECT (SELECT pg_catalog.count(pg_catalog.set_config(name, value, false)) FROM (VALUES {settings}) wanted (name, value)
        WHERE pg_catalog.current_setting(name, true) IS NOT NULL),
  pg_catalog.pg_backend_pid(), (pg_catalog.pg_control_system()).system_identifier, pg_catalog.pg_is_in_recovery(),
  CASE WHEN NOT pg_catalog.pg_is_in_recovery() AND pg_catalog.current_setting('wal_level') = 'logical'
       THEN pg_catalog.pg_walfile_name(pg_catalog.pg_current_wal_lsn()) END
""".format(settings=", ".join(f"('{name}', '{value}')" for name, value in _SETTINGS.items()))
_TIMELINE_DIGITS = 8  # with which the name of a WAL file starts


class StandbyError(SourceError):
    """Each host is a standby. A standby can decode, but cannot tell where the WAL ends."""


def quote(*names: str) -> str:
    """Return the names as one qualified identifier."""
    return ".".join('"' + name.replace('"', '""') + '"' for name in names)


def literal(text: str) -> str:
    """Return a text constant, for a statement that takes no parameters."""
    return "E'" + text.replace("\\", "\\\\").replace("'", "''") + "'"


def sqlstate_of(error: BaseException) -> str | None:
    """Return the server's code for an error that a `Connection` has raised."""
    return getattr(error.__cause__, "sqlstate", None)


class Connection:
    """A connection to one host, in autocommit. Errors arrive as `LakeflowError`s.

    A replication connection also takes replication commands, but no parameters.
    """

    def __init__(
        self, config: PostgresConfig, host: str, port: int, epoch: Epoch | None = None, replication: bool = False
    ) -> None:
        self.host, self.port, self.address, self.epoch = host, port, f"{host}:{port}", epoch
        library = driver()
        try:
            with libpq_options(config, host, port, replication) as options:
                self._link: psycopg.Connection[Any] = library.connect(
                    **options, autocommit=True, prepare_threshold=None, cursor_factory=library.RawCursor
                )
        except library.Error as error:
            raise login_failure(error, self.address, (config.user, config.database)) from error
        self.version: int = self._link.info.server_version // 10_000
        try:
            [(_, process, system_id, is_standby, wal_file)] = self.query(_SETUP)
        except LakeflowError as error:
            self.close()
            if isinstance(error, TableError):
                raise SourceError(*error.args) from error.__cause__
            raise
        self.process: int = process
        self.system_id = str(system_id)  # a standby and a restored copy have the same
        self.is_standby: bool = is_standby
        self.timeline = int(wal_file[:_TIMELINE_DIGITS], 16) if wal_file else 0  # 0 if it cannot be a source

    @property
    def server(self) -> str:
        """A primary's identity. It stays the same when its address changes, and changes with a promotion."""
        return f"{self.system_id}/{self.timeline}"

    @property
    def pgconn(self) -> "psycopg.pq.abc.PGconn":
        """libpq's own connection, for COPY and the replication stream. Use it within `errors`."""
        return self._link.pgconn

    def close(self) -> None:
        self._link.close()

    def cancel(self) -> None:
        """Ask the server to end the statement that it is running."""
        with self.errors():
            self._link.cancel_safe(timeout=CONNECT_SECONDS)

    def query(self, sql: str, *values: object) -> list[tuple[Any, ...]]:
        """Run a statement with a small result, and return its rows. The values are its `$1`, `$2` and so on."""
        with self.errors():
            cursor = self._link.execute(sql.encode(), values or None)
            return cursor.fetchall() if cursor.description is not None else []

    def value(self, sql: str, *values: object) -> Any:
        """Return the first value of the query's first row."""
        return self.query(sql, *values)[0][0]

    @contextmanager
    def transaction(self, mode: str = "") -> Iterator[None]:
        """Run the block in a transaction of that mode, or in the transaction that is already open."""
        if self._link.info.transaction_status != driver().pq.TransactionStatus.IDLE:
            yield
            return
        with self.errors(), self._link.transaction():
            if mode:
                self.query(f"SET TRANSACTION {mode}")
            yield

    @contextmanager
    def errors(self) -> Iterator[None]:
        """Turn psycopg's errors into the product's."""
        try:
            yield
        except driver().Error as error:
            raise translated(error, self.address) from error


def primaries(config: PostgresConfig, epoch: Epoch | None = None, replication: bool = False) -> Iterator[Connection]:
    """Yield a connection to each primary that answers, starting with the epoch's host. Raise if there is none."""
    config.require_login()
    failures: list[LakeflowError] = []
    for host, port in sorted(config.addresses, key=lambda pair: not epoch or epoch.host != f"{pair[0]}:{pair[1]}"):
        try:
            connection = Connection(config, host, port, epoch, replication)
        except (TransientError, SourceError) as error:
            failures.append(error)
            continue
        if connection.is_standby:
            connection.close()
            # A pipeline that has an epoch has had a primary, so this may be the middle of a failover.
            kind = TransientError if epoch else StandbyError
            failures.append(kind(f"PostgreSQL at {connection.address} is a standby, and only a primary can be read."))
        else:
            yield connection
    if len(failures) == len(config.addresses):
        main = min(failures, key=lambda error: (not isinstance(error, TransientError), isinstance(error, StandbyError)))
        message = " ".join(map(str, failures))
        if advice := untrusted(config, message):
            raise (TransientError(str(advice)) if isinstance(main, TransientError) else advice) from main.__cause__
        raise type(main)(message) from main.__cause__


def connect(config: PostgresConfig, epoch: Epoch | None = None, replication: bool = False) -> Connection:
    """Connect to the epoch's server, or with no epoch to the primary. Of two, that is the one promoted last."""
    if epoch is None:
        newest, *others = sorted(primaries(config, None, replication), key=lambda connection: -connection.timeline)
        for other in others:
            other.close()
        return newest
    for connection in primaries(config, epoch, replication):
        if connection.server == epoch.server.partition(" ")[0]:  # the rest tells one slot from the next
            return connection
        connection.close()
    raise TransientError(
        "The server that capture has been reading does not answer, and another does. Capture moves to it."
    )


@contextmanager
def of_one_table() -> Iterator[None]:
    """Turn a server's error into a TableError, unless the error is known to concern the whole server."""
    try:
        yield
    except SourceError as error:
        if (state := sqlstate_of(error)) is None or state.startswith(OF_SERVER):
            raise
        raise TableError(f"{error} Repair the table, and run `resnapshot` on it.") from error.__cause__
