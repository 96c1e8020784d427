"""The forms of the stream's messages, and how their fields are read.

The server wraps each of pgoutput's messages in a header, and puts keepalives between them.
"""

import re
import struct
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from lakeflow_cdc.model.errors import SourceError, TableError
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.sources.postgres.stream.batch import Numbers, Relation, RelationColumn, ToUtf8

Data = npt.NDArray[np.uint8]

MICROS_BEFORE_2000 = 946_684_800_000_000  # the server counts time from that year on
WRAPPED, KEEPALIVE = b"wk"
HEADER_BYTES, SENT_AT = 25, 17  # of a wrapped message, and where it has the server's time
BEGIN, COMMIT, RELATION, INSERT, UPDATE, DELETE, TRUNCATE = b"BCRIUDT"
PASSED_OVER = b"OYM"  # an origin, a type's name, and what pg_logical_emit_message wrote
KEEPALIVE_FORM = struct.Struct(">xQ8x?")  # the position that the server has sent, and whether it wants a reply
_PASSED_OVER_FORM = re.compile(rb"O.{8}[^\0]*\0\Z|Y.{4}[^\0]*\0[^\0]+\0\Z|M[\0\1].{8}[^\0]*\0(.{4})", re.DOTALL)
_COUNT, _COLUMN_TYPE, _TRUNCATE_HEAD = struct.Struct(">H"), struct.Struct(">Ii"), struct.Struct(">xIx")


@dataclass(frozen=True)
class Block:
    """Whole messages as the server sent them. Message i is `data[bounds[i]:bounds[i + 1]]`, and is not empty."""

    data: Data
    bounds: Numbers
    is_full: bool = False  # more messages may be waiting

    def keepalives(self) -> list[tuple[int, bool]]:
        """Return the position in each keepalive, and whether it wants a reply."""
        starts = self.bounds[:-1]
        is_keepalive = (self.data[starts] == KEEPALIVE) & (np.diff(self.bounds) == KEEPALIVE_FORM.size)
        return [KEEPALIVE_FORM.unpack_from(self.data.data, start) for start in starts[is_keepalive].tolist()]


def damaged(cause: str) -> SourceError:
    return SourceError(f"PostgreSQL's stream cannot be read: {cause}. Check what lies between capture and the server.")


def integers(data: Data, at: Numbers, form: str) -> Numbers:
    """Return the big-endian integer at each offset. `form` is numpy's, such as u4. Past the end, it is the last one."""
    kind = np.dtype(f">{form}")
    if len(data) < kind.itemsize:
        return np.zeros(len(at), np.int64)
    at_each_byte = np.ndarray((len(data) - kind.itemsize + 1,), kind, data, strides=(1,))
    return at_each_byte[np.minimum(at, len(at_each_byte) - 1)].astype(np.int64)


def read_relation(message: bytes, to_utf8: ToUtf8 | None) -> Relation:
    try:
        schema, at = _name(message, 5, to_utf8)
        name, at = _name(message, at, to_utf8)
        identity, (count,), columns = chr(message[at]), _COUNT.unpack_from(message, at + 1), []
        at += 1 + _COUNT.size
        for _ in range(count):
            flags, (column, at) = message[at], _name(message, at + 1, to_utf8)
            type_id, modifier = _COLUMN_TYPE.unpack_from(message, at)
            columns.append(RelationColumn(column, type_id, modifier, is_identity=bool(flags & 1)))
            at += _COLUMN_TYPE.size
    except (ValueError, IndexError, struct.error):
        raise damaged("a table's description is cut short") from None
    if at != len(message) or identity not in "dnfi":
        raise damaged("a table's description has an unknown form")
    return Relation(int.from_bytes(message[1:5]), TableName(schema or "pg_catalog", name), identity, tuple(columns))


def read_truncate(message: bytes) -> frozenset[int]:
    """Return the OIDs of the tables that the message empties."""
    size = _TRUNCATE_HEAD.size
    if len(message) < size or len(message) != size + 4 * _TRUNCATE_HEAD.unpack_from(message)[0]:
        raise damaged("a TRUNCATE has the wrong length")
    return frozenset(np.frombuffer(message[size:], ">u4").tolist())


def pass_over(message: bytes) -> None:
    """Check the form of a message that changes nothing, or a change with a damaged letter would be lost in silence."""
    form = _PASSED_OVER_FORM.match(message)
    if not form or form.end() + int.from_bytes(form[1] or b"") != len(message):
        raise damaged("a message does not have the form of its kind")


def _name(message: bytes, at: int, to_utf8: ToUtf8 | None) -> tuple[str, int]:
    """Return the name that starts there, and its end. It may be of a table that is not included, so none is refused."""
    end = message.index(0, at)
    name = message[at:end]
    if to_utf8 and not name.isascii():
        with suppress(TableError):
            [name] = to_utf8([name])
    return name.decode(errors="replace"), end + 1
