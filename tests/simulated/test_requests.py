"""Requests that apply carries out for a command."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from lakeflow_cdc import ConfigError, LakeflowError, api
from lakeflow_cdc.apply.requests.protocol import Request
from lakeflow_cdc.apply.requests.runner import MAX_CRASHES
from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.context import Context
from lakeflow_cdc.model.errors import JobError
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.ops.requests import ask_apply
from lakeflow_cdc.pipeline_file import load
from tests.support.crashes import at, crash_at, failing_at
from tests.support.pipelines import started, wait_for
from tests.support.traces import files_with


@dataclass(frozen=True)
class Touch(Request[str]):
    """Commits to the target without changing a value, and answers with the name of the thread that did so."""

    kind, result_type = "touch", str

    target: TableName
    note: str = "Zebedee"

    def carry_out(self, apply):
        control = apply.context.control
        with apply.holding([self.target]):
            states = (state for route, state in control.route_states().items() if route.target == self.target)
            control.requests.record((state.copy, "repair") for state in states)
            with apply.writing(self.target):
                apply.context.lake.table(self.target).update({"v": "v"}, "TRUE")
        return threading.current_thread().name


@pytest.fixture
def touch(rig, monkeypatch):
    monkeypatch.setattr(api, "request_kinds", lambda: {"touch": Touch})
    rig.db.fill("t", 3)
    rig.db.fill("other", 3)
    return lambda: ask_apply(
        Context.open(load(rig.settings()), lambda: rig.spark), {}, Touch(TableName(rig.db.name, "t"))
    )


def last_cut_version(rig, table):
    rows = [row for row in rig.cuts() if row["target"] == f"{rig.db.name}.{table}" and row["version"] is not None]
    return max(rows, key=lambda row: row["cut"])["version"]


def left_in_the_state(rig):
    return rig.control.open_requests.folder.names()


@pytest.mark.parametrize("is_leased", [False, True])
def test_other_table_goes_on_landing_while_one_is_held(rig, touch, monkeypatch, is_leased):
    if is_leased:  # and the command shares no file lock with apply

        def local_folder(_):
            return rig.folder / ("laptop" if threading.current_thread() is threading.main_thread() else "server")

        monkeypatch.setattr(PipelineConfig, "state_is_on_a_disk", False)
        monkeypatch.setattr(PipelineConfig, "local_folder", property(local_folder))
    seen = []

    def while_held(**_):
        for value in (1, 2):
            rig.db.sql(f"UPDATE t SET v = {value}; UPDATE other SET v = {value}")
            position = rig.db.position()
            wait_for(lambda position=position: rig.has_reached(position, "other"), 60)
        seen.extend([rig.rows("t", "v"), rig.rows("other", "v")])

    with rig.running() as until:
        assert rig.catches_up(until)
        before = rig.rows("t", "v")
        with at("request.held", while_held):
            assert touch() == "requests"
        assert seen == [before, [(2,)] * 3]
        assert rig.rows("t", "v") == [(2,)] * 3  # It has caught up before the command returns.
        assert last_cut_version(rig, "t") == rig.target("t").version()
    assert [table.copies for table in rig.pipeline().run(once=True).tables] == [1, 1]
    assert (rig.differences(), left_in_the_state(rig)) == ([], [])


def test_apply_that_gets_no_message_answers_and_outlives_a_request_that_fails(rig, touch):
    rig.pipeline().run(once=True)
    with at("apply.batch", lambda **_: None) as batches, started(rig.pipeline(), "apply") as applying:
        wait_for(lambda: batches)
        with failing_at("request.held", ConfigError("No.")), pytest.raises(ConfigError, match=r"^No\.$"):
            touch()
        with failing_at("request.held", KeyError("k")), pytest.raises(LakeflowError, match="KeyError"):
            touch()
        assert touch() == "requests"
        assert last_cut_version(rig, "t") == rig.target("t").version()
        rig.db.sql("UPDATE t SET v = 1")
        rig.pipeline().capture(once=True)
        wait_for(lambda: applying.done() or rig.rows("t", "v") == [(1,)] * 3)
    applying.result()
    assert (rig.differences(), left_in_the_state(rig)) == ([], [])


def test_command_does_the_work_itself_if_no_apply_runs(rig, touch):
    rig.pipeline().run(once=True)
    assert touch() == threading.current_thread().name
    assert last_cut_version(rig, "t") == rig.target("t").version()
    rig.db.sql("UPDATE t SET v = 1")
    rig.pipeline().capture(once=True)
    with crash_at("apply.written"):
        rig.pipeline().apply(once=True)
    with pytest.raises(LakeflowError, match=r"has not ended\. Run `apply --once`"):
        touch()
    assert [table.copies for table in rig.pipeline().run(once=True).tables] == [1, 1]
    assert (rig.differences(), left_in_the_state(rig)) == ([], [])


@pytest.mark.parametrize("point", ["request.stored", "request.held", "request.done"])
def test_next_apply_finishes_the_request_of_a_command_that_crashed(rig, touch, point):
    rig.pipeline().run(once=True)
    with crash_at(point):
        touch()
    assert files_with("Zebedee", rig.folder)
    version = rig.target("t").version()
    assert [table.copies for table in rig.pipeline().run(once=True).tables] == [1, 1]
    assert last_cut_version(rig, "t") == rig.target("t").version() == version + 1
    assert files_with("Zebedee", rig.folder) == []
    [answer] = left_in_the_state(rig)
    os.utime(f"{rig.control.open_requests.folder.location}/{answer}", (0, 0))
    rig.pipeline().apply(once=True)
    assert left_in_the_state(rig) == []


def test_command_finishes_the_request_of_an_apply_that_crashed(rig, touch):
    rig.pipeline().run(once=True)
    with at("apply.batch", lambda **_: None) as batches, started(rig.pipeline(), "apply") as applying:
        wait_for(lambda: batches)
        with failing_at("request.held", JobError("crash"), times=1):
            assert touch() == threading.current_thread().name
    with pytest.raises(LakeflowError, match="crash"):
        applying.result()
    assert [table.copies for table in rig.pipeline().run(once=True).tables] == [1, 1]


def test_apply_that_is_stopped_writes_no_more_and_leaves_the_request_to_the_command(rig, touch):
    rig.pipeline().run(once=True)
    pipeline, version = rig.pipeline(), rig.target("t").version()

    def stop_apply(**_):
        pipeline.stop()
        applying.result()

    with at("apply.batch", lambda **_: None) as batches, ThreadPoolExecutor(1) as pool:
        applying = pool.submit(pipeline.apply)
        wait_for(lambda: batches)
        with at("request.begun", stop_apply):
            assert touch() == threading.current_thread().name
    assert (rig.target("t").version(), left_in_the_state(rig)) == (version + 1, [])


def test_request_that_keeps_killing_apply_is_given_up(rig, touch):
    rig.pipeline().run(once=True)
    with crash_at("request.stored"):
        touch()
    for _ in range(MAX_CRASHES):
        with crash_at("request.begun"):
            rig.pipeline().apply(once=True)
    [request_id] = rig.control.open_requests.waiting()
    rig.pipeline().apply(once=True)
    assert "has given it up" in rig.control.open_requests.read_answer(request_id).error
    assert files_with("Zebedee", rig.folder) == []


def test_interrupt_withdraws_the_request(rig, touch):
    with failing_at("request.stored", KeyboardInterrupt()), pytest.raises(KeyboardInterrupt):
        touch()
    assert left_in_the_state(rig) == []


def test_request_that_is_withdrawn_while_it_reads_changes_nothing(rig, touch):
    rig.pipeline().run(once=True)
    version, open_requests = rig.target("t").version(), rig.control.open_requests
    with (
        at("request.begun", lambda **_: open_requests.discard(*open_requests.waiting())),
        pytest.raises(LakeflowError, match="withdrawn"),
    ):
        touch()
    assert rig.target("t").version() == version


def test_verify_does_not_succeed_if_every_table_is_paused(rig):
    rig.db.fill("t", 1)
    rig.pipeline().run(once=True)
    rig.pipeline().pause(f"{rig.db.name}.t")
    with pytest.raises(LakeflowError, match="nothing was compared"):
        rig.pipeline().verify()
