"""A lock on one byte of a file, so that thousands can be held at once with one file descriptor."""

import fcntl
import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from threading import Lock

from lakeflow_cdc.waiting import wait_until

_POLL_SECONDS = 0.05
_Identity = tuple[int, int]  # a file's device and inode


@dataclass(frozen=True)
class _OpenFile:
    identity: _Identity
    descriptor: int
    held: set[int] = field(default_factory=set)


# The system keeps these locks for a whole process, and drops them all when any descriptor of the file is closed.
# So each file is open only once, and `held` keeps this process's threads apart.
_open_files: dict[_Identity, _OpenFile] = {}
_guard = Lock()


class RangeLock:
    """A lock that keeps out other threads as well as other processes. Any thread may release it."""

    def __init__(self, path: Path, byte: int) -> None:
        self._path, self._byte = path, byte
        self._file: _OpenFile | None = None  # set while the lock is held

    def acquire(self, blocking: bool = True) -> bool:
        return bool(wait_until(self._take, every=_POLL_SECONDS)) if blocking else self._take()

    def release(self) -> None:
        """Release the lock, if it is held."""
        with _guard:
            if file := self._file:
                self._file = None
                file.held.remove(self._byte)
                fcntl.lockf(file.descriptor, fcntl.LOCK_UN, 1, self._byte)
                _close_if_unused(file)

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *_: object) -> None:
        self.release()

    def _take(self) -> bool:
        with _guard:
            file = _opened(self._path)
            try:
                if self._byte in file.held:
                    return False
                fcntl.lockf(file.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, self._byte)
                file.held.add(self._byte)
            except (BlockingIOError, PermissionError):  # systems differ in which error they raise
                return False
            finally:
                _close_if_unused(file)
            self._file = file
            return True


def _opened(path: Path) -> _OpenFile:
    with suppress(FileNotFoundError, KeyError):
        return _open_files[_identity(path.stat())]
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o644)
    file = _OpenFile(_identity(os.fstat(descriptor)), descriptor)
    _open_files[file.identity] = file
    return file


def _identity(status: os.stat_result) -> _Identity:
    return status.st_dev, status.st_ino


def _close_if_unused(file: _OpenFile) -> None:
    if not file.held:
        os.close(_open_files.pop(file.identity).descriptor)
