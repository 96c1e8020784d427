"""Shows a job that another has taken over. A lease alone cannot stop a job that is paused in the middle of a write."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass

from lakeflow_cdc.model.errors import FencedError
from lakeflow_cdc.storage.folder import Folder


@dataclass(frozen=True)
class FencingToken:
    """An empty file with a random name. A job that takes over creates its own token and deletes the earlier ones."""

    job: str
    folder: Folder
    name: str
    follows_another: bool = False  # whether the previous job left its token behind
    require_lease: Callable[[], None] | None = None

    @classmethod
    def begin(cls, job: str, folder: Folder, require_lease: Callable[[], None]) -> "FencingToken":
        folder.make()
        earlier, name = folder.names(), uuid.uuid4().hex
        with folder.create_file(name):
            pass
        folder.delete_files(earlier)
        return cls(job, folder, name, bool(earlier), require_lease)

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle the token without `require_lease`, since a lease stays in the process that renews it."""
        return FencingToken, (self.job, self.folder, self.name, self.follows_another)

    @property
    def is_over(self) -> bool:
        """Whether the token's file is gone, because another job has taken over or this job has ended."""
        return self.name not in self.folder.names()

    def require(self) -> None:
        """Raise unless this job may begin a write."""
        if self.is_over:
            raise FencedError(f"Another {self.job} has taken over this pipeline.")
        if self.require_lease:
            self.require_lease()

    def end(self) -> None:
        self.folder.delete_files([self.name])
