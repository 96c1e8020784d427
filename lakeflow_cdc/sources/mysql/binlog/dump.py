"""Asks the server for its binlog, as a replica does."""

import struct
from collections.abc import Iterator

from lakeflow_cdc.model.errors import SourceError
from lakeflow_cdc.model.position import Position
from lakeflow_cdc.sources.mysql.connection import Connection, error_code
from lakeflow_cdc.sources.mysql.logs import FIRST_OFFSET, log_files
from lakeflow_cdc.sources.mysql.packets import Block

HEARTBEAT_SECONDS = 0.2
_SILENCE_SECONDS = 60
_REQUEST = struct.Struct("<IHI")  # offset, flags, server id; then the file's name
_CANNOT_SEND, _GRANT_MISSING = 1236, 1227


def dump(connection: Connection, start: Position, server_id: int) -> Iterator[Block]:
    """Events as they arrive, for ever. The server fills any silence with heartbeats."""
    name = log_files(connection).get(start.file)
    if name is None:
        raise SourceError(f"MySQL at {connection.address} has no binlog file numbered {start.file}.")
    if start.offset >= 2**32:
        raise SourceError(f"Resuming past the first 4 GiB of {name} is not supported yet.")
    nanoseconds = int(HEARTBEAT_SECONDS * 1e9)
    for prefix in ("master", "source"):  # 8.0.26 renamed the variables
        connection.query(
            f"SET @{prefix}_binlog_checksum = @@global.binlog_checksum, @{prefix}_heartbeat_period = {nanoseconds}"
        )
    packets = connection.dump(_REQUEST.pack(start.offset, 0, server_id) + name.encode())
    connection.set_timeout(_SILENCE_SECONDS)
    while True:
        with connection.errors():
            block = packets.read(1)
            if block.last:
                raise ConnectionError("the server ended the binlog stream")
        yield block


def may_dump(connection: Connection) -> bool:
    """Asks for a file that no server has, so that nothing is sent. The connection is then spent."""
    try:
        packets = connection.dump(_REQUEST.pack(FIRST_OFFSET, 0, 0) + b"lakeflow-cdc-check.000000")
        with connection.errors():
            packets.read(1)
    except SourceError as error:
        if error_code(error) not in (_CANNOT_SEND, _GRANT_MISSING):
            raise
        return error_code(error) == _CANNOT_SEND
    return True
