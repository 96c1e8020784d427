"""Deletion vectors as Delta's protocol stores them.

A vector lists the deleted rows of one data file. Its descriptor is the entry in the log that says where the vector is.
"""

import base64
import string
import struct
import zlib
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import unquote
from uuid import UUID

from pyroaring import BitMap64

from lakeflow_cdc.storage.file_ids import new_file_id
from lakeflow_cdc.storage.folder import Folder

Descriptor = Mapping[str, Any]

_FILE_VERSION, _MAGIC = b"\x01", struct.pack("<I", 1681511377)
_ID_LENGTH = 20  # of a UUID in Z85
_Z85 = string.digits + string.ascii_lowercase + string.ascii_uppercase + ".-:+=^!/*?&<>()[]{}@%$#"
_B85 = string.digits + string.ascii_uppercase + string.ascii_lowercase + "!#$%&()*+-;<=>?@^_`{|}~"
_TO_Z85, _FROM_Z85 = str.maketrans(_B85, _Z85), str.maketrans(_Z85, _B85)


class BrokenVectorError(Exception):
    """A vector is damaged, or does not match its descriptor."""


def unique_id(descriptor: Descriptor | None) -> str:
    """Return the protocol's id of a vector. Together with a data file's path, it identifies an action's file."""
    if not descriptor:
        return ""
    offset = descriptor.get("offset")
    return f"{descriptor['storageType']}{descriptor['pathOrInlineDv']}{'' if offset is None else f'@{offset}'}"


def file_of(descriptor: Descriptor | None) -> str | None:
    """Return a vector's file, as a name within the table's folder or as a whole location. An inline vector has none."""
    if not descriptor or descriptor["storageType"] == "i":
        return None
    text = descriptor["pathOrInlineDv"]
    if descriptor["storageType"] == "p":
        return unquote(text)
    prefix, name = text[:-_ID_LENGTH], _file_name(UUID(bytes=_from_z85(text[-_ID_LENGTH:])))
    return f"{prefix}/{name}" if prefix else name


def write_vectors(folder: Folder, vectors: Sequence[BitMap64]) -> list[Descriptor]:
    """Write the vectors into one new file. No vector is written inline, because Trino refuses inline vectors."""
    file_id, content, descriptors = new_file_id(), bytearray(_FILE_VERSION), list[Descriptor]()
    shared = {"storageType": "u", "pathOrInlineDv": base64.b85encode(file_id.bytes).decode().translate(_TO_Z85)}
    for vector in vectors:
        vector.run_optimize()
        data = _MAGIC + vector.serialize()
        descriptors.append({**shared, "offset": len(content), "sizeInBytes": len(data), "cardinality": len(vector)})
        content += struct.pack(">I", len(data)) + data + struct.pack(">I", zlib.crc32(data))
    with folder.create_file(_file_name(file_id)) as file:
        file.write(content)
    return descriptors


def read_vector(folder: Folder, name: str | None, descriptor: Descriptor) -> BitMap64:
    """Read a vector from the named file in the folder. With no name, the vector is inline in the descriptor."""
    size = descriptor["sizeInBytes"]
    if name is None:
        data = _from_z85(descriptor["pathOrInlineDv"])[:size]
    else:
        start = descriptor.get("offset") or 0
        framed = folder.read_file(name, range(start, start + size + 8))
        data = framed[4:-4]
        if framed[:4] + framed[-4:] != struct.pack(">II", size, zlib.crc32(data)):
            raise BrokenVectorError("its size or checksum is wrong")
    if not data.startswith(_MAGIC):
        raise BrokenVectorError("its format is unknown")
    try:
        vector = BitMap64.deserialize(data[len(_MAGIC) :])
    except ValueError as error:
        raise BrokenVectorError("its bitmap is cut short") from error
    if len(vector) != descriptor["cardinality"]:
        raise BrokenVectorError("it has another number of rows than the log says")
    return vector


def _file_name(file_id: UUID) -> str:
    return f"deletion_vector_{file_id}.bin"


def _from_z85(text: str) -> bytes:
    return base64.b85decode(text.translate(_FROM_Z85))
