"""Whether a server is itself a replica."""

from lakeflow_cdc.sources.mysql.connection import Connection

_APPLIER_RUNS = 11  # the column Replica_SQL_Running


def channels(connection: Connection) -> list[bool]:
    """For each source that it is set up to follow, whether it is doing so."""
    if connection.is_mariadb:  # where the statement below needs a grant of its own
        return [True] * (connection.query("SHOW GLOBAL STATUS LIKE 'Slave_running'")[0][1] == "ON")
    rows = connection.query("SHOW REPLICA STATUS" if connection.version >= (8, 0, 22) else "SHOW SLAVE STATUS")
    return [row[_APPLIER_RUNS] == "Yes" for row in rows]
