"""The records of the jobs' runs, and what `status` concludes from them."""

import os
import socket
import subprocess
import sys
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from threading import Event

import pytest

from lakeflow_cdc.cli import render
from lakeflow_cdc.control.runs import RunLog
from lakeflow_cdc.local import hadoop
from lakeflow_cdc.model.errors import JobError
from lakeflow_cdc.model.state import runs
from lakeflow_cdc.model.state.runs import KILLED, SILENT, Run
from lakeflow_cdc.ops.status.jobs import JobStatus, holder_of, job_statuses
from lakeflow_cdc.ops.status.tables import Status
from lakeflow_cdc.pipeline_file import load
from lakeflow_cdc.runtime.recording import Recorder
from lakeflow_cdc.runtime.services import LazySpark
from lakeflow_cdc.telemetry.meters import waiting
from tests.support.aws import KMS, mock_aws
from tests.support.pipelines import wait_for

NOW = datetime(2025, 1, 1, 12, tzinfo=UTC)
SOURCES = {"main": {"type": "mysql", "host": "127.0.0.1", "user": "cdc", "include": "shop.*"}}


def ago(seconds):
    return None if seconds is None else NOW - timedelta(seconds=seconds)


def run(state="running", seen=0, job="apply", **more):
    usual = {"source": "main" if job == "capture" else None, "host": "far", "pid": 7, "file_version": "abc"}
    return Run(job=job, state=state, since=ago(3600), seen_at=ago(seen), **usual | more)


@pytest.fixture
def settings(tmp_path):
    return {"version": 1, "name": "shop", "sources": SOURCES, "sink": {"path": str(tmp_path)}}


@pytest.fixture
def recorder(settings):
    return Recorder.of(load(settings))


def states(recorder):
    return sorted(run.state for run in recorder.runs.read().values())


@pytest.mark.parametrize(
    ("is_locked", "host", "seen", "state"),
    [
        (True, "far", 999, "running"),
        (False, "far", 0, "killed"),
        (False, "near", 0, "running"),
        (False, "near", 31, "killed"),
        (None, "near", 29, "running"),
        (None, "near", 31, "unknown"),
        (None, "near", -31, "unknown"),
    ],
)
def test_run_is_alive_while_it_holds_its_lock_or_else_renews_its_record(is_locked, host, seen, state):
    assert run(seen=seen).as_seen(is_locked, host, NOW).state == state


