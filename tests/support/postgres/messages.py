"""Writes pgoutput's messages, and plays them to a `Gatherer` by a clock of its own."""

import struct
from itertools import accumulate

import numpy as np

from lakeflow_cdc.sources.postgres.stream.messages import Block

UNCHANGED = object()


def wrapped(message, sent_at=0):
    return struct.pack(">cQQq", b"w", 0, 0, sent_at) + message


def keepalive(lsn):
    return struct.pack(">cQq?", b"k", lsn, 0, False)


def begin(lsn):
    return wrapped(struct.pack(">cQqI", b"B", lsn, 0, lsn // 8))


def commit(lsn, sent_at=0):
    """Its record is 24 bytes long."""
    return wrapped(struct.pack(">cxQQq", b"C", lsn, lsn + 24, 0), sent_at)


def transaction(lsn, *messages, sent_at=0):
    return [begin(lsn), *messages, commit(lsn, sent_at)]


def relation(oid, width=2, name="t"):
    """Its columns are texts, and the first is the key."""
    columns = b"".join(struct.pack(">?", not at) + b"c%d\0" % at + struct.pack(">Ii", 25, -1) for at in range(width))
    return wrapped(struct.pack(">cI", b"R", oid) + f"s\0{name}\0d".encode() + struct.pack(">H", width) + columns)


def _cell(value):
    if value is None or value is UNCHANGED:
        return b"n" if value is None else b"u"
    return struct.pack(">cI", b"t", len(value.encode())) + value.encode()


def change(kind, oid, **tuples):
    """Each tuple is named by its letter."""
    parts = (
        letter.encode() + struct.pack(">H", len(row)) + b"".join(map(_cell, row)) for letter, row in tuples.items()
    )
    return wrapped(struct.pack(">cI", kind.encode(), oid) + b"".join(parts))


def insert(oid, *values):
    return change("I", oid, N=values)


def truncate(*oids):
    return wrapped(struct.pack(f">cIx{len(oids)}I", b"T", len(oids), *oids))


def block(messages, is_full=False):
    bounds = np.array([0, *accumulate(map(len, messages))])
    return Block(np.frombuffer(b"".join(messages), np.uint8), bounds, is_full)


class Played:
    """A stream that gives each list of messages as a block, and then nothing. It also stands for the module `time`."""

    def __init__(self, blocks, is_full=False):
        self.blocks, self._is_full, self._now = list(blocks), is_full, 0.0

    def receive(self, seconds):
        self._now += seconds
        return block(self.blocks.pop(0), self._is_full) if self.blocks else block([])

    def monotonic(self):
        return self._now
