"""The product's own publication. A table in it that has no replica identity makes the application's UPDATEs fail."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

from lakeflow_cdc.model.errors import LakeflowError, OutdatedError, SourceError, TransientError
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.sources.postgres.client.connection import Connection, literal, quote, sqlstate_of
from lakeflow_cdc.sources.postgres.config.keys import PostgresConfig
from lakeflow_cdc.sources.postgres.schema import catalog
from lakeflow_cdc.sources.postgres.schema.definition import PgTable
from lakeflow_cdc.sources.postgres.schema.eligibility import find_obstacle, why_unpublishable
from lakeflow_cdc.sources.postgres.schema.membership import FIRST_WITH_GENERATED, Publication, read_publication
from lakeflow_cdc.telemetry.failpoints import failpoint
from lakeflow_cdc.telemetry.logs import log

# This comment tells the product's publications from the user's, so it never changes.
_MARK = "lakeflow-cdc keeps this publication. Do not alter it."
_GENERATED = "(publish_generated_columns = stored)"
_TABLES_AT_ONCE = 100  # Each stays locked until all are done.
_LOCK_TIMEOUT = "50ms"
_OUTAGES = ("08", "57")  # the classes of SQLSTATE for a lost connection and for a shutdown
_OWNER = """
SELECT obj_description(oid, 'pg_publication') IS NOT DISTINCT FROM $2,
  pg_has_role(pubowner, 'USAGE'), pg_get_userbyid(pubowner)::text
FROM pg_publication WHERE pubname = $1
"""
# Publishing takes a ShareUpdateExclusiveLock, which lets readers and writers through, but not DDL or a vacuum.
_FREE = """
SELECT c.oid, format('%I.%I', nspname, relname) FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
WHERE c.oid = ANY ($1::oid[]) AND c.oid NOT IN (
  SELECT relation FROM pg_locks JOIN pg_database d ON d.oid = database AND datname = current_database()
  WHERE locktype = 'relation' AND mode NOT IN ('AccessShareLock', 'RowShareLock', 'RowExclusiveLock', 'SIReadLock'))
ORDER BY c.oid
"""

_Names = Mapping[int, str]  # each table's name as SQL spells it, by its OID


def is_ours(connection: Connection, name: str) -> bool:
    """Return whether the product has made a publication of that name."""
    return any(is_marked for is_marked, _, _ in connection.query(_OWNER, name, _MARK))


def why_not_ours(connection: Connection, config: PostgresConfig) -> str | None:
    """Return why the product cannot keep the publication that has the name of its own, if there is one."""
    return None if config.publication else _why_unusable(connection, config, read_publication(connection, config))


def require_usable(connection: Connection, config: PostgresConfig) -> Publication:
    """Return the publication. Only the product's own may be missing."""
    publication = read_publication(connection, config)
    if config.publication and not publication.oid:
        raise SourceError(
            f"The publication {config.publication} does not exist in the database {config.database}. "
            "Create it, or remove the key `publication`."
        )
    if not config.publication and (reason := _why_unusable(connection, config, publication)):
        raise SourceError(reason)
    return publication


def create_publication(connection: Connection, name: str) -> None:
    options = f"WITH {_GENERATED}" if connection.version >= FIRST_WITH_GENERATED else ""
    with _writing(connection):
        connection.query(f"CREATE PUBLICATION {quote(name)} {options}")
        connection.query(f"COMMENT ON PUBLICATION {quote(name)} IS {literal(_MARK)}")


def drop_if_ours(connection: Connection, name: str) -> None:
    if is_ours(connection, name):
        with _writing(connection, lock_timeout="5s"):
            connection.query(f"DROP PUBLICATION IF EXISTS {quote(name)}")


