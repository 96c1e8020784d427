"""What becomes of the other jobs when one fails or a second one starts, and what `status` says of it."""

import hashlib
import json
import os
import socket
from threading import Event

import pytest
from py4j.protocol import Py4JNetworkError

from lakeflow_cdc import LakeflowError, Pipeline, SourceError
from lakeflow_cdc.capture import standby
from lakeflow_cdc.cli import render
from lakeflow_cdc.control.runs import RunLog
from lakeflow_cdc.model.errors import FencedError, JobError
from lakeflow_cdc.model.state import failures
from lakeflow_cdc.runtime import restarts, run_once
from tests.support.crashes import at, failing_at, of_table
from tests.support.pipelines import started, wait_for


@pytest.fixture(autouse=True)
def _table(rig, monkeypatch):
    monkeypatch.setattr(restarts, "PAUSE_SECONDS", (0.05, 0.2))
    rig.usual = {"apply": {"interval": "100ms"}}
    rig.db.fill("t", 3)


def job(rig, name):
    return next(job_status for job_status in rig.pipeline().status().jobs if job_status.job == name)


def writer(rig):
    return (checkpoint := rig.topic.positions().checkpoint) and checkpoint.writer


def has_captured(rig):
    position = rig.db.position()
    return lambda: writer(rig) and rig.topic.positions().checkpoint.cursor.position >= position


def test_status_says_where_each_job_runs_and_with_which_file(rig):
    (file := rig.folder / "pipeline.yaml").write_text(json.dumps(rig.settings(), default=str))
    pipeline, version = Pipeline(file, rig.spark), hashlib.sha256(file.read_bytes()).hexdigest()[:12]
    assert {job_status.state for job_status in pipeline.status().jobs} == {"unknown"}
    with started(pipeline, "run"):
        wait_for(lambda: [job_status.running for job_status in pipeline.status().jobs] == [True, True, True, None])
        running = pipeline.status().jobs[:3]
        assert {(job_status.host, job_status.pid) for job_status in running} == {(socket.gethostname(), os.getpid())}
        assert {(job_status.file_version, job_status.file_is_current) for job_status in running} == {(version, True)}
        file.write_text(file.read_text() + "\n")
        assert [job_status.file_is_current for job_status in pipeline.status().jobs[:3]] == [False] * 3
    pipeline.maintain()
    assert {(job_status.state, job_status.error) for job_status in pipeline.status().jobs} == {("ended", None)}


def test_status_says_which_job_a_table_waits_for(rig):
    pipeline = rig.pipeline()
    pipeline.run(once=True)
    assert rig.status("t").held_up_by == "capture"
    pipeline.capture(once=True)
    assert rig.status("t").held_up_by == "apply"
    with started(pipeline, "apply"):
        wait_for(lambda: job(rig, "apply").running)
        assert rig.status("t").held_up_by == "capture"
        with started(rig.pipeline(), "capture"):
            wait_for(lambda: rig.status("t").held_up_by is None)
    status = pipeline.resnapshot("*")
    assert status.tables[0].held_up_by == "snapshot"
    assert "held up by" in render.status(status, json_wanted=False)


def test_status_gives_the_error_of_a_job_that_could_not_start(rig):
    rig.pipeline().run(once=True)
    with pytest.raises(SourceError):
        rig.pipeline(sources={"main": rig.db.settings | {"password": "hunter2"}}).capture()
    capture = job(rig, "capture")
    assert capture.state == "failed"
    assert "Access denied" in capture.error
    assert "hunter2" not in capture.error
    assert job(rig, "apply").state == "ended"


@pytest.mark.parametrize(("error", "state"), [(ValueError("odd"), "stopped"), (ConnectionError("odd"), "live")])
def test_table_that_status_cannot_look_at_hides_no_other(rig, error, state):
    rig.db.fill("u", 3)
    rig.pipeline().run(once=True)
    with failing_at("status.look", error, of_table("t")):
        bad, good = rig.pipeline().status().tables
    assert bad.state == state
    assert "odd" in (bad.reason or bad.warning)
    assert not bad.readable
    assert good.readable
    assert good.files


def test_failing_table_has_a_warning_until_it_succeeds(rig, monkeypatch):
    monkeypatch.setattr(failures, "RETRY_SECONDS", (3600, 3600))
    with rig.running() as until:
        assert rig.catches_up(until)
        with failing_at("apply.write", ValueError("odd"), times=1):
            rig.db.sql("UPDATE t SET v = 1")
            until(lambda: rig.status("t").failing)
        status = rig.pipeline().status()
        assert "ValueError: odd" in status.tables[0].warning
        assert "live, failing" in render.status(status, json_wanted=False)
        rig.pipeline().resume("*")
        assert rig.catches_up(until)
        assert rig.status("t").warning is None


