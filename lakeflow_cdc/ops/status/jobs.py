"""The status of each job, and which job holds a table up."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Literal

from lakeflow_cdc.model.state.runs import SILENCE, JobName, JobState, Run

Holder = Literal["capture", "snapshot", "apply", "unknown"]
_UNRECORDED_CAPTURE = "Later changes have landed, so a capture that cannot write to the state has run since."


@dataclass(frozen=True, kw_only=True)
class JobStatus:
    """One process that runs a job, or the job's last run. docs/commands.md explains the fields."""

    job: JobName
    source: str | None = None
    state: JobState = "unknown"
    running: bool | None = None
    host: str | None = None
    pid: int | None = None
    since: datetime | None = None
    seen_at: datetime | None = None
    file_version: str | None = None
    file_is_current: bool | None = None
    error: str | None = None  # the last error that ended this job, perhaps in an earlier process
    error_at: datetime | None = None
    complete_through: datetime | None = None  # for capture: Kafka has every commit up to this time
    warning: str | None = None

    def __str__(self) -> str:
        return f"{self.job} of {self.source}" if self.source else self.job


def job_statuses(
    runs: Collection[Run], landed: Mapping[str, datetime | None], file_version: str | None, now: datetime
) -> tuple[JobStatus, ...]:
    """Return the status of every job. `landed` has, for each source, the `complete_through` of its freshest table."""
    jobs: list[tuple[JobName, str | None]] = [("capture", source) for source in landed]
    jobs += [("snapshot", None), ("apply", None), ("maintain", None)]
    all_statuses = []
    for job, source in jobs:
        job_runs = sorted((run for run in runs if (run.job, run.source) == (job, source)), key=lambda run: run.seen_at)
        statuses = _of_job(job_runs, file_version, now) or [JobStatus(job=job, source=source)]
        all_statuses += [_unless_outdated(status, landed[source]) if source else status for status in statuses]
    return tuple(all_statuses)


def _of_job(runs: Sequence[Run], file_version: str | None, now: datetime) -> list[JobStatus]:
    """Return a status for each live process, with the running one first. If none is alive, return the last run's."""
    alive = sorted((run for run in runs if run.is_alive), key=lambda run: (run.state != "running", run.since))
    failed = next((run for run in reversed(runs) if run.error), None)
    return [
        JobStatus(
            job=run.job,
            source=run.source,
            state=run.state,
            running=None if run.state == "unknown" else run.state == "running",
            host=run.host,
            pid=run.pid,
            since=run.since,
            seen_at=run.seen_at,
            file_version=run.file_version,
            file_is_current=run.file_version == file_version if run.file_version and file_version else None,
            error=failed.error if failed else None,
            error_at=failed.seen_at if failed else None,
            complete_through=run.complete_through,
            warning="Its process is there but silent. It may be suspended."
            if run.is_alive and run.is_silent(now)
            else None,
        )
        for run in alive or runs[-1:]
    ]


def _unless_outdated(capture: JobStatus, landed: datetime | None) -> JobStatus:
    """Mark an ended capture as unknown if changes have landed that it cannot have sent."""
    has_gone = capture.state in ("ended", "failed", "killed")
    if has_gone and landed and capture.seen_at and landed > capture.seen_at + SILENCE:
        return replace(capture, state="unknown", running=None, complete_through=None, warning=_UNRECORDED_CAPTURE)
    return capture


def holder_of(
    through: datetime | None, capture: JobStatus, apply: JobStatus, usual_lag: timedelta, now: datetime
) -> Holder | None:
    """Return the job that holds up a copied table that is complete through `through`, or None if it keeps up."""
    captured = capture.complete_through
    in_kafka = captured - through if captured and through else timedelta(0)
    if apply.running is False:
        return "capture" if capture.running is False and through and in_kafka <= timedelta(0) else "apply"
    if capture.running is False:
        return "apply" if in_kafka > usual_lag else "capture"
    if through and now - through <= usual_lag:
        return None
    if capture.running is None:
        return "unknown"
    if captured is None:
        return "capture"
    return "capture" if now - captured > (in_kafka if through else usual_lag) else "apply"
