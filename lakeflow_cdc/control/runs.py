"""A file in the state for each run of a job, for `status`. A job that cannot write its file still continues."""

import fcntl
import socket
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from threading import Event, Thread

from pydantic import TypeAdapter, ValidationError

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.model.error_policy import cause_of
from lakeflow_cdc.model.state import runs
from lakeflow_cdc.model.state.runs import Run
from lakeflow_cdc.storage.folder import Folder
from lakeflow_cdc.telemetry.logs import log

_RUN = TypeAdapter(Run)
_SUFFIX = ".json"
# How long a job waits for its first record, and for its last.
_START_SECONDS, _END_SECONDS = 1.0, 5.0


@dataclass(frozen=True)
class RunLog:
    """The records of all runs. A run also holds a file lock, which shows its own machine whether it is alive."""

    folder: Folder
    locks: Path

    @classmethod
    def of(cls, config: PipelineConfig) -> "RunLog":
        return cls(Folder.of(config, config.state_location) / "jobs", config.local_folder / "locks")

    def read(self, job: str = "") -> dict[str, Run]:
        """Return the current state of each run, by the run's name."""
        by_name = {}
        for file in self.folder.names():
            if file.startswith(job) and file.endswith(_SUFFIX):
                # The lock is checked first, since a job writes its last record before it releases the lock.
                is_locked = self.is_locked(name := file.removesuffix(_SUFFIX))
                with suppress(FileNotFoundError, ValidationError), self.folder.open_file(file) as stream:
                    by_name[name] = _RUN.validate_json(stream.read()).as_seen(
                        is_locked, socket.gethostname(), datetime.now(UTC)
                    )
        return by_name

    def write(self, name: str, run: Run) -> None:
        self.folder.make()
        self.folder.replace_file(name + _SUFFIX, _RUN.dump_json(run))

    def trim(self, name: str, run: Run) -> None:
        """Delete the job's other runs, except the live ones and the latest that had an error."""
        finished = {
            other_name: other_run
            for other_name, other_run in self.read(run.job).items()
            if other_name != name and other_run.source == run.source and not other_run.is_alive
        }
        failed = (other_name for other_name, other_run in finished.items() if other_run.error)
        for other_name in finished.keys() - {
            max(failed, key=lambda other_name: finished[other_name].seen_at, default=None)
        }:
            self.folder.delete_files([other_name + _SUFFIX])
            self._lock_file(other_name).unlink(missing_ok=True)

    @contextmanager
    def locked(self, name: str) -> Iterator[None]:
        """Hold the run's lock during the block."""
        self.locks.mkdir(parents=True, exist_ok=True)
        with self._lock_file(name).open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                yield
            finally:
                self._lock_file(name).unlink(missing_ok=True)

    def is_locked(self, name: str) -> bool | None:
        """Return whether the run holds its lock, or None if this machine has no lock file for the run."""
        try:
            with self._lock_file(name).open() as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)  # shared, so that readers do not look like the job
        except BlockingIOError:
            return True
        except OSError:
            return None
        return False

    def _lock_file(self, name: str) -> Path:
        return self.locks / f"{name}.lock"


class Recording:
    """Keeps one run's record up to date. It writes on its own thread, so that a slow store does not delay the job."""

    def __init__(
        self, run_log: RunLog | None, run: Run, progress: Callable[[], datetime | None] = lambda: None
    ) -> None:
        """Without `run_log`, nothing is written. `progress` returns a capture's `complete_through`."""
        self.run, self._runs, self._progress = run, run_log, progress
        self._name = f"{run.job}-{uuid.uuid4().hex}"
        self._changed, self._tried = Event(), Event()

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Keep the record up to date during the block. The block must call `end`."""
        if not self._runs:
            yield
            return
        with ExitStack() as stack:
            with suppress(OSError):  # without the lock, readers judge by the time of the last record
                stack.enter_context(self._runs.locked(self._name))
            writer = Thread(target=self._keep, args=[self._runs], daemon=True)
            writer.start()
            stack.callback(writer.join, _END_SECONDS)
            self._tried.wait(_START_SECONDS)
            yield

    def set_waiting(self, is_waiting: bool) -> None:
        self._set(replace(self.run, state="waiting" if is_waiting else "running", since=datetime.now(UTC)))

    def end(self, error: str | None) -> None:
        self._set(replace(self.run, state="failed" if error else "ended", error=error))

    def _set(self, run: Run) -> None:
        self.run = run
        self._changed.set()

    def _keep(self, run_log: RunLog) -> None:
        is_trimmed = has_warned = False
        while True:
            self._changed.clear()
            run = replace(self.run, seen_at=datetime.now(UTC), complete_through=self._progress())
            try:
                run_log.write(self._name, run)
                if not is_trimmed:
                    run_log.trim(self._name, run)
                    is_trimmed = True
            except Exception as error:
                if not has_warned:
                    log.info(
                        "`status` cannot see this %s, since the state is out of reach: %s", run.job, cause_of(error)
                    )
                has_warned = True
            self._tried.set()
            if not run.is_alive:
                return
            self._changed.wait(runs.RENEWAL_SECONDS)
