"""A running job takes up a changed pipeline file, or keeps the old one."""

import json
import os
import signal
from contextlib import contextmanager
from threading import Event, Thread

import pytest

from lakeflow_cdc import ConfigError, Pipeline
from lakeflow_cdc.runtime import reloading
from tests.support.crashes import at, failing_at
from tests.support.pipelines import started, wait_for


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(reloading, "ASK_SECONDS", 0.05)


def write(rig, *tables, file="pipeline.yaml", source=(), **keys):
    """JSON is YAML. A reader never sees half of the file."""
    main = rig.db.settings | {"include": [f"{rig.db.name}.{table}" for table in tables]} | dict(source)
    (draft := rig.folder / "draft").write_text(json.dumps(rig.settings(sources={"main": main}, **keys)))
    return draft.replace(rig.folder / file)


@contextmanager
def running(rig, file, method="run"):
    job = "apply" if method == "run" else method
    with started(pipeline := Pipeline(file, rig.spark), method) as run:

        def until(condition):
            wait_for(lambda: run.done() or condition(), 30)
            assert not run.done(), run.result()

        until(lambda: any(status.job == job and status.running for status in pipeline.status().jobs))
        yield until
    run.result()


def outcomes(result):
    return [job.outcome for job in result.jobs]


def test_new_table_is_taken_up_with_no_new_copy_and_no_lost_change(rig):
    rig.db.fill("a", 3)
    rig.db.fill("b", 3)
    operator = Pipeline(file := write(rig, "a"), rig.spark)
    assert not operator.reload().ok
    assert not (rig.folder / "lake").exists()
    with running(rig, file) as until:
        assert rig.catches_up(until, "a")
        first = rig.copy("a").id
        assert outcomes(operator.reload()) == ["unchanged"]
        write(rig, "a", "b")
        with at("reload.stopped", lambda: rig.db.sql("UPDATE a SET v = 7; DELETE FROM b LIMIT 1")):
            result = operator.reload()
        assert (result.ok, outcomes(result)) == (True, ["reloaded"])
        assert rig.catches_up(until, "a", "b")
        assert len(operator.status().tables) == 2
    assert (rig.copy("a").id, rig.copy("b").number) == (first, 1)
    assert operator.reload().jobs == ()


def test_bad_file_is_refused_and_the_old_one_stays_in_force(rig, caplog):
    rig.db.fill("a", 3)
    operator = Pipeline(file := write(rig, "a"), rig.spark)
    bad = {
        "not valid YAML": lambda: file.write_text("sink: ["),
        "'histroy' is not supported": lambda: write(rig, "a", rules=[{"match": "*.a", "mode": "histroy"}]),
        "T_UNSET is not set": lambda: write(rig, "a", source={"password": "${T_UNSET}"}),
        "cannot change `name`, `spark.conf`": lambda: write(rig, "a", name="other", spark={"conf": {"a": "b"}}),
        "denied": lambda: write(rig, "a", source={"password": "wrong"}),
    }
    with running(rig, file) as until:
        for number, (cause, spoil) in enumerate(bad.items()):
            spoil()
            [job] = (result := operator.reload()).jobs
            assert (result.ok, job.outcome) == (False, "refused")
            assert cause in job.cause
            assert cause in caplog.text
            rig.db.sql(f"UPDATE a SET v = {number}")
            assert rig.catches_up(until, "a")
    assert rig.copy("a").number == 1


def test_old_file_returns_if_the_new_one_fails_after_its_trial(rig):
    rig.db.fill("a", 3)
    operator = Pipeline(file := write(rig, "a"), rig.spark)
    with running(rig, file) as until:
        write(rig, "a", apply={"interval": "2s"})
        with failing_at("reload.start", ConfigError("It fails late."), times=1):
            [job] = operator.reload().jobs
        assert (job.outcome, job.cause) == ("refused", "It fails late.")
        rig.db.sql("UPDATE a SET v = 5")
        assert rig.catches_up(until, "a")
        assert outcomes(operator.reload()) == ["reloaded"]


def test_no_row_moves_while_a_refused_file_hides_more(rig):
    rig.db.fill("a", 3)
    operator = Pipeline(file := write(rig, "a"), rig.spark)
    with running(rig, file) as until:
        assert rig.catches_up(until, "a")
        write(rig, "a", rules=[{"match": f"{rig.db.name}.a", "columns": {"exclude": "vv"}}])
        [job] = operator.reload().jobs
        assert job.outcome == "refused"
        assert "no row moves" in job.cause
        rig.db.sql("UPDATE a SET v = 99")
        until(lambda: not any(status.running for status in operator.status().jobs))
        assert outcomes(operator.reload()) == ["refused"]
        assert (99,) not in rig.rows("a", "v")
        write(rig, "a")
        assert rig.catches_up(until, "a")
    assert rig.copy("a").number == 1


def test_capture_is_asked_first_and_a_job_with_another_file_is_reported(rig):
    rig.db.fill("a", 3)
    operator = Pipeline(file := write(rig, "a"), rig.spark)
    operator.run(once=True)
    with running(rig, write(rig, "a", file="remote.yaml"), "capture"), running(rig, file, "apply"):
        write(rig, "a", "b")
        apply, capture = (result := operator.reload()).jobs
        assert (result.ok, outcomes(result)) == (False, ["not asked", "unchanged"])
        assert "Its file is not this one" in capture.cause
        write(rig, "a", "b", file="remote.yaml")
        assert (apply.jobs, outcomes(operator.reload())) == (("apply",), ["reloaded", "reloaded"])


def test_sighup_reloads(rig):
    rig.db.fill("a", 3)
    pipeline, answered = Pipeline(write(rig, "a"), rig.spark), Event()

    def operate():
        try:
            wait_for(lambda: pipeline.status().jobs[0].running, 30)
            write(rig, "a", "b")
            os.kill(os.getpid(), signal.SIGHUP)
            answered.wait(30)
        finally:
            pipeline.stop()

    usual = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        with at("reload.answered", lambda **_: answered.set()) as answers:
            Thread(target=operate).start()
            pipeline.capture()
        assert (answers, signal.getsignal(signal.SIGHUP)) == ([{"answer": "reloaded"}], signal.SIG_DFL)
    finally:
        signal.signal(signal.SIGHUP, usual)


def test_status_needs_no_secret_of_the_source_and_the_jobs_do(rig):
    rig.db.fill("a", 3)
    Pipeline(write(rig, "a"), rig.spark).run(once=True)
    pipeline = Pipeline(write(rig, "a", source={"password": "${T_UNSET}"}), rig.spark)
    assert [table.state for table in pipeline.status().tables] == ["live"]
    assert pipeline.teardown().items
    for command in (pipeline.check, pipeline.verify, pipeline.run, pipeline.capture, pipeline.apply):
        with pytest.raises(ConfigError, match="T_UNSET is not set"):
            command()
