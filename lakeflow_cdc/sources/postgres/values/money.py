"""Money is stored as a count of the currency's smallest unit, and the C locale takes that to be a hundredth."""

from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.sources.postgres.client.connection import Connection, quote
from lakeflow_cdc.sources.postgres.schema.definition import PgTable
from lakeflow_cdc.sources.postgres.schema.eligibility import quoted_name
from lakeflow_cdc.sources.postgres.schema.types import innermost

_DECIMALS = 2


def require_two_decimals(connection: Connection, table: PgTable) -> None:
    """Raise TableError if the table has money, and the server's own currency does not have two decimals."""
    if not (column := next((column for column in table.columns if innermost(column.type).kind == "money"), None)):
        return
    with connection.transaction():
        connection.query("SET LOCAL lc_monetary TO DEFAULT")
        [(locale, decimals)] = connection.query("SELECT current_setting('lc_monetary'), scale(1::money::numeric)")
        connection.query("SET LOCAL lc_monetary TO 'C'")  # The transaction may be the caller's, and go on.
    if decimals != _DECIMALS:
        numeric = "numeric[]" if column.type.element else "numeric"
        fix = f"ALTER TABLE {quoted_name(table)} ALTER {quote(column.name)} TYPE {numeric};"
        raise TableError(
            f"Its column {column.name} is money, and the currency of lc_monetary = {locale} has {decimals} decimals, "
            f"so its amounts would land wrong. Exclude the table, or run: {fix}"
        )
