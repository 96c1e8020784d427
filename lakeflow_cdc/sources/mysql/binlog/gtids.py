"""Reads the event that opens a transaction."""

from lakeflow_cdc.sources.mysql.binlog import kinds
from lakeflow_cdc.sources.mysql.binlog.scanner import Scanner

_COMMIT_TIME = slice(42, 49)
_MARIADB_FLAGS, _STANDALONE, _PREPARED_XA = 12, 1, 64
_UUID_FIELD, _TAG_FIELD, _TIME_FIELD = 1, 3, 6


def commit_micros(kind: int, seconds: int, body: bytes) -> int:
    """MariaDB has only whole seconds."""
    if kind == kinds.MARIADB_GTID:
        return seconds * 1_000_000
    micros = _tagged_time(body) if kind == kinds.TAGGED_GTID else int.from_bytes(body[_COMMIT_TIME], "little")
    return micros & (1 << 55) - 1 or seconds * 1_000_000


def stands_for_begin(body: bytes) -> bool:
    """Of a MariaDB GTID, which no BEGIN follows."""
    return not body[_MARIADB_FLAGS] & _STANDALONE


def stands_for_xa_start(body: bytes) -> bool:
    return bool(body[_MARIADB_FLAGS] & _PREPARED_XA)


def _tagged_time(body: bytes) -> int:
    """Numbered fields, after a version, a size and the number of the last field that must be understood."""
    fields = Scanner(body)
    for _ in range(3):
        _varint(fields)
    while (field := _varint(fields)) < _TIME_FIELD:
        values = [_varint(fields) for _ in range(16 if field == _UUID_FIELD else 1)]
        if field == _TAG_FIELD:
            fields.take(values[0])
    return _varint(fields) if field == _TIME_FIELD else 0


def _varint(fields: Scanner) -> int:
    """The low bits of the first byte that are set count the bytes that follow."""
    first = fields.take(1)[0]
    more = (~first & first + 1).bit_length() - 1
    rest = fields.little(more)
    return rest if more == 8 else (rest << 8 | first) >> more + 1
