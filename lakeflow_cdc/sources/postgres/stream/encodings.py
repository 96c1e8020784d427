"""Converts the stream's texts to UTF-8 table by table, so that a character with no such form stops only its table.

The server does the converting, since only its own maps are sure to agree with what a chunk has read.
"""

from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from lakeflow_cdc.sources.postgres.client.connection import Connection, of_one_table
from lakeflow_cdc.sources.postgres.stream.batch import ToUtf8

_CONVERT = """
SELECT convert(stored, getdatabaseencoding(), 'UTF8') FROM unnest($1::bytea[]) WITH ORDINALITY texts (stored, number)
ORDER BY number
"""


def converter(connection: Connection) -> ToUtf8 | None:
    """Return what converts the database's texts. One with no encoding is taken to hold UTF-8."""
    is_utf8 = connection.pgconn.parameter_status(b"server_encoding") in (b"UTF8", b"SQL_ASCII")
    return None if is_utf8 else partial(_converted, connection)


def in_utf8(texts: pa.Array, to_utf8: ToUtf8) -> pa.Array:
    """Return the texts in UTF-8. ASCII is the same in every encoding that a database can have."""
    is_other = pc.invert(pc.string_is_ascii(texts.view(pa.string()))).fill_null(False)
    if not is_other.true_count:
        return texts
    others = texts.filter(is_other).dictionary_encode()
    converted = pa.array(to_utf8(others.dictionary.to_pylist()), pa.binary())
    return pc.replace_with_mask(texts, is_other, converted.take(others.indices))


def _converted(connection: Connection, texts: list[bytes]) -> list[bytes]:
    with of_one_table():
        return [text for (text,) in connection.query(_CONVERT, texts)]
