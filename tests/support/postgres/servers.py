"""The tests' PostgreSQL, whose version TEST_POSTGRES chooses."""

import os
from contextlib import contextmanager

from lakeflow_cdc.local.postgres import LOGICAL, VERSION, local_postgres

TEST_VERSION = os.environ.get("TEST_POSTGRES", VERSION)
SETTINGS = (
    *LOGICAL,
    "--fsync=off",
    "--max_prepared_transactions=4",
    "--max_replication_slots=30",
    "--max_wal_senders=30",
    "--wal_writer_delay=10ms",
)
# A value that depends on a setting then shows, if a connection does not make its own.
_ODD_DEFAULTS = """
ALTER ROLE cdc SET TimeZone = 'Asia/Kathmandu';
ALTER ROLE cdc SET DateStyle = 'SQL, DMY';
ALTER ROLE cdc SET IntervalStyle = sql_standard;
ALTER ROLE cdc SET extra_float_digits = 0;
ALTER ROLE cdc SET bytea_output = escape;
ALTER ROLE cdc SET standard_conforming_strings = off;
ALTER ROLE cdc SET default_transaction_isolation = serializable
"""


@contextmanager
def start(*settings, version=TEST_VERSION, extensions=()):
    with local_postgres(version, (*SETTINGS, *settings), extensions) as server:
        server.sql(_ODD_DEFAULTS, user="postgres")
        yield server
