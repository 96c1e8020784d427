"""A small file in the state that changes with each write of a control table in a catalog.

Reading it takes one request, where asking the catalog takes Spark jobs.
"""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from lakeflow_cdc.storage.folder import Folder


@dataclass(frozen=True)
class Stamp:
    folder: Folder
    name: str

    def read(self) -> bytes | None:
        """Returns None during a write, and after a write that failed. Only the table itself can tell then."""
        with suppress(FileNotFoundError):
            return self.folder.read_file(self.name) or None
        return b"never written"

    @contextmanager
    def renewed(self) -> Iterator[bytes]:
        """Surrounds a write, and gives the value that the stamp has if the block ends well."""
        self.folder.make()
        self.folder.replace_file(self.name, b"")
        yield (value := uuid.uuid4().hex.encode())
        self.folder.replace_file(self.name, value)
