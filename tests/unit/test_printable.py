"""No name can start a line or steer a terminal, wherever it is shown."""

import json
import logging
import signal
from dataclasses import replace

import pyarrow as pa
import pytest
import typer

from lakeflow_cdc.cli import render
from lakeflow_cdc.cli.ending import reported
from lakeflow_cdc.model.errors import ConfigError, TableError
from lakeflow_cdc.model.problems import Problem
from lakeflow_cdc.ops.check.job import Check
from lakeflow_cdc.ops.erase.results import Erased, Erasure
from lakeflow_cdc.ops.status.tables import DroppedTable, Status, TableStatus
from lakeflow_cdc.pipeline_file import load
from lakeflow_cdc.telemetry.logs import log

NAME = "shop.库\nReady to run.\r\x1b[2J\x9b\u2028\u202e"
SHOWN = r"shop.库\nReady to run.\r\x1b[2J\x9b\u2028\u202e"
TABLE = TableStatus(
    **dict.fromkeys(("source", "table", "target", "location", "reason"), NAME),
    **dict.fromkeys(("chunks", "chunks_done", "copies"), 1),
    **dict.fromkeys(("complete_through", "lag_seconds")),
    state="stopped",
)


@pytest.fixture(autouse=True)
def _own_log(monkeypatch):
    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(log, name, getattr(log, name))
    monkeypatch.setattr(signal, "signal", lambda *_: None)


def assert_is_safe(text):
    assert [line for line in text.split("\n") if not line.isprintable() or line.startswith("Ready")] == []


@pytest.mark.parametrize(
    "report",
    [
        lambda: render.status(Status((TABLE,), (DroppedTable("main", NAME, NAME, None, None),)), json_wanted=False),
        lambda: render.check(Check((Problem("error", NAME, NAME),), ())),
        lambda: render.erasure(Erasure((Erased(NAME, 1, 1, (NAME,)),), None)),
        lambda: render.rows(pa.table({NAME: [NAME]}), json_wanted=False),
    ],
)
def test_report_escapes_a_name(report):
    assert SHOWN in report()
    assert_is_safe(report())


def test_status_keeps_its_own_lines():
    text = render.status(Status((replace(TABLE, reason="Why."),)), json_wanted=False)
    assert text.split("\n")[3:] == ["", f"{SHOWN}: Why."]


def test_json_is_printable_and_keeps_the_name():
    text = render.rows(pa.table({NAME: [NAME]}), json_wanted=True)
    assert (text.isprintable(), "库" in text, json.loads(text)) == (True, True, [{NAME: NAME}])


def test_log_is_escaped_for_any_handler(caplog):
    log.propagate = True
    log.warning("%s has %d rows after %.1f s", NAME, 3, 0.25)
    assert caplog.messages == [f"{SHOWN} has 3 rows after 0.2 s"]
    log.log(logging.ERROR, "It failed:", exc_info=ValueError(NAME))
    assert_is_safe(logging.Formatter().format(caplog.records[-1]))


@pytest.mark.parametrize("kind", [TableError, ValueError])
@pytest.mark.parametrize("verbose", [False, True])
def test_error_that_ends_a_command_is_escaped(capsys, kind, verbose):
    with pytest.raises(typer.Exit), reported(verbose):
        raise kind(f"{NAME} is wrong.")
    text = capsys.readouterr().err
    assert (f"{SHOWN} is wrong.\n" in text, "Traceback (most recent call last):\n  File" in text) == (True, verbose)
    assert_is_safe(text)


@pytest.mark.parametrize("json_logs", [False, True])
def test_error_of_several_lines_keeps_them(capsys, json_logs):
    with pytest.raises(typer.Exit) as ended, reported(False, json_logs):
        load({NAME: 1})
    text = capsys.readouterr().err
    text = json.loads(text)["message"] if json_logs else text
    assert isinstance(ended.value.__cause__, ConfigError)
    assert [line.count("the pipeline") for line in text.splitlines()] == [1] * 5
    assert SHOWN in text
    assert_is_safe(text)


def test_problem_and_error_escape_a_name_by_themselves():
    problem = Problem("error", NAME, "Rename it.")
    assert render.check(Check((problem,), ())) == f"Error: {SHOWN}\n  Fix: Rename it."
    assert (str(problem), str(TableError(NAME))) == (f"{SHOWN}\n  Fix: Rename it.", SHOWN)
