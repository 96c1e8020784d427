"""How `reload` reaches the running processes through the state, and how they answer."""

import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from threading import Event, Thread
from typing import Literal
from uuid import uuid4

from pydantic import TypeAdapter, ValidationError

from lakeflow_cdc.control.runs import RunLog
from lakeflow_cdc.model.state import runs
from lakeflow_cdc.model.state.runs import JobName
from lakeflow_cdc.model.stored import stored
from lakeflow_cdc.storage.folder import Folder
from lakeflow_cdc.telemetry.logs import log

Answer = Literal["reloaded", "unchanged", "refused"]
_REQUEST, _SUFFIX = "reload", ".json"
_START_SECONDS, _END_SECONDS = 1.0, 5.0  # how long a process waits for its first record, and for its last


@stored("id captures_only")
@dataclass(frozen=True)
class ReloadRequest:
    """Asks each process to read its own pipeline file again. The file may hold secrets, so it is not sent along."""

    id: str
    captures_only: bool = False


@stored("jobs host pid seen_at file_version request answer cause")
@dataclass(frozen=True, kw_only=True)
class Process:
    """A process that runs jobs, with its last answer. Unlike the records of its runs, this outlasts a reload."""

    jobs: tuple[JobName, ...]
    host: str
    pid: int
    seen_at: datetime
    file_version: str | None  # of the file in force
    request: str | None = None  # the id of the last request that it has answered
    answer: Answer | None = None
    cause: str | None = None  # of a refusal

    def is_alive(self, is_locked: bool | None, host: str, now: datetime) -> bool:
        """Judge as `Run.as_seen` does."""
        is_killed = is_locked is False and host == self.host
        return bool(is_locked) or not (is_killed or abs(now - self.seen_at) > runs.SILENCE)


_PROCESS, _RELOAD_REQUEST = TypeAdapter(Process), TypeAdapter(ReloadRequest)


@dataclass(frozen=True)
class Processes:
    """The records of a pipeline's processes, and the open request to them."""

    runs: RunLog

    @property
    def folder(self) -> Folder:
        return self.runs.folder / "processes"

    def alive(self) -> dict[str, Process]:
        return {name: process for name, process, is_alive in self._read() if is_alive}

    def trim(self) -> None:
        """Delete the records that killed processes have left."""
        if dead := [name + _SUFFIX for name, _, is_alive in self._read() if not is_alive]:
            self.folder.delete_files(dead)

    def request(self) -> ReloadRequest | None:
        with suppress(FileNotFoundError, ValidationError):
            return _RELOAD_REQUEST.validate_json(self.folder.read_file(_REQUEST))
        return None

    def ask(self, request: ReloadRequest) -> None:
        self.folder.replace_file(_REQUEST, _RELOAD_REQUEST.dump_json(request))

    def withdraw(self) -> None:
        self.folder.delete_files([_REQUEST])

    def _read(self) -> Iterator[tuple[str, Process, bool]]:
        for name in (file.removesuffix(_SUFFIX) for file in self.folder.names() if file.endswith(_SUFFIX)):
            is_locked = self.runs.is_locked(name)
            with suppress(FileNotFoundError, ValidationError):
                process = _PROCESS.validate_json(self.folder.read_file(name + _SUFFIX))
                yield name, process, process.is_alive(is_locked, socket.gethostname(), datetime.now(UTC))


class Presence:
    """Keeps this process's record up to date. It writes on its own thread, so that a slow store delays no job."""

    def __init__(self, processes: Processes, process: Process) -> None:
        self.processes, self.process, self._name = processes, process, f"process-{uuid4().hex}"
        self._changed, self._tried, self._has_ended = Event(), Event(), False
        self.is_recorded = False

    @contextmanager
    def kept(self) -> Iterator[None]:
        with ExitStack() as stack:
            with suppress(OSError):  # without the lock, readers judge by the time of the last record
                stack.enter_context(self.processes.runs.locked(self._name))
            (writer := Thread(target=self._keep, daemon=True)).start()
            self._tried.wait(_START_SECONDS)
            try:
                yield
            finally:
                self._has_ended = True
                self._changed.set()
                writer.join(_END_SECONDS)

    def set(self, process: Process) -> None:
        self.process = process
        self._changed.set()

    def _keep(self) -> None:
        folder, file = self.processes.folder, self._name + _SUFFIX
        while not self._has_ended:
            try:
                folder.make()
                folder.replace_file(file, _PROCESS.dump_json(replace(self.process, seen_at=datetime.now(UTC))))
                if not self.is_recorded:
                    self.is_recorded = True
                    self._tried.set()
                    self.processes.trim()
            except Exception:  # The record of the run meets the same error, and reports it.
                log.debug("`reload` cannot see this process:", exc_info=True)
                self._tried.set()
            self._changed.wait(runs.RENEWAL_SECONDS)
            self._changed.clear()
        with suppress(Exception):
            folder.delete_files([file])
