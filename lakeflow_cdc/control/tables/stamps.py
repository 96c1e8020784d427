"""A small file in the state that changes with each write to a control table in a catalog.

Reading the file takes one request, whereas asking the catalog takes Spark jobs.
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
        """Return the stamp.

        Return None during a write and after a failed write, when only the table itself can tell.
        """
        with suppress(FileNotFoundError):
            return self.folder.read_file(self.name) or None
        return b"never written"

    @contextmanager
    def renewed(self) -> Iterator[bytes]:
        """Surround a write, and yield the value that the stamp gets if the block succeeds."""
        self.folder.make()
        self.folder.replace_file(self.name, b"")
        yield (value := uuid.uuid4().hex.encode())
        self.folder.replace_file(self.name, value)
