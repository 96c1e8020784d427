from collections import Counter
from itertools import pairwise

import pymysql
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.schema.table import Column
from lakeflow_cdc.sources.mysql.client.packets import PacketReader
from lakeflow_cdc.sources.mysql.snapshot.resultset import decode_block

FULL, END = 0xFFFFFF, b"\xfe\0\0\0\0"


class Socket:
    def __init__(self, payloads, step):
        pieces = [payload[at : at + FULL] for payload in payloads for at in range(0, len(payload) + 1, FULL)]
        self.data, self.step, self.at = b"".join(len(piece).to_bytes(4, "little") + piece for piece in pieces), step, 0

    def read1(self, _size):
        self.at += self.step
        return self.data[self.at - self.step : self.at]


def received(payloads, step):
    reader, found = PacketReader(Socket(payloads, step)), []
    while True:
        block = reader.read(1)
        found += [block.data[start + 4 : end] for start, end in pairwise(block.bounds)]
        if block.last:
            return found


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.binary(max_size=40).map(b"\0".__add__)), st.integers(1, 60))
def test_packets_are_found_however_the_socket_cuts_them(payloads, step):
    assert received([*payloads, END], step) == payloads


@pytest.mark.parametrize("size", [FULL - 1, FULL, FULL + 1, 2 * FULL + 5])
def test_long_packet_is_joined(size):
    payloads = [b"a", (b"\xfe" + bytes(range(250)) * (size // 250 + 1))[:size], b"b"]
    assert received([*payloads, END], FULL // 3 + 2) == payloads


def test_error_or_silence_in_the_middle_is_no_short_result():
    with pytest.raises(pymysql.OperationalError, match="interrupted"):
        received([b"a", b"\xff\x25\x05#70100interrupted"], 3)
    with pytest.raises(ConnectionError):
        received([b"a"], 3)


@pytest.mark.parametrize("row", [b"\x05ab", b"\x01a\x01b", b"\xfe" + b"\xff" * 9])
def test_row_that_does_not_end_with_its_packet_is_refused(row):
    with pytest.raises(TableError, match="does not fit"):
        decode_block(PacketReader(Socket([row, END], 99)).read(1), [Column("c", "string")], Counter())
