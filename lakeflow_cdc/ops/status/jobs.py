"""Where each job stands, and which of them holds a table up."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Literal

from lakeflow_cdc.model.state.runs import SILENCE, JobName, JobState, Run

Holder = Literal["capture", "snapshot", "apply", "unknown"]
_UNSEEN = "Later changes have landed, so a capture that cannot write to the state has run since."


@dataclass(frozen=True, kw_only=True)
class JobStatus:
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
    error: str | None = None  # that last ended this job, perhaps in an earlier process
    error_at: datetime | None = None
    complete_through: datetime | None = None  # of what a capture has put into Kafka
    warning: str | None = None

    def __str__(self) -> str:
        return f"{self.job} of {self.source}" if self.source else self.job


def job_statuses(
    runs: Collection[Run], landed: Mapping[str, datetime | None], file_version: str | None, now: datetime
) -> tuple[JobStatus, ...]:
    """`landed` has, for each source, how complete its freshest table is."""
    jobs: list[tuple[JobName, str | None]] = [("capture", source) for source in landed]
    jobs += [("snapshot", None), ("apply", None), ("maintain", None)]
    found = []
    for job, source in jobs:
        own = sorted((run for run in runs if (run.job, run.source) == (job, source)), key=lambda run: run.seen_at)
        statuses = _of_job(own, file_version, now) or [JobStatus(job=job, source=source)]
        found += [_unless_outdated(one, landed[source]) if source else one for one in statuses]
    return tuple(found)


def _of_job(runs: Sequence[Run], file_version: str | None, now: datetime) -> list[JobStatus]:
    """One for each process that is alive, with the one at work first; or else one for the last."""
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
            warning="Its process is there but silent. It may be paused."
            if run.is_alive and run.is_silent(now)
            else None,
        )
        for run in alive or runs[-1:]
    ]


def _unless_outdated(capture: JobStatus, landed: datetime | None) -> JobStatus:
    has_gone = capture.state in ("ended", "failed", "killed")
    if has_gone and landed and capture.seen_at and landed > capture.seen_at + SILENCE:
        return replace(capture, state="unknown", running=None, complete_through=None, warning=_UNSEEN)
    return capture


def holder_of(
    through: datetime | None, capture: JobStatus, apply: JobStatus, usual_lag: timedelta, now: datetime
) -> Holder | None:
    """For a finished copy that is complete through that time. None if it keeps up."""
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
