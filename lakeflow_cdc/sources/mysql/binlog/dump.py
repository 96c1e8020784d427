"""Asks the server for its binlog, as a replica does."""

import struct
from collections.abc import Iterator

from lakeflow_cdc.model.errors import SourceError, TransientError
from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.sources.mysql.client.connection import GRANT_MISSING, Connection, error_code
from lakeflow_cdc.sources.mysql.client.packets import Block
from lakeflow_cdc.sources.mysql.position.binlog_files import FIRST_OFFSET, log_files

HEARTBEAT_SECONDS = 0.2
SILENCE_SECONDS = 30
_REQUEST = struct.Struct("<IHI")  # offset, flags, server id; then the file's name
_ENDS_WITH_THE_LOG, _WITH_ANNOTATIONS = 1, 2  # without the second, MariaDB leaves holes between the offsets
_CANNOT_SEND = 1236


def dump(connection: Connection, start: Position, server_id: int) -> Iterator[Block]:
    """Yield blocks of events as they arrive, forever. The server fills any silence with heartbeats.

    With a `server_id` of 0, which displaces no other reader, the events end where the log ends.
    """
    name = log_files(connection).get(start.major)
    if name is None:
        raise TransientError(f"MySQL at {connection.address} has purged its binlog file {start.major}.")
    nanoseconds = int(HEARTBEAT_SECONDS * 1e9)
    for prefix in ("master", "source"):  # 8.0.26 renamed the variables
        connection.query(
            f"SET @{prefix}_binlog_checksum = @@global.binlog_checksum, @{prefix}_heartbeat_period = {nanoseconds}"
        )
    connection.query("SET @mariadb_slave_capability = 4")  # this client understands MariaDB's GTIDs
    flags = (0 if server_id else _ENDS_WITH_THE_LOG) | (_WITH_ANNOTATIONS if connection.is_mariadb else 0)
    packets = connection.dump(_REQUEST.pack(first_offset(start), flags, server_id) + name.encode())
    connection.set_timeout(SILENCE_SECONDS)
    while True:
        with connection.errors():
            block = packets.read(1)
            if block.last and server_id:
                raise ConnectionError("the server ended the binlog stream")
        yield block
        if block.last:
            return


def first_offset(start: Position) -> int:
    """Return the offset to request. A request has 32 bits for it, so a larger offset reads from the file's start."""
    return start.minor if start.minor < 2**32 else FIRST_OFFSET


def may_dump(connection: Connection) -> bool:
    """Return whether the user may read the binlog. The connection cannot be used afterwards.

    The request names a file that no server has, so no events are sent.
    """
    try:
        packets = connection.dump(_REQUEST.pack(FIRST_OFFSET, 0, 0) + b"lakeflow-cdc-check.000000")
        with connection.errors():
            packets.read(1)
    except SourceError as error:
        if error_code(error) not in (_CANNOT_SEND, GRANT_MISSING):
            raise
        return error_code(error) == _CANNOT_SEND
    return True
