"""Checks the server's settings."""

from collections.abc import Iterator, Mapping

from lakeflow_cdc.model.problems import Problem
from lakeflow_cdc.sources.postgres.checks.services import Service
from lakeflow_cdc.sources.postgres.client.connection import Connection

Settings = Mapping[str, str]
_READ = (
    "wal_level",
    "max_replication_slots",
    "max_wal_senders",
    "max_slot_wal_keep_size",
    "server_encoding",
    "sync_replication_slots",
    "synchronized_standby_slots",
    "hot_standby_feedback",
    "primary_slot_name",
)
_SETTINGS = "SELECT name, coalesce(current_setting(name, true), '') FROM unnest($1::text[]) name"


def read_settings(connection: Connection) -> Settings:
    """Return the settings that the checks need. One that this version lacks is empty."""
    return dict(connection.query(_SETTINGS, list(_READ)))


def setting_problems(server: str, settings: Settings, service: Service) -> Iterator[Problem]:
    if (level := settings["wal_level"]) != "logical":
        cause = f"{server} has wal_level = {level}, so its WAL cannot be decoded into rows."
        yield Problem("error", cause, service.to_decode())
    if settings["max_slot_wal_keep_size"] == "-1":
        cause = f"{server} has no limit on the WAL that a slot keeps, so its disk can fill up while capture is down."
        fix = service.to_set("max_slot_wal_keep_size", "50GB")
        yield Problem("warning", cause, f"Choose a size that the disk can spare. Past it, tables get new copies: {fix}")
    if settings["server_encoding"] == "SQL_ASCII":
        cause = (
            f"The database on {server} has the encoding SQL_ASCII, which lets any bytes into its text. "
            "A table stops at a value that is not UTF-8."
        )
        yield Problem("warning", cause, "Write only UTF-8 to it, or move the data to a database in UTF8.")
