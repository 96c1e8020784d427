"""Prints MySQL's binary JSON exactly as the server does."""

import base64
import struct
from json.encoder import encode_basestring

import pyarrow as pa

from lakeflow_cdc.model.changes import ENCODING
from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.sources.mysql.binlog.decimals import decimal_text

ENCODING_NAME = b"mysql-json"

_LARGE_ARRAY, _LITERAL, _DOUBLE, _STRING, _OPAQUE = 3, 4, 11, 12, 15
_LITERALS = ("null", "true", "false")
_NUMBERS = {code: struct.Struct(f"<{letter}").unpack_from for code, letter in enumerate("hHiIqQd", start=5)}
# By whether the container is large: its count and size, or a key's offset and length; and a value's type and place.
_HEADS = (struct.Struct("<HH").unpack_from, struct.Struct("<II").unpack_from)
_KEYS = (struct.Struct("<HH").iter_unpack, struct.Struct("<IH").iter_unpack)
_ENTRIES = (struct.Struct("<BH").unpack_from, struct.Struct("<BI").unpack_from)
_LAST_INLINED = (6, 8)  # the types that fit in their entry
_SQL_TIMESTAMP, _SQL_DATE, _SQL_TIME, _SQL_DATETIME, _SQL_DECIMAL, _SQL_VAR_STRING = 7, 10, 11, 12, 246, 253


def decode_columns(rows: pa.Table) -> pa.Table:
    for index, field in enumerate(rows.schema):
        if (field.metadata or {}).get(ENCODING) == ENCODING_NAME:
            try:
                texts = [None if document is None else to_text(document) for document in rows[index].to_pylist()]
            except (ValueError, LookupError, struct.error, RecursionError):
                raise TableError(f"The binlog holds a JSON value in column {field.name} that cannot be read.") from None
            rows = rows.set_column(index, field.name, pa.array(texts, pa.string()))
    return rows


def to_text(document: bytes) -> str:
    # An empty value is what a lax sql_mode stores in a NOT NULL column.
    return _value(document, document[0], 1) if document else "null"


def _value(data: bytes, code: int, at: int) -> str:
    if code == _STRING:
        return encode_basestring(_counted(data, at).decode())
    if code <= _LARGE_ARRAY:
        return _container(data, at, is_object=code < 2, large=code & 1)
    if code == _LITERAL:
        return _LITERALS[data[at]]
    if code == _OPAQUE:
        return _opaque(data[at], _counted(data, at + 1))
    (number,) = _NUMBERS[code](data, at)
    return _double(number) if code == _DOUBLE else str(number)


def _container(data: bytes, at: int, is_object: bool, large: int) -> str:
    width = 4 if large else 2
    count, _ = _HEADS[large](data, at)
    keys_at = at + 2 * width
    entries_at = keys_at + (count * (width + 2) if is_object else 0)
    entry, last_inlined, values = _ENTRIES[large], _LAST_INLINED[large], []
    for entry_at in range(entries_at, entries_at + count * (width + 1), width + 1):
        code, offset = entry(data, entry_at)
        values.append(_value(data, code, entry_at + 1 if _LITERAL <= code <= last_inlined else at + offset))
    if not is_object:
        return f"[{', '.join(values)}]"
    members = [
        f"{encode_basestring(data[at + offset : at + offset + length].decode())}: {value}"
        for (offset, length), value in zip(_KEYS[large](data[keys_at:entries_at]), values, strict=True)
    ]
    return f"{{{', '.join(members)}}}"


def _counted(data: bytes, at: int) -> bytes:
    """The bytes after a length that is stored 7 bits at a time."""
    length = shift = 0
    while data[at] & 0x80:
        length, shift, at = length | (data[at] & 0x7F) << shift, shift + 7, at + 1
    end = at + 1 + (length | data[at] << shift)
    if end > len(data):
        raise ValueError("cut short")
    return data[at + 1 : end]


def _double(number: float) -> str:
    """The shortest digits, as Python finds them, but with an exponent only where the server uses one."""
    text = repr(number)
    if "e" not in text and abs(number) < 1e15:
        return text
    mantissa, _, exponent = text.lstrip("-").partition("e")
    whole, _, fraction = mantissa.partition(".")
    sign, digits, point = "-" if number < 0 else "", (whole + fraction).rstrip("0"), len(whole) + int(exponent or 0)
    if -15 < point <= 0:
        return f"{sign}0.{'0' * -point}{digits}"
    if 0 < point < len(digits):
        return text
    return f"{sign}{digits[0]}{'.' if digits[1:] else ''}{digits[1:]}e{point - 1}"


def _opaque(sql_type: int, payload: bytes) -> str:
    if sql_type == _SQL_DECIMAL:
        return decimal_text(payload[2:], payload[0], payload[1])
    if sql_type in (_SQL_TIMESTAMP, _SQL_DATE, _SQL_TIME, _SQL_DATETIME):
        return f'"{_temporal(sql_type, struct.unpack("<q", payload)[0])}"'
    if sql_type == _SQL_VAR_STRING:
        return encode_basestring(payload.decode())
    lines = base64.encodebytes(payload).decode().removesuffix("\n")  # of 76 letters, as the server makes them
    return encode_basestring(f"base64:type{sql_type}:{lines}")


def _temporal(sql_type: int, packed: int) -> str:
    whole, micros = divmod(abs(packed), 1 << 24)
    rest = f"{whole >> 6 & 63:02}:{whole & 63:02}.{micros:06}"
    if sql_type == _SQL_TIME:
        return f"{'-' if packed < 0 else ''}{whole >> 12 & 1023:02}:{rest}"
    year, month = divmod(whole >> 22, 13)
    date = f"{year:04}-{month:02}-{whole >> 17 & 31:02}"
    return date if sql_type == _SQL_DATE else f"{date} {whole >> 12 & 31:02}:{rest}"
