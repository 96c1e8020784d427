"""`reload`: asks the running processes to read their pipeline file again, and gathers what each of them did."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from threading import Event
from typing import Literal
from uuid import uuid4

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.config.watch import content_now
from lakeflow_cdc.control.locking.locks import Locks
from lakeflow_cdc.control.reloads import Answer, Process, Processes, ReloadRequest
from lakeflow_cdc.control.runs import RunLog
from lakeflow_cdc.model.state.runs import JobName, file_version
from lakeflow_cdc.storage.folder import Folder
from lakeflow_cdc.waiting import wait_until

Outcome = Answer | Literal["ended", "no answer", "not asked"]
ANSWER_SECONDS = 600.0  # A job first ends its current commit.
_POLL_SECONDS = 0.25
_CAUSES: Mapping[Outcome, str] = {
    "no answer": "It has not answered yet, and may still do so. `status` shows which file it runs with.",
    "not asked": "Capture must have the file first, or a new table would miss changes.",
}


@dataclass(frozen=True)
class ReloadedJob:
    """What the jobs of one process did."""

    jobs: tuple[JobName, ...]
    host: str
    pid: int
    outcome: Outcome
    file_version: str | None  # of the file that it runs with now
    cause: str | None = None  # why it does not run with the command's file

    @property
    def ok(self) -> bool:
        return self.cause is None


@dataclass(frozen=True)
class Reload:
    """The result of `reload`."""

    jobs: tuple[ReloadedJob, ...]
    state: str  # where it looked for jobs

    @property
    def ok(self) -> bool:
        """Whether some job runs, and every job that runs has the command's file."""
        return bool(self.jobs) and all(job.ok for job in self.jobs)


def reload(config: PipelineConfig) -> Reload:
    """Ask the captures first. A copy of a new table is void if it begins before capture sends that table's changes."""
    processes, state = Processes(RunLog.of(config)), config.state_location
    if not processes.alive():
        return Reload((), state)
    wanted = file_version(content) if (content := content_now(config)) else None
    locks = Locks(config.local_folder / "locks", Folder.of(config, state), config.state_is_on_a_disk)
    with locks.job("reload", Event()):
        running, request_id = processes.alive(), uuid4().hex
        captures = {name: process for name, process in running.items() if "capture" in process.jobs}
        others = {name: process for name, process in running.items() if name not in captures}
        jobs = _ask(processes, ReloadRequest(request_id, captures_only=True), captures, wanted)
        if all(job.ok for job in jobs):
            jobs += _ask(processes, ReloadRequest(request_id), others, wanted)
        else:
            jobs += [_reported(process, "not asked", wanted) for process in others.values()]
        if not any(job.outcome == "no answer" for job in jobs):
            processes.withdraw()
    return Reload(tuple(sorted(jobs, key=lambda job: (job.jobs, job.host, job.pid))), state)


def _ask(
    processes: Processes, request: ReloadRequest, asked: Mapping[str, Process], wanted: str | None
) -> list[ReloadedJob]:
    answered: dict[str, ReloadedJob] = {}

    def gather(waiting: Collection[str]) -> bool:
        alive = processes.alive()
        for name in waiting:
            if not (process := alive.get(name)):
                answered[name] = _reported(asked[name], "ended", wanted)
            elif process.request == request.id and process.answer:
                answered[name] = _reported(process, process.answer, wanted)
        return len(answered) == len(asked)

    if asked:
        processes.ask(request)
        wait_until(lambda: gather(asked.keys() - answered.keys()), every=_POLL_SECONDS, timeout=ANSWER_SECONDS)
    return [answered.get(name) or _reported(process, "no answer", wanted) for name, process in asked.items()]


def _reported(process: Process, outcome: Outcome, wanted: str | None) -> ReloadedJob:
    cause = process.cause if outcome == "refused" else _CAUSES.get(outcome)
    if outcome in ("reloaded", "unchanged") and wanted not in (None, process.file_version):
        cause = f"Its file is not this one, whose version is {wanted}. Put this file on its machine, and reload again."
    return ReloadedJob(process.jobs, process.host, process.pid, outcome, process.file_version, cause)
