"""Tells an apply that another has taken over. A lease cannot stop one that is paused in the middle of a write."""

import uuid
from dataclasses import dataclass

from lakeflow_cdc.model.errors import FencedError
from lakeflow_cdc.storage.folder import Folder


@dataclass(frozen=True)
class Tenure:
    folder: Folder
    name: str

    @classmethod
    def begin(cls, folder: Folder) -> "Tenure":
        folder.make()
        earlier, name = folder.names(), uuid.uuid4().hex
        with folder.create_file(name):
            pass
        folder.delete_files(earlier)
        return cls(folder, name)

    @property
    def is_over(self) -> bool:
        return self.name not in self.folder.names()

    def require(self) -> None:
        if self.is_over:
            raise FencedError("Another apply has taken over this pipeline.")