def test_killed_process_shows_as_killed_at_once(settings, recorder):
    script = f"""
import sys, threading
from lakeflow_cdc.pipeline_file import load
from lakeflow_cdc.runtime.recording import Recorder
with Recorder.of(load({settings!r})).running("apply", threading.Event()):
    sys.stdin.read()
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE) as process:
        wait_for(lambda: process.poll() is not None or states(recorder) == ["running"])
        process.kill()
    [killed] = recorder.runs.read().values()
    assert killed.state == "killed"
    assert killed.error == KILLED
    assert (killed.host, killed.pid) == (socket.gethostname(), process.pid)


def test_reader_on_another_machine_goes_by_renewals(recorder, tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "RENEWAL_SECONDS", 0.01)
    elsewhere = RunLog(recorder.runs.folder, tmp_path / "its own locks")
    with recorder.running("apply", Event()):
        [(name, first)] = wait_for(elsewhere.read).items()
        assert first.state == "running"
        wait_for(lambda: elsewhere.read()[name].seen_at > first.seen_at)
    elsewhere.write(name, replace(first, seen_at=first.seen_at - timedelta(minutes=1)))
    assert elsewhere.read()[name].state == "unknown"
    assert elsewhere.read()[name].error == SILENT


def test_job_that_waits_for_its_turn_says_so(recorder):
    with recorder.running("apply", Event()):
        with waiting():
            wait_for(lambda: states(recorder) == ["waiting"])
        wait_for(lambda: states(recorder) == ["running"])
    assert states(recorder) == ["ended"]


def test_only_the_last_run_and_the_last_error_are_kept(recorder):
    for error in ("First.", "Second."):
        with pytest.raises(JobError), recorder.running("apply", Event()):
            raise JobError(error)
    for job in ("apply", "apply", "apply", "snapshot"):
        with recorder.running(job, Event()):
            pass
    kept = {(run.job, run.error) for run in recorder.runs.read().values()}
    assert kept == {("apply", "Second."), ("apply", None), ("snapshot", None)}
    assert len(recorder.runs.folder.names()) == 3
    assert os.listdir(recorder.runs.locks) == []


def test_error_keeps_no_secret_that_a_reference_has_put_into_sql(settings, monkeypatch):
    monkeypatch.setenv("TENANT", "hunter2")
    recorder = Recorder.of(load(settings | {"rules": [{"match": "shop.t", "where": "v = '${TENANT}'"}]}))
    with pytest.raises(ValueError, match="hunter2"), recorder.running("apply", Event()):
        raise ValueError("Cannot parse v = 'hunter2'\nat row 1")
    assert [run.error for run in recorder.runs.read().values()] == ["ValueError: Cannot parse v = '${TENANT}'."]


def test_job_that_cannot_write_its_record_goes_on_and_says_so_once(recorder, caplog):
    caplog.set_level("INFO")
    os.makedirs(os.path.dirname(recorder.runs.folder.location))
    with open(recorder.runs.folder.location, "w"), recorder.running("capture", Event(), "main"):
        pass
    assert caplog.text.count("`status` cannot see this capture") == 1


@pytest.fixture
def aws(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "this machine"))
    with mock_aws(monkeypatch) as started:
        yield started


def capture_alone(aws, settings, has_outside_settings, monkeypatch):
    monkeypatch.setattr(hadoop, "has_outside_settings", lambda: has_outside_settings)
    config = load(settings | {"sink": {"path": f"s3a://{aws.bucket}/lake"}, "spark": {"conf": aws.conf(KMS)}})
    return Recorder.without_spark(config, LazySpark(config, None))


def test_record_on_s3_is_encrypted_and_is_read_from_another_machine(aws, settings, tmp_path, monkeypatch):
    recorder = capture_alone(aws, settings, False, monkeypatch)
    elsewhere = RunLog(recorder.runs.folder, tmp_path / "another machine")
    with recorder.running("capture", Event(), "main"):
        [(name, seen)] = wait_for(elsewhere.read).items()
        assert seen.state == "running"
    wait_for(lambda: elsewhere.read()[name].state == "ended")
    assert {write.encryption[""] for write in aws.writes} == {"aws:kms"}
    elsewhere.write(name, replace(seen, seen_at=seen.seen_at - timedelta(minutes=1)))  # as a kill leaves it
    assert elsewhere.read()[name].state == "unknown"


def test_capture_alone_writes_to_no_bucket_whose_settings_only_spark_knows(aws, settings, monkeypatch):
    with capture_alone(aws, settings, True, monkeypatch).running("capture", Event(), "main"):
        pass
    assert aws.requests == []


def of_job(job, *known, landed=None):
    return [status for status in job_statuses(known, {"main": ago(landed)}, "abc", NOW) if status.job == job]


def test_job_with_no_record_is_unknown():
    found = job_statuses([], {"a": None, "b": None}, None, NOW)
    assert list(map(str, found)) == ["capture of a", "capture of b", "snapshot", "apply", "maintain"]
    assert {(status.state, status.running) for status in found} == {("unknown", None)}


def test_error_outlasts_the_restart_and_each_live_process_is_listed():
    found = of_job("apply", run("waiting", pid=9), run("failed", 60, error="Why."), run(pid=8, file_version="old"))
    assert [(status.pid, status.state, status.file_is_current) for status in found] == [
        (8, "running", False),
        (9, "waiting", True),
    ]
    assert {(status.error, status.error_at) for status in found} == {("Why.", ago(60))}
    text = render.status(Status((), jobs=tuple(found)), json_wanted=False)
    assert "apply  running  far, pid 8  2025-01-01T11:00:00Z  2025-01-01T12:00:00Z  old (changed since)" in text
    assert text.count("Last error of apply, at 2025-01-01T11:59:00Z: Why.") == 1


def test_process_that_is_there_but_silent_has_a_warning():
    assert "suspended" in of_job("apply", run(seen=31))[0].warning


@pytest.mark.parametrize(("landed", "state"), [(600, "ended"), (5, "unknown")])
def test_old_record_does_not_hide_a_capture_that_cannot_be_seen(landed, state):
    assert of_job("capture", run("ended", 600, "capture"), landed=landed)[0].state == state


@pytest.mark.parametrize(
    ("lag", "capture_runs", "capture_lag", "apply_runs", "holder"),
    [
        (5, True, 10, True, None),
        (5, None, None, None, None),
        (600, True, 590, True, "capture"),
        (600, True, 5, True, "apply"),
        (600, True, None, True, "capture"),
        (600, True, 5, None, "apply"),
        (600, None, None, True, "unknown"),
        (600, None, None, False, "apply"),
        (5, False, 5, True, "capture"),
        (600, False, 5, True, "apply"),
        (5, True, 5, False, "apply"),
        (600, False, 600, False, "capture"),
        (600, False, 590, False, "apply"),
        (None, True, 5, True, "apply"),
        (None, True, 600, True, "capture"),
        (None, False, 5, False, "apply"),
    ],
)
def test_which_job_holds_a_table_up(lag, capture_runs, capture_lag, apply_runs, holder):
    capture = JobStatus(job="capture", running=capture_runs, complete_through=ago(capture_lag))
    apply = JobStatus(job="apply", running=apply_runs)
    assert holder_of(ago(lag), capture, apply, timedelta(seconds=30), NOW) == holder
