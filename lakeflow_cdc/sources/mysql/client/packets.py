"""Finds the packets in what the socket delivers, without copying each one out."""

import struct
from dataclasses import dataclass
from io import BufferedReader

import numpy as np
from pymysql.err import raise_mysql_exception

from lakeflow_cdc.compute.vectorized import Ints

HEADER = 4
_CONTINUED = 0xFFFFFF  # a packet of this length continues in the next packet
_RECEIVE_BYTES = 1 << 20
_END, _ERROR = 0xFE, 0xFF
_header = struct.Struct("<I").unpack_from


@dataclass(frozen=True)
class Block:
    """A run of whole packets. Packet i, with its header, is `data[bounds[i]:bounds[i + 1]]`."""

    data: bytes
    bounds: Ints
    last: bool  # the server has no more to send


class PacketReader:
    """A reader of one result or binlog stream, block by block."""

    def __init__(self, socket: BufferedReader) -> None:
        self._socket = socket
        self._buffer = bytearray()

    def read(self, at_least: int) -> Block:
        """Return at least that many bytes of whole packets, or all that remain."""
        buffer, bounds = self._buffer, [0]
        last = False
        while not last and bounds[-1] < at_least:
            received = self._socket.read1(_RECEIVE_BYTES)
            if not received:
                raise ConnectionError("the server closed it")
            buffer += received
            _find_packets(buffer, bounds)
            if len(bounds) > 1:
                start, end = bounds[-2] + HEADER, bounds[-1]
                if buffer[start] == _ERROR:
                    raise_mysql_exception(bytes(buffer[start:end]))
                last = buffer[start] == _END and end - start < 9
        block = Block(bytes(memoryview(buffer)[: bounds[-1]]), np.fromiter(bounds, np.int64, len(bounds) - last), last)
        del buffer[: bounds[-1]]
        return block


def _find_packets(buffer: bytearray, bounds: list[int]) -> None:
    """Append the end of each further complete packet in the buffer to `bounds`."""
    at = bounds[-1]
    try:
        while True:  # this runs for each row, so it leaves finding the buffer's end to the indexing
            if not buffer[at + 2]:
                at += buffer[at] + 256 * buffer[at + 1] + HEADER
            else:
                at = _join_pieces(buffer, at)
            bounds.append(at)
    except IndexError:
        if at > len(buffer):
            bounds.pop()


def _join_pieces(buffer: bytearray, at: int) -> int:
    """Remove a long packet's inner headers and return its end. If it is incomplete, return an offset past the end."""
    headers, length = [], _CONTINUED
    while length == _CONTINUED and at + HEADER <= len(buffer):
        headers.append(at)
        length = _header(buffer, at)[0] & _CONTINUED
        at += HEADER + length
    if length == _CONTINUED or at > len(buffer):
        return len(buffer) + 1
    for header in reversed(headers[1:]):
        del buffer[header : header + HEADER]
    return at - HEADER * (len(headers) - 1)
