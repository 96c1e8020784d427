"""What a kind of storage must provide to stand behind a `Folder`."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from lakeflow_cdc.model.problems import Problem


@dataclass(frozen=True)
class FileStore(ABC):
    """The I/O of one folder. A method that `Folder` also has keeps the promise that is written there.

    An object store implements the abstract methods. The other methods have defaults that suit an object store.
    Creating an instance must be cheap and do no I/O, because `Folder` creates one for each call.
    """

    location: str

    @abstractmethod
    def names(self) -> list[str]: ...

    @abstractmethod
    def names_after(self, name: str) -> Iterator[str]: ...

    @abstractmethod
    def entries(self) -> Iterator[tuple[str, float | None]]:
        """Yield the files in order of name, each with its modification time. A subfolder has None for its time."""

    @abstractmethod
    def missing(self, files: Collection[str]) -> set[str]: ...

    @abstractmethod
    def read_file(self, name: str, span: range | None) -> bytes: ...

    @abstractmethod
    def open_file(self, name: str, size: int | None) -> Any: ...

    @abstractmethod
    def create_file(self, name: str) -> AbstractContextManager[Any]: ...

    @abstractmethod
    def create_if_absent(self, name: str, content: bytes) -> bool: ...

    @abstractmethod
    def delete_files(self, names: list[str], in_order: bool) -> None: ...

    @abstractmethod
    def remove(self) -> None: ...

    @abstractmethod
    def delta_options(self) -> dict[str, str] | None: ...

    @abstractmethod
    def write_error(self) -> str | None: ...

    @abstractmethod
    def problems(self, key: str, spark_may_write: bool, holds_delta: bool) -> list[Problem]: ...

    def replace_file(self, name: str, content: bytes) -> None:
        with self.create_file(name) as file:
            file.write(content)

    def discard(self) -> None:
        self.remove()

    def make(self) -> None:  # noqa: B027
        """Do nothing, because an object store has no folders."""

    def make_private(self) -> None:  # noqa: B027
        """Do nothing, because the bucket's policy decides who may read."""

    def has_links(self) -> bool:
        return False
