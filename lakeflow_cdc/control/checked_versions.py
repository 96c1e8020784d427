"""The version at which apply last found each live target free of outside edits. These records are safe to lose."""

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
class CheckedVersion:
    """A version of a target that was exactly as apply had left it."""

    target: TableName
    version: int
    content: str  # a digest that changes whenever the pipeline changes its rows
    lineage: str  # a digest that changes only when something other than a step of apply does


_VERSIONS = TypeAdapter(list[CheckedVersion])


@dataclass(frozen=True)
class CheckedVersions:
    """A folder with a single file, which lists the checked version of each target."""

    folder: Folder

    def read(self) -> list[CheckedVersion]:
        """Return the versions. After a crash in `write` return none, since the newer file cannot be recognized."""
        if len(names := self.folder.names()) == 1:
            with suppress(ValidationError, FileNotFoundError):
                return _VERSIONS.validate_json(self.folder.read_file(names[0]))
        return []

    def write(self, versions: Sequence[CheckedVersion]) -> None:
        self.folder.make()
        earlier = self.folder.names()
        with self.folder.create_file(uuid.uuid4().hex) as file:
            file.write(_VERSIONS.dump_json(list(versions)))
        self.folder.delete_files(earlier)
