"""Runs a command's jobs, and starts them again with a changed pipeline file.

There are three occasions: SIGHUP, the command `reload`, and a file that has come to hide more data. Each goes the same
way. The file is tried out while the jobs go on. The jobs then stop as they do at Ctrl-C, and start with the new file,
or with the old one if that fails after all.
"""

import os
import signal
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cache, partial
from threading import Event, Thread, current_thread, main_thread

from lakeflow_cdc.config.load import load_with
from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.config.watch import content_now, hides_more, holds_rows_back, require_reloadable
from lakeflow_cdc.control.reloads import Answer, Presence, Process, Processes
from lakeflow_cdc.control.teardown_record import require_no_teardown
from lakeflow_cdc.model.error_policy import cause_of
from lakeflow_cdc.model.errors import ConfigError, LakeflowError
from lakeflow_cdc.model.state.runs import JobName, file_version
from lakeflow_cdc.runtime.jobs import Jobs
from lakeflow_cdc.runtime.recording import Recorder
from lakeflow_cdc.runtime.services import kept_broker
from lakeflow_cdc.telemetry.failpoints import failpoint
from lakeflow_cdc.telemetry.logs import log

ASK_SECONDS = 2.0  # between two looks for a request in the state
RETRY_SECONDS = 30.0  # until a refused file that hides more is tried again, since the cause may lie outside it
_TICK_SECONDS, _TRIAL_END_SECONDS = 0.1, 5.0


@dataclass(frozen=True)
class Command:
    """What a `Reloader` needs from the command whose jobs it runs."""

    names: Sequence[JobName]
    has_end: bool  # whether the jobs end by themselves
    jobs: Callable[[], AbstractContextManager[Jobs]]  # checks the file in force, and yields its jobs
    trial: Callable[[PipelineConfig], AbstractContextManager[Jobs]]  # does that for another file
    put_in_force: Callable[[PipelineConfig], None]


@dataclass(frozen=True)
class _Refusal:
    error: Exception
    content: bytes | None = field(repr=False)  # of the file
    until: float

    def holds_for(self, content: bytes | None) -> bool:
        return content == self.content and time.monotonic() < self.until


