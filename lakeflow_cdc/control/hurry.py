"""Lets a command that waits for apply ask it to land the changes that `freshness` delays."""

import uuid
from contextlib import suppress
from dataclasses import dataclass

from lakeflow_cdc.storage.folder import Folder

_NAME = "hurry"


@dataclass(frozen=True)
class HurryRequests:
    """A file in the state that changes with each request. A lost request only makes the command wait longer."""

    state: Folder

    def ask(self) -> None:
        with suppress(OSError):
            self.state.replace_file(_NAME, uuid.uuid4().hex.encode())

    def last_request(self) -> bytes | None:
        """Return a value that changes with each `ask`."""
        with suppress(OSError):
            return self.state.read_file(_NAME)
        return None
