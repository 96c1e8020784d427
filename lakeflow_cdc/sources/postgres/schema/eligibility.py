"""Decides whether a table may be published, and whether it can be copied. Each reason ends with its remedy."""

from lakeflow_cdc.sources.postgres.client.connection import quote
from lakeflow_cdc.sources.postgres.config.keys import PostgresConfig
from lakeflow_cdc.sources.postgres.schema.definition import FULL, Partition, PgTable


def quoted_name(table: PgTable | Partition) -> str:
    return quote(table.name.database, table.name.table)


def why_unpublishable(table: PgTable) -> str | None:
    """Return why the log cannot tell the table's changes. Publishing such a table may make its UPDATEs fail."""
    alter = f"ALTER TABLE {quoted_name(table)}"
    if not table.is_logged and not table.is_partitioned:
        return f"It is unlogged, so the WAL lacks its changes. Exclude it, or run: {alter} SET LOGGED;"
    if not table.columns:
        return "It has no columns. Exclude it."
    if not table.by_number.keys() >= set(table.key):
        return (
            f"Its key has a generated column, which the WAL lacks. Give it another key: {alter} REPLICA IDENTITY ...;"
        )
    if table.is_partitioned:
        if not table.key:
            return (
                f"It is partitioned, and so needs a primary key that is not deferrable: {alter} ADD PRIMARY KEY (...);"
            )
        return next(filter(None, (_why_leaf_is_unpublishable(table, leaf) for leaf in table.leaves.values())), None)
    if table.identity == FULL:
        return _why_not_full(table, table)
    if table.identity == "n":
        return f"Its replica identity is NOTHING. Run: {alter} REPLICA IDENTITY {'DEFAULT' if table.key else 'FULL'};"
    if not table.key:
        lack = "Its primary key is deferrable" if table.has_deferrable_key else "It has no primary key"
        lack = "The index of its replica identity is gone" if table.identity == "i" else lack
        return (
            f"{lack}, so it has no replica identity, and publishing it would make its UPDATEs fail. "
            f"Give it a key, or run: {alter} REPLICA IDENTITY FULL;"
        )
    return None


def why_unreadable(table: PgTable, user: str) -> str | None:
    """Return why the user cannot read all of the table's rows. The stream would have them, so it is not published."""
    if not table.is_readable:
        return (
            f"The user may not read it. Run: GRANT USAGE ON SCHEMA {quote(table.name.database)} TO {quote(user)}; "
            f"GRANT SELECT ON {quoted_name(table)} TO {quote(user)};"
        )
    if table.has_row_security:
        return f"Row-level security may hide some of its rows. Exclude it, or run: ALTER ROLE {quote(user)} BYPASSRLS;"
    return None


def why_unpublished(table: PgTable, config: PostgresConfig) -> str | None:
    """Return why the publication does not send all of the table's changes, and will not unless a person acts."""
    if table.membership.token:
        return table.membership.obstacle
    if config.publication:
        fix = f"ALTER PUBLICATION {quote(config.publication)} ADD TABLE ONLY {quoted_name(table)};"
        return f"The publication {config.publication} omits it. Exclude it, or run: {fix}"
    if not table.is_owned:
        return (
            "Only its owner may publish it. Name a publication of your own in `publication`, "
            f"or run: GRANT {quote(table.owner)} TO {quote(config.user)};"
        )
    return None


def find_obstacle(table: PgTable, config: PostgresConfig) -> str | None:
    """Return why the table can get no copy, or None if it can once it is published."""
    return why_unpublishable(table) or why_unreadable(table, config.user) or why_unpublished(table, config)


def _why_leaf_is_unpublishable(table: PgTable, leaf: Partition) -> str | None:
    if not leaf.is_logged:
        return f"Its partition {leaf.name} is unlogged or foreign, so the WAL lacks its changes. Exclude the table."
    if leaf.identity == FULL:
        return _why_not_full(table, leaf)
    if leaf.identity == "n" or set(leaf.key) != set(table.key):
        fix = f"ALTER TABLE {quoted_name(leaf)} REPLICA IDENTITY DEFAULT;"
        return f"The replica identity of its partition {leaf.name} is not the primary key. Run: {fix}"
    return None


def _why_not_full(table: PgTable, holder: PgTable | Partition) -> str | None:
    if not (virtual := [name for name, is_virtual in table.unlogged_columns if is_virtual]):
        return None
    return (
        f"REPLICA IDENTITY FULL cannot have its virtual column {virtual[0]}, so publishing it would make its UPDATEs "
        f"fail. Give it a primary key, and run: ALTER TABLE {quoted_name(holder)} REPLICA IDENTITY DEFAULT;"
    )
