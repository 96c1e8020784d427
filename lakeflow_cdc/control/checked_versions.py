"""The version at which apply last found each live target as it had left it. Losing them costs nothing."""

import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from pydantic import TypeAdapter, ValidationError

from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.stored import stored
from lakeflow_cdc.storage.folder import Folder


@stored("target version content lineage")
@dataclass(frozen=True)
class SeenVersion:
    target: TableName
    version: int
    content: str  # a digest that changes whenever the pipeline changes its rows
    lineage: str  # a digest that changes only when something other than a step of apply does


_SEEN = TypeAdapter(list[SeenVersion])


@dataclass(frozen=True)
class SeenVersions:
    folder: Folder

    def read(self) -> list[SeenVersion]:
        """Returns nothing after a crash in `write`, since the later file cannot be told from the earlier."""
        if len(names := self.folder.names()) == 1:
            with suppress(ValidationError, FileNotFoundError):
                return _SEEN.validate_json(self.folder.read_file(names[0]))
        return []

    def write(self, versions: Sequence[SeenVersion]) -> None:
        self.folder.make()
        earlier = self.folder.names()
        with self.folder.create_file(uuid.uuid4().hex) as file:
            file.write(_SEEN.dump_json(list(versions)))
        self.folder.delete_files(earlier)
