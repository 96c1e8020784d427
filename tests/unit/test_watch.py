"""`status --watch`, and the results that the jobs print as JSON."""

import json
import os

import pytest

from lakeflow_cdc import ConfigError, Pipeline
from lakeflow_cdc.ops.sample import Projection, SampleRun
from lakeflow_cdc.ops.status.tables import Status, TableStatus
from tests.support.product import invoke


def status_of(*states):
    blank = dict.fromkeys(("location", "reason", "complete_through", "lag_seconds"))
    counts = dict.fromkeys(("chunks", "chunks_done", "copies"), 1)
    names = [f"shop.t{number}" for number in range(len(states))]
    return Status(
        tuple(
            TableStatus(source="main", table=name, target=name, state=state, **blank, **counts)
            for name, state in zip(names, states, strict=True)
        )
    )


@pytest.fixture
def watch(monkeypatch, tmp_path):
    """Watches a pipeline that gives these answers, and then presses Ctrl-C."""
    monkeypatch.setattr(Pipeline, "__init__", lambda *_: None)

    def call(answers, *flags):
        left = iter([*answers, KeyboardInterrupt()])

        def status(_):
            if isinstance(answer := next(left), BaseException):
                raise answer
            return answer

        monkeypatch.setattr(Pipeline, "status", status)
        return invoke("status", tmp_path / "pipeline.yaml", "--watch", "--every", "1ms", *flags)

    return call


def test_json_is_a_line_for_each_reading_and_an_outage_is_logged_once(watch):
    ended = watch([status_of("copying"), OSError("no route"), OSError("no route"), status_of("stopped")], "--json")
    assert ended.returncode == 0
    assert [json.loads(line)["tables"][0]["state"] for line in ended.stdout.splitlines()] == ["copying", "stopped"]
    assert ended.stderr.count("no route") == 1


def test_text_in_a_pipe_is_plain_and_has_the_stopped_tables_first(watch):
    ended = watch([status_of("live", "stopped")] * 2)
    assert ended.stdout.count("Tables: 1 live, 1 stopped") == 2
    assert ended.stdout.index("shop.t1") < ended.stdout.index("shop.t0")
    assert "\x1b" not in ended.stdout


def test_terminal_is_redrawn_keeps_the_last_status_in_an_outage_and_gets_its_cursor_back(watch, monkeypatch):
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "120", "NO_COLOR": ""}.items():
        monkeypatch.setenv(name, value)
    ended = watch([status_of("copying"), status_of("stopped"), OSError("no route")])
    last = ended.stdout.rpartition("\x1b[2K")[2]  # which erases a line
    assert ended.returncode == 0
    assert "copying" not in last
    assert all(text in last for text in ("no route", "\x1b[31mstopped", "\x1b[?25h"))


def test_bad_file_ends_the_watch_only_at_its_start(watch):
    assert watch([ConfigError("Line 3 is wrong.")]).returncode == 2
    assert watch([status_of("live"), ConfigError("Line 3 is wrong."), status_of("live")]).stdout.count("1 live") == 2


def test_changed_file_is_opened_again(monkeypatch, tmp_path):
    (file := tmp_path / "pipeline.yaml").touch()
    events = []

    def status(_):
        events.append("read")
        if events.count("read") == 2:
            os.utime(file, (1, 1))
        if events.count("read") == 3:
            raise KeyboardInterrupt
        return status_of()

    monkeypatch.setattr(Pipeline, "__init__", lambda *_: events.append("open"))
    monkeypatch.setattr(Pipeline, "status", status)
    invoke("status", file, "--watch", "--every", "1ms")
    assert events == ["open", "read", "read", "open", "read"]


@pytest.mark.parametrize("flags", ["--watch --max-lag 5m", "--every 1s", "--watch --every 0s", "--watch --every x"])
def test_flags_that_would_do_nothing_are_refused(flags):
    ended = invoke("status", "pipeline.yaml", *flags.split())
    assert ended.returncode == 2
    assert "Invalid value for --" in ended.stderr


@pytest.mark.parametrize("command", ["apply --once", "snapshot"])
@pytest.mark.parametrize(("state", "code"), [("live", 0), ("paused", 0), ("stopped", 3)])
def test_job_prints_its_result_as_json_with_the_usual_exit_code(monkeypatch, command, state, code):
    monkeypatch.setattr(Pipeline, "__init__", lambda *_: None)
    monkeypatch.setattr(Pipeline, command.split()[0], lambda *_, **__: status_of(state))
    ended = invoke(*command.split(), "pipeline.yaml", "--json")
    assert (ended.returncode, json.loads(ended.stdout)["tables"][0]["state"]) == (code, state)


def test_sample_prints_its_projections_as_json(monkeypatch):
    projection = Projection(table="shop.t0", target="shop.t0", sampled_rows=5, rows=90, bytes=700, seconds=1.5)
    result = SampleRun(status_of("live").tables, folder="scratch", projections=(projection,))
    monkeypatch.setattr(Pipeline, "__init__", lambda *_: None)
    monkeypatch.setattr(Pipeline, "run", lambda *_, **__: result)
    printed = json.loads(invoke("run", "pipeline.yaml", "--sample", 5, "--json").stdout)
    assert (printed["folder"], printed["projections"][0]["rows"]) == ("scratch", 90)
