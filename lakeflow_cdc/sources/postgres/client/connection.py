"""A connection with the session settings that every read relies on."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import TYPE_CHECKING, Any

from lakeflow_cdc.model.errors import (
    ConfigError,
    DeniedError,
    LakeflowError,
    OutdatedError,
    SourceError,
    TransientError,
)
from lakeflow_cdc.model.log.position import Epoch
from lakeflow_cdc.sources.postgres.config.keys import PostgresConfig

if TYPE_CHECKING:
    import psycopg

APPLICATION_NAME = "lakeflow-cdc"
CONNECT_SECONDS = 5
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
}
# By SQLSTATE, or by its class: a lost connection, a rolled back transaction, a lack of resources, a shutdown, a lock.
_TRANSIENT = ("08", "40", "53", "57", "55P03")
_AFTER_DDL = ("42P01", "42703", "3F000")  # no such table, column or schema
_DENIED = "42501"


def quote(*names: str) -> str:
    """Return the names as one qualified identifier."""
    return ".".join('"' + name.replace('"', '""') + '"' for name in names)


def literal(text: str) -> str:
    """Return a text constant, for a statement that takes no parameters."""
    return "E'" + text.replace("\\", "\\\\").replace("'", "''") + "'"


def driver() -> ModuleType:
    try:
        import psycopg
    except ImportError:
        raise ConfigError(
            "A `postgres` source needs psycopg. Install lakeflow-cdc with its `postgres` extra."
        ) from None
    return psycopg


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
        self.address, self.epoch, psycopg = f"{host}:{port}", epoch, driver()
        with self.errors():
            self._link: psycopg.Connection[Any] = psycopg.connect(  # type: ignore[name-defined]
                host=host,
                port=port,
                dbname=config.database,
                user=config.user,
                password=config.password.get_secret_value(),
                application_name=APPLICATION_NAME,
                client_encoding="UTF8",
                connect_timeout=CONNECT_SECONDS,
                replication="database" if replication else None,
                autocommit=True,
                prepare_threshold=None,
                cursor_factory=psycopg.RawCursor,
            )
        self.version: int = self._link.info.server_version // 10_000
        settings = ", ".join(f"({literal(name)}, {literal(value)})" for name, value in _SETTINGS.items())
        self.query(
            f"SELECT pg_catalog.set_config(name, value, false) FROM (VALUES {settings}) wanted (name, value) "
            "WHERE pg_catalog.current_setting(name, true) IS NOT NULL"
        )

    @property
    def pgconn(self) -> "psycopg.pq.abc.PGconn":
        """libpq's own connection, for COPY and the replication stream. Use it within `errors`."""
        return self._link.pgconn

    def close(self) -> None:
        self._link.close()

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
            raise self._translated(error) from error

    def _translated(self, error: "psycopg.Error") -> LakeflowError:
        state, message = error.sqlstate or "08", error.diag.message_primary or " ".join(str(error).split())
        cause = f"PostgreSQL at {self.address}: {message.rstrip('.')}."
        if state.startswith(_TRANSIENT):
            return TransientError(cause)
        if state in _AFTER_DDL:
            return OutdatedError(f"DDL changed it while it was being read. {cause}")
        return DeniedError(cause) if state == _DENIED else SourceError(cause)


def connect(config: PostgresConfig, epoch: Epoch | None = None, replication: bool = False) -> Connection:
    """Connect to the epoch's server, or with no epoch to the primary."""
    config.require_login()
    return Connection(config, *config.addresses[0], epoch, replication)
