"""Turns the binlog's bytes into the text that SELECT returns."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from lakeflow_cdc.sources.mysql import types
from lakeflow_cdc.sources.mysql.connection import Connection, quote

BINARY = "binary"


@dataclass(frozen=True)
class Charset:
    name: str
    # For a set of one-byte characters, the server's own conversion of each byte. Python's codecs differ from it.
    characters: str | None = None

    @property
    def supported(self) -> bool:
        return self.name == BINARY or self.name in types.UTF8 or self.characters is not None

    def to_utf8(self, values: pa.Array) -> pa.Array:
        """Binary in, binary out."""
        if self.characters is None:
            return values
        valid, offsets, data = values.buffers()
        edges = np.frombuffer(offsets, np.int32, len(values) + 1)
        codes = np.frombuffer(data, np.uint8, edges[-1])
        converted = pa.array(list(self.characters), pa.binary()).take(codes)
        new_edges = np.frombuffer(converted.buffers()[1], np.int32)[edges]
        return pa.Array.from_buffers(pa.binary(), len(values), [valid, pa.py_buffer(new_edges), converted.buffers()[2]])


def load_charsets(connection: Connection) -> dict[int, Charset]:
    """By the id of a collation, which is how the binlog names them."""
    collations = connection.query(
        "SELECT id, character_set_name, maxlen FROM information_schema.collations "
        "JOIN information_schema.character_sets USING (character_set_name)"
    )
    narrow = sorted({name for _, name, longest in collations if longest == "1" and name != BINARY})
    every_byte = f"X'{bytes(range(256)).hex()}'"
    conversions = ", ".join(f"CONVERT(CONVERT({every_byte} USING {quote(name)}) USING utf8mb4)" for name in narrow)
    characters = dict(zip(narrow, connection.query(f"SELECT {conversions}")[0], strict=True))
    return {int(number): Charset(name, characters.get(name)) for number, name, _ in collations}