class Reloader:
    """Runs the jobs on the calling thread, and watches for a reload on another."""

    def __init__(self, command: Command, config: PipelineConfig, stop: Event) -> None:
        self._command, self._config, self._stop = command, config, stop
        self._next: PipelineConfig | None = None  # has passed its trial, and waits for the jobs to stop
        self._fallback: PipelineConfig | None = None  # the old file, until the jobs have started with the new one
        self._stack = ExitStack()  # what outlasts a reload
        self._recorder: Recorder | None = None  # from the first start on
        self._presence: Presence | None = None
        self._is_signalled = False
        self._request: str | None = None  # the id of the last request that was seen
        self._refusal: _Refusal | None = None
        self._ask_at = 0.0

    def run(self, job: Callable[[Jobs], None]) -> None:
        with self._stack, self._listening_for_sighup():
            while not self._stop.is_set() and self._run_until_reload(job):
                if config := self._next:
                    failpoint("reload.stopped")
                    self._next, self._fallback = None, self._config
                    self._put_in_force(config)

    def _run_until_reload(self, job: Callable[[Jobs], None]) -> bool:
        """Run the jobs with the file in force, and return whether they are to start again."""
        try:
            with self._command.jobs() as jobs, ExitStack() as watching:
                failpoint("reload.start")
                if not self._stop.is_set():
                    job(replace(jobs, on_start=cache(partial(self._on_start, jobs, watching))))
        except Exception as error:  # A HidesMoreError in a streaming batch comes back only as text.
            if old := self._fallback:
                refused, self._fallback = self._config, None
                self._put_in_force(old)
                self._refuse(error, refused, content_now(old))
            elif self._next:
                log.debug("While stopping for a reload:", exc_info=True)
            elif hides_more(self._config):
                self._wait_for_usable_file()
            else:
                raise
            return True
        return self._next is not None

    def _put_in_force(self, config: PipelineConfig) -> None:
        self._config = config
        self._command.put_in_force(config)

    def _on_start(self, jobs: Jobs, watching: ExitStack) -> None:
        """Begin to watch. The jobs have passed their checks, and are about to run."""
        if not self._recorder:
            self._announce(jobs)
        if self._fallback:
            self._fallback = None
            log.info("The changed pipeline file is in force, as version %s", _version(self._config))
            self._answer("reloaded")
        (watcher := Thread(target=self._watch, args=(jobs.stop, ended := Event()), daemon=True)).start()
        watching.callback(lambda: watcher.join(_TRIAL_END_SECONDS if self._stop.is_set() else None))
        watching.callback(ended.set)

    def _announce(self, jobs: Jobs) -> None:
        """Show `reload` and `teardown` that this process runs, if it can reach the state."""
        names = tuple(self._command.names)
        self._recorder = Recorder.without_spark(jobs.config, jobs.spark) if names == ("capture",) else jobs.recorder
        self._ask_at = time.monotonic() + ASK_SECONDS
        if runs := self._recorder.runs:
            now, version = datetime.now(UTC), _version(self._config)
            process = Process(jobs=names, host=socket.gethostname(), pid=os.getpid(), seen_at=now, file_version=version)
            self._presence = Presence(Processes(runs), process)
            self._stack.enter_context(self._presence.kept())
            if self._presence.is_recorded or names != ("capture",):  # Capture does not wait for the state.
                require_no_teardown(runs)  # `teardown` records itself and then looks for jobs, so one sees the other.
        if self._config.saved and not self._command.has_end:
            self._stack.enter_context(kept_broker(self._config))

    def _watch(self, stop_jobs: Event, ended: Event) -> None:
        while not ended.wait(_TICK_SECONDS) and not stop_jobs.is_set():
            if self._is_asked():
                self._consider()
            if self._next:
                stop_jobs.set()

    def _wait_for_usable_file(self) -> None:
        """Take up a file that hides more. The old one must not run any more, so after a refusal nothing runs."""
        recorded = None
        while not self._stop.is_set() and hides_more(self._config):
            refusal = self._refusal
            if self._is_asked() or not refusal or not refusal.holds_for(content_now(self._config)):
                log.warning("The pipeline file hides more than it did, so the job starts again with it")
                self._consider()
            if self._next or not (refusal := self._refusal):
                return
            if self._command.has_end or not self._recorder:
                raise refusal.error
            if refusal is not recorded:
                self._recorder.failed_to_start(self._command.names, refusal.error, datetime.now(UTC))
                recorded = refusal
            self._stop.wait(_TICK_SECONDS)

    def _is_asked(self) -> bool:
        """Return whether a signal or a request has come since the last call."""
        if self._is_signalled:
            self._is_signalled = False
            return True
        if not self._presence or time.monotonic() < self._ask_at:
            return False
        self._ask_at = time.monotonic() + ASK_SECONDS
        with suppress(Exception):  # The jobs report an outage of the state.
            request = self._presence.processes.request()
            is_for_us = request and ("capture" in self._command.names or not request.captures_only)
            if request and is_for_us and request.id != self._request:
                self._request = request.id
                return True
        return False

    def _consider(self) -> None:
        """Read the file and try it out. Make it the next one, or answer why not."""
        config, content, self._refusal = self._config, content_now(self._config), None
        try:
            if not (saved := config.saved):
                raise ConfigError("The job's pipeline was given as a dict, so it has no file to read again.")
            config = load_with(saved.file, saved.registry)
            if config == self._config and _version(config) == _version(self._config):
                log.info("The pipeline file has not changed")
                self._answer("unchanged")
                return
            require_reloadable(self._config, config)
            with self._command.trial(config) as jobs:
                jobs.require_startable(self._command.names)
        except Exception as error:
            self._refuse(error, config, content)
        else:
            self._next = config

    def _refuse(self, error: Exception, refused: PipelineConfig, content: bytes | None) -> None:
        self._refusal = _Refusal(error, content, time.monotonic() + RETRY_SECONDS)
        cause = refused.redacted(_cause_of(error))
        if holds_rows_back(self._config):
            cause += " The file may hide more than the old one, so no row moves until it is corrected or restored."
        log.error("The changed pipeline file is refused, and the old one stays in force. %s", cause)
        self._answer("refused", cause)

    def _answer(self, answer: Answer, cause: str | None = None) -> None:
        if presence := self._presence:
            version = _version(self._config)
            presence.set(
                replace(presence.process, file_version=version, request=self._request, answer=answer, cause=cause)
            )
        failpoint("reload.answered", answer=answer)

    @contextmanager
    def _listening_for_sighup(self) -> Iterator[None]:
        """Handle SIGHUP in the block, unless the program handles it or, as under nohup, ignores it."""
        if current_thread() is not main_thread() or signal.getsignal(signal.SIGHUP) != signal.SIG_DFL:
            yield
            return

        def note(*_: object) -> None:
            self._is_signalled = True

        signal.signal(signal.SIGHUP, note)
        try:
            yield
        finally:
            signal.signal(signal.SIGHUP, signal.SIG_DFL)


def _version(config: PipelineConfig) -> str | None:
    return file_version(config.saved.content.get_secret_value()) if config.saved else None


def _cause_of(error: Exception) -> str:
    """Return the cause on one line. Our own error may list several faults, and all of them are wanted."""
    return " ".join(str(error).splitlines()) if isinstance(error, LakeflowError) else cause_of(error)
