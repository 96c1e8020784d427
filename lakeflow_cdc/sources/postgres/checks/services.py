"""What differs on a managed service, where nobody is a superuser. Each service is known by a role that it adds."""

from dataclasses import dataclass

from lakeflow_cdc.sources.postgres.client.connection import Connection, literal, quote


@dataclass(frozen=True)
class Service:
    """A managed service, or with the defaults a server of the user's own."""

    settings: str | None = None  # where its settings are made
    logical: str | None = None  # how to turn on logical decoding, if that is not by `wal_level`
    replication_role: str | None = None  # the role that stands for the attribute REPLICATION

    def to_set(self, name: str, value: object, restarts: bool = False) -> str:
        """Return how to change a setting."""
        if self.settings:
            return f"Set {name} to '{value}' in {self.settings}{', and restart the server' * restarts}."
        constant = literal(str(value)) if set(str(value)) & set("'\\") else f"'{value}'"
        then = "then restart the server." if restarts else "SELECT pg_reload_conf();"
        return f"ALTER SYSTEM SET {name} = {constant}; {then}"

    def to_decode(self) -> str:
        return self.logical or self.to_set("wal_level", "logical", restarts=True)

    def to_replicate(self, user: str) -> str:
        if self.replication_role:
            return f"GRANT {self.replication_role} TO {quote(user)};"
        return f"ALTER ROLE {quote(user)} REPLICATION;"


_BY_ROLE = {
    "rds_replication": Service(
        "the parameter group", "Set rds.logical_replication to 1 in the parameter group, and reboot.", "rds_replication"
    ),
    "alloydbsuperuser": Service("the database flags", "Set the flag alloydb.logical_decoding to on, and restart."),
    "cloudsqlsuperuser": Service("the database flags", "Set the flag cloudsql.logical_decoding to on, and restart."),
    "azure_pg_admin": Service("the server parameters"),
    "neon_superuser": Service("the project's settings", "Enable logical replication in the project's settings."),
}


def service_of(connection: Connection) -> Service:
    roles = connection.value("SELECT ARRAY(SELECT rolname::text FROM pg_roles WHERE rolname = ANY ($1))", [*_BY_ROLE])
    return next((service for role, service in _BY_ROLE.items() if role in roles), Service())