def test_capture_goes_on_while_the_other_jobs_of_run_fail(rig):
    with rig.running() as until:
        assert rig.catches_up(until)
        first = writer(rig)
        with (
            failing_at("apply.write", FencedError("Fenced.")) as merges,
            failing_at("snapshot.commit", JobError("Broken.")) as waves,
        ):
            rig.db.sql("UPDATE t SET v = 1")
            rig.db.fill("later", 3)
            until(lambda: min(len(merges), len(waves)) > failures.MAX_DEATHS)
            rig.db.sql("UPDATE t SET v = 2")
            until(has_captured(rig))
        assert rig.catches_up(until)
        assert writer(rig) == first
        for name, error in (("apply", "Fenced."), ("snapshot", "Broken.")):
            assert error in job(rig, name).error
            assert job(rig, name).running


def test_run_that_loses_its_spark_saves_the_log_and_then_ends(rig):
    rig.pipeline().run(once=True)
    captured = []

    def lose_spark(**_):
        rig.db.sql("UPDATE t SET v = 1")
        captured.append(has_captured(rig))
        rig.spark.range = gone
        raise RuntimeError("an error that tells nothing")

    def gone(*_):
        raise Py4JNetworkError("Answer from Java side is empty")

    with at("apply.batch", lose_spark), pytest.raises(Exception, match="tells nothing"):
        rig.pipeline().run()
    assert [check() for check in captured] == [True]
    assert job(rig, "apply").state == "failed"
    assert job(rig, "capture").state == "ended"


def test_short_run_once_starts_capture_once(rig, monkeypatch):
    monkeypatch.setattr(run_once, "CAPTURE_DELAY_SECONDS", 3600)
    with at("capture.committed", lambda **_: None) as commits:
        rig.pipeline().run(once=True)
    assert len({commit["checkpoint"].writer for commit in commits}) == 1
    assert rig.differences() == []


def test_run_once_ends_its_copy_when_capture_fails(rig, monkeypatch):
    monkeypatch.setattr(run_once, "CAPTURE_DELAY_SECONDS", 0)
    rig.db.fill("large", 500)
    with (
        failing_at("capture.commit", JobError("Damaged.")),
        at("snapshot.commit", lambda **_: wait_for(lambda: job(rig, "capture").state == "failed")),
        pytest.raises(LakeflowError, match="Damaged"),
    ):
        rig.pipeline(snapshot={"chunk_rows": 10, "parallelism": 1}).run(once=True)
    assert not rig.copy("large").finished


def test_run_once_saves_the_log_though_its_snapshot_fails(rig, monkeypatch):
    monkeypatch.setattr(run_once, "CAPTURE_DELAY_SECONDS", 3600)
    rig.pipeline().run(once=True)
    rig.db.fill("later", 3)
    with failing_at("snapshot.commit", JobError("Broken.")), pytest.raises(LakeflowError, match="Broken"):
        rig.pipeline().run(once=True)
    assert has_captured(rig)()


@pytest.mark.parametrize("is_recorded", [True, False])
def test_run_once_beside_run_waits_for_it_and_leaves_it_running(rig, monkeypatch, is_recorded):
    if not is_recorded:  # as on a machine with no access to the state
        monkeypatch.setattr(RunLog, "write", lambda *_: None)
    with rig.running() as until:
        assert rig.catches_up(until)
        first = writer(rig)
        rig.db.sql("UPDATE t SET v = 1")
        rig.db.fill("later", 3)
        rig.pipeline().run(once=True)
        assert rig.differences() == []
        rig.db.sql("UPDATE t SET v = 2")
        assert rig.catches_up(until)
        assert writer(rig) == first


def test_run_once_does_the_rest_if_the_run_that_it_waits_for_ends(rig, caplog):
    caplog.set_level("INFO")
    running, released = rig.pipeline(), Event()
    with started(running, "run"):
        wait_for(lambda: rig.has_reached(rig.db.position(), "t"))
        with at("capture.committed", lambda **_: released.wait()) as held:
            wait_for(lambda: held)
            rig.db.sql("UPDATE t SET v = 1")
            with started(rig.pipeline(), "run", once=True) as once:
                wait_for(lambda: once.done() or "Another capture is at work" in caplog.text)
                running.stop()
                released.set()
                once.result()
    assert rig.differences() == []


def test_two_that_run_once_at_a_time_both_succeed(rig, monkeypatch, caplog):
    caplog.set_level("INFO")
    monkeypatch.setattr(run_once, "CAPTURE_DELAY_SECONDS", 0)
    with (
        at("snapshot.commit", lambda **_: wait_for(lambda: "waiting for it to end" in caplog.text)),
        started(rig.pipeline(), "run", once=True) as first,
        started(rig.pipeline(), "run", once=True) as second,
    ):
        assert first.result().stopped == second.result().stopped == ()
    assert rig.differences() == []


def test_second_capture_takes_over_and_a_standby_waits(rig, monkeypatch):
    monkeypatch.setattr(standby, "SILENCE_SECONDS", 3600)
    with started(rig.pipeline(), "run") as first:
        wait_for(lambda: rig.has_reached(rig.db.position(), "t"))
        with started(rig.pipeline(), "capture", standby=True), started(rig.pipeline(), "capture"):
            with pytest.raises(LakeflowError, match="Another capture has taken over"):
                first.result()
            wait_for(
                lambda: [job_status.state for job_status in rig.pipeline().status().jobs[:2]] == ["running", "waiting"]
            )
            assert "taken over" in job(rig, "capture").error
