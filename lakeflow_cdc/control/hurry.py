"""Lets whoever waits for a job ask that job to get on.

A command asks apply to land the changes that `freshness` delays. Apply asks `run --once` to run capture beside it.
"""

import uuid
from contextlib import suppress
from dataclasses import dataclass

from lakeflow_cdc.storage.folder import Folder


@dataclass(frozen=True)
class HurryRequests:
    """A file in the state that changes with each request. A lost request only makes its sender wait longer."""

    state: Folder
    name: str = "hurry"

    def ask(self) -> None:
        with suppress(OSError):
            self.state.replace_file(self.name, uuid.uuid4().hex.encode())

    def last_request(self) -> bytes | None:
        """Return a value that changes with each `ask`."""
        with suppress(OSError):
            return self.state.read_file(self.name)
        return None
