"""Lets a command that waits for apply have the changes landed that `freshness` holds back."""

import uuid
from contextlib import suppress
from dataclasses import dataclass

from lakeflow_cdc.storage.folder import Folder

_NAME = "hurry"


@dataclass(frozen=True)
class Hurry:
    """A request that is lost only makes the wait longer."""

    state: Folder

    def ask(self) -> None:
        with suppress(OSError):
            self.state.replace_file(_NAME, uuid.uuid4().hex.encode())

    def last_request(self) -> bytes | None:
        """Returns another value after each `ask`."""
        with suppress(OSError):
            return self.state.read_file(_NAME)
        return None
