"""Reads a query event: a statement, with the session settings that decide how to read it."""

import struct
from dataclasses import dataclass

from lakeflow_cdc.sources.mysql.binlog.charsets import Charsets

HEAD = struct.Struct("<8xB2xH")  # the lengths of the database's name and of the settings
_SQL_MODE, _CLIENT_CHARSET, _CATALOG = 1, 4, 6
_SETTING_SIZES = {0: 4, _SQL_MODE: 8, 3: 4}  # of those that come before the character set
_NO_BACKSLASH_ESCAPES = 1 << 20


@dataclass(frozen=True)
class Query:
    sql: str
    database: str | None
    backslash_escapes: bool = True


def text_offset(body: bytes) -> int:
    name_length, settings_length = HEAD.unpack_from(body)
    return int(HEAD.size + settings_length + name_length + 1)


def is_begin(body: bytes) -> bool:
    return body[text_offset(body) :] == b"BEGIN"


def read_query(body: bytes, charsets: Charsets) -> Query:
    name_length, settings_length = HEAD.unpack_from(body)
    name_at = HEAD.size + settings_length
    sql_mode, charset, at = 0, None, HEAD.size
    while at < name_at and charset is None:
        code, at = body[at], at + 1
        if code == _SQL_MODE:
            sql_mode = int.from_bytes(body[at : at + 8], "little")
        if code == _CLIENT_CHARSET:
            charset = int.from_bytes(body[at : at + 2], "little")
        at += 1 + body[at] if code == _CATALOG else _SETTING_SIZES.get(code, settings_length)
    text = body[name_at + name_length + 1 :]
    if text.isascii() or charset is None:
        sql = text.decode(errors="replace")
    else:
        sql = charsets.of_collation(charset).decode(text, errors="replace")  # a string in it may hold any bytes
    return Query(sql, body[name_at : name_at + name_length].decode() or None, not sql_mode & _NO_BACKSLASH_ESCAPES)
