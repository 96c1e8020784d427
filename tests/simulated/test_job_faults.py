"""An error in one table costs only that table in capture, maintenance and `check`."""

from contextlib import suppress
from threading import Event

import pytest

from lakeflow_cdc import LakeflowError
from lakeflow_cdc.context import Context
from lakeflow_cdc.model.errors import JobError
from lakeflow_cdc.model.problems import Problem
from lakeflow_cdc.model.state import failures
from lakeflow_cdc.pipeline_file import load
from lakeflow_cdc.publish.views import Views
from tests.support.crashes import at, failing_at, of_table
from tests.support.faults import NewError, short_pauses, warnings_about  # noqa: F401

pytestmark = pytest.mark.usefixtures("short_pauses")


@pytest.fixture
def landed(rig):
    rig.db.fill("a", 3)
    rig.db.fill("b", 3)
    rig.pipeline().snapshot()
    return rig


@pytest.mark.parametrize("point", ["capture.hide", "capture.encode"])
def test_change_that_capture_cannot_send_costs_its_table_a_copy(landed, caplog, point):
    landed.db.sql("BEGIN; UPDATE a SET v = 1; UPDATE b SET v = 1; COMMIT")
    with failing_at(point, NewError("no way"), of_table("a")):
        status = landed.pipeline().run(once=True)
    assert landed.differences() == []
    assert [table.copies for table in status.tables] == [2, 1]
    [warning] = warnings_about(caplog, landed, "a")
    assert "NewError: no way" in warning
    assert [header.table.table for header in landed.headers() if header.kind == "rows"] == ["b"]


def test_error_that_is_everyones_ends_capture_and_costs_no_copy(landed):
    landed.db.sql("UPDATE a SET v = 1")
    with failing_at("capture.encode", JobError("crash")), pytest.raises(JobError):
        landed.pipeline().capture(once=True)
    assert [table.copies for table in landed.pipeline().run(once=True).tables] == [1, 1]
    assert landed.differences() == []


def test_maintenance_tries_a_failing_table_again_and_goes_on_with_the_others(landed):
    with (
        failing_at("maintain.compact", NewError("no way"), of_table("a")) as tries,
        at("maintain.expire", lambda **_: None, of_table("b")),
        pytest.raises(LakeflowError, match=rf"{landed.db.name}\.a: NewError: no way"),
    ):
        landed.pipeline().maintain()
    assert len(tries) == failures.MAX_ERRORS
    with at("maintain.expire", lambda **_: None, of_table("a")):
        landed.pipeline().maintain()


def test_table_whose_maintenance_kills_the_job_is_left_out(landed):
    for _ in range(failures.MAX_DEATHS):
        with failing_at("maintain.compact", SystemExit(), of_table("a")), pytest.raises(SystemExit):
            landed.pipeline().maintain()
    with (
        at("maintain.compact", lambda **_: None) as reached,
        pytest.raises(LakeflowError, match=rf"{landed.db.name}\.a: The job died"),
    ):
        landed.pipeline().maintain()
    assert [facts["table"].table for facts in reached] == ["b"]


@pytest.mark.parametrize("point", ["check.table", "check.target"])
def test_check_names_a_table_that_it_cannot_look_at_and_looks_at_the_others(landed, point):
    with failing_at(point, FileNotFoundError("no such folder"), of_table("a")):
        found = landed.pipeline().check()
    [problem] = (problem for problem in found.problems if problem.severity != "warning")
    assert problem.severity == "table"
    assert problem.cause == f"{landed.db.name}.a: It cannot be looked at: FileNotFoundError: no such folder."
    assert [route.table for route in found.routes] == [f"{landed.db.name}.b"]


def test_check_names_the_table_whose_folder_may_not_be_written(landed, monkeypatch):
    closed = Problem("table", "This user may not write in a.", "Allow it.")
    monkeypatch.setattr(
        type(landed.target("a")), "write_problems", lambda table: [closed] * table.display_name.endswith("a")
    )
    found = landed.pipeline().check()
    assert not found.ok
    assert [problem.cause for problem in found.problems if problem.severity == "table"] == [
        f"{landed.db.name}.a: {closed.cause}"
    ]


def refreshed_views(rig):
    """With no table landed, so a view that does not fail awaits its first cut."""
    config = load(rig.settings(views=[{"target": f"v.{name}", "sql": "SELECT * FROM d.t"} for name in "ab"]))
    views = Views(Context(config, rig.lake, rig.control))
    views.refresh_due(Event(), all_views=True)
    return {name.table: row for name, row in views.rows.items()}


def test_view_that_fails_is_tried_again_and_stops_no_other(rig, caplog):
    with failing_at("views.refresh", NewError("no way"), of_table("a")) as tries:
        rows = refreshed_views(rig)
    assert len(tries) == failures.MAX_ERRORS
    assert rows["a"].state == "stopped"
    assert "no way" in rows["a"].reason
    assert rows["b"].reason == "No table has landed yet."
    assert caplog.text.count("The view v.a is stopped") == 1
    assert refreshed_views(rig)["a"].state == "copying"


def test_view_that_kills_the_job_is_left_out(rig):
    with failing_at("views.refresh", SystemExit(), of_table("a")):
        for _ in range(failures.MAX_DEATHS):
            with pytest.raises(SystemExit):
                refreshed_views(rig)
        rows = refreshed_views(rig)
    assert rows["a"].state == "stopped"
    assert "The job died" in rows["a"].reason
    assert rows["b"].reason == "No table has landed yet."


@pytest.mark.parametrize("point", ["capture.rows", "capture.hide", "capture.encode"])
def test_change_that_kills_capture_is_left_out_and_its_table_copied_again(landed, caplog, point):
    landed.db.sql("BEGIN; UPDATE a SET v = 1; UPDATE b SET v = 1; COMMIT")
    with failing_at(point, SystemExit(), of_table("a")) as deaths:
        for _ in range(failures.MAX_DEATHS + 2):  # it may first get past what lies before that transaction
            with suppress(SystemExit):
                landed.pipeline().capture(once=True)
        assert len(deaths) in (failures.MAX_DEATHS, failures.MAX_DEATHS + 1)
        status = landed.pipeline().run(once=True)
    assert [table.copies for table in status.tables] == [2, 1]
    [warning] = warnings_about(caplog, landed, "a")
    assert "Capture died" in warning

    landed.db.sql("UPDATE a SET v = 2")
    assert [table.copies for table in landed.pipeline().run(once=True).tables] == [2, 1]
    assert landed.differences() == []


def test_kills_while_capture_works_on_no_table_cost_no_copy(landed):
    landed.db.sql("UPDATE a SET v = 1")
    with failing_at("capture.commit", SystemExit()):
        for _ in range(failures.MAX_DEATHS + 2):
            with pytest.raises(SystemExit):
                landed.pipeline().capture(once=True)
    assert [table.copies for table in landed.pipeline().run(once=True).tables] == [1, 1]
    assert landed.differences() == []