def align(connection: Connection, config: PostgresConfig, tables: Mapping[TableName, PgTable]) -> bool:
    """Make the product's own publication fit these included tables, and return whether that changed it.

    A table that is busy is left for the next call. Call this outside a transaction.
    """
    if config.publication:
        return False
    publication = require_usable(connection, config)
    if not publication.oid:  # A new one would not do, since the slot reads the catalog as it was at each change.
        raise TransientError(f"The publication {publication.name} was dropped.")
    to_remove = publication.tables.keys() - {table.oid for table in tables.values() if not why_unpublishable(table)}
    to_add = {table.oid for table in tables.values() if not find_obstacle(table, config)} - publication.tables.keys()
    has_changed = not publication.has_generated
    if not publication.has_generated:
        with _writing(connection):
            connection.query(f"ALTER PUBLICATION {quote(publication.name)} SET {_GENERATED}")
    for oids, change in ((to_remove, _remove), (to_add, _add)):
        free = connection.query(_FREE, list(oids)) if oids else []
        for start in range(0, len(free), _TABLES_AT_ONCE):
            has_changed |= _attempt(connection, partial(change, connection, config), free[start:][:_TABLES_AT_ONCE])
    return has_changed


def _why_unusable(connection: Connection, config: PostgresConfig, publication: Publication) -> str | None:
    name = publication.name
    for is_marked, may_alter, owner in connection.query(_OWNER, name, _MARK):
        if not is_marked:
            return (
                f"A publication named {name} exists, and lakeflow-cdc has not made it. "
                "Name it in `publication` to use it as it is, or give the source another name in `slot`."
            )
        if not may_alter:
            fix = f"ALTER PUBLICATION {quote(name)} OWNER TO {quote(config.user)};"
            return f"The publication {name} belongs to {owner}, so the user may not alter it. Run: {fix}"
    if publication.filtered or publication.schemas or publication.is_via_root or not publication.has_every_operation:
        return (
            f"The publication {name} has been altered: it filters or reroutes changes, or has a whole schema. "
            f"Undo that, or run: DROP PUBLICATION {quote(name)}; Every table is then copied again."
        )
    return None


@contextmanager
def _writing(connection: Connection, lock_timeout: str = _LOCK_TIMEOUT) -> Iterator[None]:
    """Run the block in a transaction whose locks are held briefly, even if a synchronous standby is down."""
    with connection.transaction():
        connection.query(
            "SELECT set_config('lock_timeout', $1, true), set_config('synchronous_commit', 'local', true)", lock_timeout
        )
        yield


def _attempt(connection: Connection, change: Callable[[_Names], None], tables: Sequence[tuple[int, str]]) -> bool:
    """Make the change for as many of the tables as allow it, and return whether any did."""
    try:
        failpoint("publication.altering", oids=[oid for oid, _ in tables])
        with _writing(connection):
            change(dict(tables))
        return True
    except LakeflowError as error:
        if isinstance(error, TransientError) and (sqlstate_of(error) or _OUTAGES[0]).startswith(_OUTAGES):
            raise
        if half := len(tables) // 2:
            return _attempt(connection, change, tables[:half]) | _attempt(connection, change, tables[half:])
        report = log.debug if isinstance(error, TransientError | OutdatedError) else log.warning
        report("The publication could not be altered for %s, which will be tried again: %s", tables[0][1], error)
        return False


def _remove(connection: Connection, config: PostgresConfig, names: _Names) -> None:
    _alter(connection, config, "DROP", names)


def _add(connection: Connection, config: PostgresConfig, names: _Names) -> None:
    """Publish the tables. Their locks keep DDL out from the second look at them until the commit."""
    publication = _alter(connection, config, "ADD", names)
    partitioned = connection.query("SELECT oid FROM pg_class WHERE oid = ANY ($1::oid[]) AND relkind = 'p'", [*names])
    if partitioned:  # Publishing locks only the root.
        connection.query(f"LOCK TABLE {', '.join(names[oid] for (oid,) in partitioned)} IN ACCESS SHARE MODE")
    failpoint("publication.locked", oids=list(names))
    for described in catalog.describe_all(connection, names.keys(), publication).values():
        if reason := find_obstacle(described.table, config):
            raise OutdatedError(reason)


def _alter(connection: Connection, config: PostgresConfig, verb: str, names: _Names) -> Publication:
    listed = ", ".join(f"ONLY {name}" for name in names.values())
    connection.query(f"ALTER PUBLICATION {quote(config.publication_name)} {verb} TABLE {listed}")
    publication = read_publication(connection, config)
    if any((oid in publication.tables) != (verb == "ADD") for oid in names):
        raise OutdatedError("Another table has taken its name.")
    return publication
