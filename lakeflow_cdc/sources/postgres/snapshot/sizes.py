"""Estimates a table's size, with all of its partitions."""

from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.sources.postgres.client.connection import Connection, quote
from lakeflow_cdc.sources.postgres.snapshot.locks import reading
from lakeflow_cdc.sources.protocol import TableSize

_SAMPLED_PAGES = 200
_ROOT = """
SELECT c.oid, relkind = 'p', current_setting('block_size')::int,
  has_schema_privilege(relnamespace, 'USAGE') AND has_table_privilege(c.oid, 'SELECT')
    AND NOT row_security_active(c.oid)
FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
WHERE nspname = $1 AND relname = $2 AND relkind IN ('r', 'p')
"""
_LEAVES = """
SELECT coalesce(pg_relation_size(oid), 0) / $2, coalesce(pg_relation_size(reltoastrelid), 0), relpages, reltuples
FROM pg_class WHERE relkind = 'r' AND oid IN (SELECT $1::oid UNION SELECT relid::oid FROM pg_partition_tree($1::oid))
"""


def size(connection: Connection, name: TableName) -> TableSize:
    """Go by the statistics. Count a sample if they are missing, or are of a much smaller or nearly empty table."""
    with reading(connection):
        if not (found := connection.query(_ROOT, name.database, name.table)):
            return TableSize(0, 0)
        [(oid, is_partitioned, page_bytes, is_readable)] = found
        pages, toast_bytes, rows, is_known = 0, 0, 0.0, True
        for leaf_pages, leaf_toast_bytes, counted_pages, counted_rows in connection.query(_LEAVES, oid, page_bytes):
            pages, toast_bytes = pages + leaf_pages, toast_bytes + leaf_toast_bytes
            rows += max(counted_rows, 0) * leaf_pages / max(counted_pages, 1)
            is_known &= not leaf_pages or leaf_pages / 2 <= counted_pages <= counted_rows
        if is_readable and not is_known:
            share, table = min(_SAMPLED_PAGES / pages, 1), quote(name.database, name.table)
            sample = f"{'' if is_partitioned else 'ONLY'} {table} TABLESAMPLE SYSTEM ($1) REPEATABLE (0)"
            rows = connection.value(f"SELECT count(*) FROM {sample}", 100.0 * share) / share
    if rows < 1:
        return TableSize(0, 0)
    return TableSize(round(rows), round(min(pages / rows, 1) * page_bytes + toast_bytes / rows))
