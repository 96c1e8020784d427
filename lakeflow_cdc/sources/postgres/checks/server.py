"""Checks that a server, its settings and the user's rights allow replication."""

from collections.abc import Iterator
from contextlib import closing
from functools import cache, partial

from lakeflow_cdc.model.errors import LakeflowError
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.problems import Problem
from lakeflow_cdc.sources.includes import Visible, include_problems
from lakeflow_cdc.sources.postgres.checks.access import login_problem, pooler_problem, replication_problems
from lakeflow_cdc.sources.postgres.checks.failover import failover_problems as failover_problems
from lakeflow_cdc.sources.postgres.checks.publication import publication_problems
from lakeflow_cdc.sources.postgres.checks.services import service_of
from lakeflow_cdc.sources.postgres.checks.settings import read_settings, setting_problems
from lakeflow_cdc.sources.postgres.checks.slots import slot_problems
from lakeflow_cdc.sources.postgres.checks.synchronous import synchronous_problem
from lakeflow_cdc.sources.postgres.client.connection import Connection, connect
from lakeflow_cdc.sources.postgres.config.keys import PostgresConfig
from lakeflow_cdc.sources.postgres.schema import catalog
from lakeflow_cdc.sources.postgres.schema.eligibility import find_obstacle

_OLDEST, _NEWEST = 13, 18
_RELATIONS = """
SELECT n.nspname::text, c.relname::text, c.relkind IN ('v', 'm'), root_schema.nspname::text, root.relname::text
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
LEFT JOIN pg_class root ON root.oid = CASE WHEN c.relispartition THEN pg_partition_root(c.oid) END
LEFT JOIN pg_namespace root_schema ON root_schema.oid = root.relnamespace
WHERE c.relkind IN ('r', 'p', 'v', 'm') AND c.relpersistence <> 't'
  AND n.nspname NOT IN ('pg_catalog', 'information_schema') ORDER BY 1, 2
"""


def find_problems(name: str, config: PostgresConfig) -> list[Problem]:
    try:
        connection = connect(config)
    except LakeflowError as error:
        return [login_problem(name, config, error)]
    with closing(connection):
        try:
            return list(_problems(connection, name, config))
        except LakeflowError as error:
            return [Problem("error", str(error), "Remove that cause on the server, and check again.")]


def _problems(connection: Connection, name: str, config: PostgresConfig) -> Iterator[Problem]:
    if pooler := pooler_problem(connection, name, config):
        yield pooler
        return
    server, supported = f"PostgreSQL at {connection.address}", f"Use PostgreSQL {_OLDEST} to {_NEWEST}."
    if connection.version < _OLDEST:
        yield Problem("error", f"{server} has version {connection.version}, which is not supported.", supported)
        return
    if connection.version > _NEWEST:
        yield Problem("warning", f"{server} has version {connection.version}, which is not tested.", supported)
    settings, service = read_settings(connection), service_of(connection)
    included = cache(partial(catalog.describe_included, connection, config))  # only a few problems need the tables

    def keyless() -> list[TableName]:
        return [name for name, table in included().items() if not table.key and not find_obstacle(table, config)]

    yield from setting_problems(server, settings, service)
    if synchronous := synchronous_problem(connection):
        yield synchronous
    yield from slot_problems(connection, name, config, settings, service, keyless)
    yield from replication_problems(connection, name, config, service)
    yield from publication_problems(connection, name, config, included)
    yield from include_problems(name, config.selection, _visible(connection, config))


def _visible(connection: Connection, config: PostgresConfig) -> Visible:
    tables, views, partitions = list[TableName](), list[TableName](), dict[TableName, TableName]()
    for schema, relation, is_view, root_schema, root in connection.query(_RELATIONS):
        if root:
            partitions[TableName(schema, relation)] = TableName(root_schema, root)
        else:
            (views if is_view else tables).append(TableName(schema, relation))
    return Visible(tables, views, "WAL", partitions=partitions, database=config.database)
