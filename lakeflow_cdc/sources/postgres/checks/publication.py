"""Checks that the user's publication exists, or that the product may keep its own. Each table is checked apart."""

from collections.abc import Callable, Iterator, Mapping

from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.problems import Problem
from lakeflow_cdc.sources.postgres.client.connection import Connection, quote
from lakeflow_cdc.sources.postgres.config.keys import PostgresConfig
from lakeflow_cdc.sources.postgres.position.publication import why_not_ours
from lakeflow_cdc.sources.postgres.schema.definition import PgTable
from lakeflow_cdc.sources.postgres.schema.eligibility import quoted_name, why_unpublishable
from lakeflow_cdc.sources.postgres.schema.membership import FIRST_WITH_GENERATED

_PUBLICATIONS = "SELECT pubname::text FROM pg_publication"
_MAY_CREATE = "SELECT has_database_privilege(current_database(), 'CREATE')"


def publication_problems(
    connection: Connection, name: str, config: PostgresConfig, included: Callable[[], Mapping[TableName, PgTable]]
) -> Iterator[Problem]:
    existing, wanted = [found for (found,) in connection.query(_PUBLICATIONS)], config.publication_name
    key, user = f"`sources.{name}.publication`", quote(config.user)
    if wanted in existing:
        if reason := why_not_ours(connection, config):
            cause, _, fix = reason.partition(". ")
            yield Problem("error", f"{cause}.", fix)
    elif config.publication:
        cause = f"The database {config.database} has no publication {wanted}."
        if spelt := next((other for other in existing if other.lower() == wanted.lower()), None):
            yield Problem("error", cause, f"Write {spelt} in {key}.")
        else:
            yield Problem("error", cause, f"Remove {key}, or run: {_creation(connection, wanted, included())}")
    elif not connection.value(_MAY_CREATE):
        grant = f"GRANT CREATE ON DATABASE {quote(config.database)} TO {user};"
        cause = f"The role {config.user} may not create the pipeline's publication."
        yield Problem("error", cause, f"Name a publication of your own in {key}, or run: {grant}")


def _creation(connection: Connection, publication: str, tables: Mapping[TableName, PgTable]) -> str:
    """Return a statement that publishes only the tables whose UPDATEs would still work."""
    listed = ", ".join(f"ONLY {quoted_name(table)}" for table in tables.values() if not why_unpublishable(table))
    options = " WITH (publish_generated_columns = stored)" * (connection.version >= FIRST_WITH_GENERATED)
    return f"CREATE PUBLICATION {quote(publication)}{' FOR TABLE ' * bool(listed)}{listed}{options};"
