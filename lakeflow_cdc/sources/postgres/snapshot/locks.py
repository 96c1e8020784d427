"""The lock under which a table is read. It is the one that any SELECT takes, so only DDL waits for it."""

from collections.abc import Iterator
from contextlib import contextmanager

from lakeflow_cdc.sources.postgres.client.connection import Connection, of_one_table
from lakeflow_cdc.sources.postgres.schema.definition import PgTable
from lakeflow_cdc.sources.postgres.schema.eligibility import quoted_name

LOCK_SECONDS = 10.0


def own_rows(table: PgTable) -> str:
    """Return the table as FROM takes it: with its partitions, and without the tables that inherit from it."""
    return quoted_name(table) if table.is_partitioned else f"ONLY {quoted_name(table)}"


@contextmanager
def reading(connection: Connection) -> Iterator[None]:
    """Run the block in a transaction that gives up on a table that DDL has locked, so that the others can go on."""
    with of_one_table(), connection.transaction():
        connection.query(f"SET LOCAL lock_timeout = {round(LOCK_SECONDS * 1000)}")
        yield


@contextmanager
def locked(connection: Connection, table: PgTable) -> Iterator[None]:
    """Keep DDL off the table during the block.

    COPY would take its snapshot first and then wait for the lock. A table that was rewritten meanwhile looks empty to
    such a snapshot.
    """
    with reading(connection):
        # One process prints all rows anyway. Passing them to it from parallel workers costs the server a third more.
        connection.query("SET LOCAL max_parallel_workers_per_gather = 0")
        connection.query(f"LOCK TABLE {own_rows(table)} IN ACCESS SHARE MODE")
        yield
