"""Tells whether a server's WAL still is the WAL that capture has read."""

import secrets
import struct
from contextlib import closing
from dataclasses import dataclass

from lakeflow_cdc.model.log.position import Epoch
from lakeflow_cdc.sources.postgres.client.connection import Connection, connect, quote
from lakeflow_cdc.sources.postgres.config.keys import PostgresConfig
from lakeflow_cdc.sources.postgres.position import lsn
from lakeflow_cdc.sources.postgres.stream.messages import MICROS_BEFORE_2000

Commit = tuple[int, int]  # the LSN at which its record starts, and its time in microseconds since 1970
_BEGIN = struct.Struct(">xQq")
# A database with no encoding may hold any bytes, which the server would refuse to send as UTF-8.
_UNCONVERTED = "SELECT set_config('client_encoding', 'SQL_ASCII', true) WHERE getdatabaseencoding() = 'SQL_ASCII'"
# The Begin messages of the last two transactions that have an Insert, Update, Delete or Truncate message.
_LAST_BEGINS = """
SELECT string_agg(data, '') FILTER (WHERE get_byte(data, 0) = ascii('B'))
FROM pg_logical_slot_peek_binary_changes($1, $2::pg_lsn, NULL, 'proto_version', '1', 'publication_names', $3)
GROUP BY xid::text HAVING bool_or(chr(get_byte(data, 0)) IN ('I', 'U', 'D', 'T')) ORDER BY 1 DESC LIMIT 2
"""


@dataclass(frozen=True)
class ServerId:
    """What an `Epoch` has as its server: one timeline of one PostgreSQL cluster, and one slot there."""

    system_id: str
    wal_timeline: int  # PostgreSQL's own number, which rises at each promotion
    slot_start: int  # the LSN at which the slot was created
    token: str  # A restored server may give a new slot the same LSN.

    def __str__(self) -> str:
        return f"{self.system_id}/{self.wal_timeline} {lsn.printed(self.slot_start)} {self.token}"

    @classmethod
    def parse(cls, text: str) -> "ServerId":
        server, start, token = text.split()
        system_id, wal_timeline = server.split("/")
        return cls(system_id, int(wal_timeline), lsn.parse(start), token)

    @classmethod
    def of_new_slot(cls, connection: Connection, start: int) -> "ServerId":
        return cls(connection.system_id, connection.timeline, start, secrets.token_hex(4))


def find_fork(config: PostgresConfig, epoch: Epoch, earlier_timeline: int) -> int | None:
    """Return the LSN at which the epoch's server left that timeline, or None if it does not descend from it."""
    with closing(connect(config, epoch, replication=True)) as connection:
        [(_, content)] = connection.query(f"TIMELINE_HISTORY {connection.timeline}")
    return fork_in(content.decode(errors="replace") if isinstance(content, bytes) else content, earlier_timeline)


def fork_in(history: str, timeline: int) -> int | None:
    """Return where the timeline ends, by a history file. That has a line with the number and the end of each."""
    lines = (line.split() for line in history.splitlines())
    return next((lsn.parse(words[1]) for words in lines if words[:1] == [str(timeline)]), None)


def last_commit_before(connection: Connection, config: PostgresConfig, end: int) -> Commit | None:
    """Return the last commit with published changes between the slot's position and `end`. The slot does not move."""
    with connection.transaction():
        connection.query(_UNCONVERTED)
        rows = connection.query(_LAST_BEGINS, config.slot, lsn.printed(end), quote(config.publication_name))
    commits = (_BEGIN.unpack_from(message) for (message,) in rows)
    # The server may read one record past the end.
    return next(((start, time + MICROS_BEFORE_2000) for start, time in commits if start < end), None)
