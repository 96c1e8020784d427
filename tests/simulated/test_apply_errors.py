"""An error or a death while apply works on one table costs only that table."""

import logging
from datetime import timedelta
from functools import partial
from itertools import count

import pytest
from py4j.protocol import Py4JNetworkError

from lakeflow_cdc import LakeflowError
from lakeflow_cdc.apply.schedule import retries
from lakeflow_cdc.model.errors import TransientError
from lakeflow_cdc.model.state import failures
from lakeflow_cdc.telemetry.failpoints import armed
from tests.support.crashes import failing_at, of_table

UNKNOWN = RuntimeError("nobody knows this error")


class Death(BaseException):
    """The job records nothing more, as if its process had ended."""


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(failures, "RETRY_SECONDS", (0, 0))
    monkeypatch.setattr(failures, "SURVIVAL_SECONDS", 0)


@pytest.fixture
def live(rig):
    for table in "ab":
        rig.db.fill(table, 3)
    rig.pipeline().run(once=True)
    return rig


def change(rig, value=1):
    rig.db.sql(f"UPDATE a SET v = {value}; UPDATE b SET v = {value}")
    rig.pipeline().capture(once=True)


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def with_table(name):
    return lambda tables, **_: any(route.target.table == name for route in tables)


def die(**_):
    raise Death


def die_at(calls, last):
    if next(calls) == last:
        die()


def die_beside(rig, table):
    """Returns the tables of the round in which the job died."""
    with failing_at("apply.record", Death(), with_table(table)) as reached, pytest.raises(Death):
        rig.pipeline().apply(once=True)
    return sorted(route.target.table for route in reached[0]["tables"])


STAGES = [
    (point, kind)
    for point in ("apply.plan", "apply.intent", "apply.write", "lake.commit", "lake.committed", "apply.written")
    for kind in ("merge", "alter", "swap")
    if (point, kind) != ("lake.committed", "alter")  # which has nothing to commit the second time
]


@pytest.mark.parametrize(("point", "kind"), STAGES)
def test_unknown_error_at_any_stage_stops_only_its_table_until_it_has_passed(live, caplog, point, kind):
    if kind == "alter":
        live.db.sql("ALTER TABLE a ADD w INT DEFAULT 7")
    if kind == "swap":
        live.pipeline().resnapshot(f"{live.db.name}.a")
        live.pipeline().snapshot()
    live.db.sql("UPDATE b SET v = 1" + "; UPDATE a SET v = 1" * (kind == "merge"))
    live.pipeline().capture(once=True)
    caplog.clear()
    with failing_at(point, UNKNOWN, of_table("a")) as attempts:
        (stopped,) = live.pipeline().apply(once=True).stopped
    assert len(attempts) == failures.MAX_ERRORS
    assert stopped.table == f"{live.db.name}.a"
    assert "RuntimeError: nobody knows this error." in stopped.reason
    assert warnings(caplog) == [f"{stopped.table} is stopped. {stopped.reason}"]
    assert live.differences("b") == []

    change(live, 2)
    live.pipeline().apply(once=True)
    assert live.differences() == []
    assert live.status("a").copies == 1 + (kind == "swap")


@pytest.mark.parametrize("point", ["apply.write", "lake.committed"])
def test_error_that_passes_stops_nothing(live, caplog, point):
    live.db.sql("ALTER TABLE a ADD w INT DEFAULT 7")
    change(live)
    with failing_at(point, UNKNOWN, of_table("a"), times=failures.MAX_ERRORS - 1):
        live.pipeline().apply(once=True)
    assert live.differences() == []
    assert warnings(caplog) == []


@pytest.mark.parametrize("point", ["apply.look", "apply.drop_staging"])
def test_error_beside_a_tables_steps_stops_nothing(live, caplog, point):
    live.pipeline().resnapshot(f"{live.db.name}.a")
    live.pipeline().run(once=True)
    change(live)
    with failing_at(point, UNKNOWN, of_table("a")):
        live.pipeline().apply(once=True)
    assert live.differences() == []
    assert f"{live.db.name}.a failed, and will be tried again: RuntimeError" in caplog.text


def test_one_shards_error_stops_no_other(rig):
    for table in "ab":
        rig.db.fill(table, 3)
    rig.rules = [{"match": "*.[ab]", "target": f"{rig.db.name}.both"}]
    rig.pipeline().run(once=True)
    change(rig)
    with failing_at("apply.write", UNKNOWN, of_table("a")):
        assert [table.state for table in rig.pipeline().apply(once=True).tables] == ["stopped", "live"]
    assert rig.rows("both", "v") == [(0,)] * 3 + [(1,)] * 3
    rig.pipeline().apply(once=True)
    assert rig.rows("both", "v") == [(1,)] * 6


def test_denied_write_goes_on_by_itself_and_the_others_commit_meanwhile(live, caplog, monkeypatch):
    monkeypatch.setattr(failures, "STOPPED_RETRY_SECONDS", (0.05, 0.05))
    with live.running(apply={"interval": "10ms"}) as until:
        with failing_at("lake.commit", PermissionError(13, "Permission denied"), of_table("a")) as attempts:
            live.db.sql("UPDATE a SET v = 1")
            until(lambda: len(attempts) > failures.MAX_ERRORS)
            assert "Give the pipeline's user the right" in live.status("a").reason
            live.db.sql("UPDATE b SET v = 1")
            assert live.catches_up(until, "b")
        assert live.catches_up(until)
    assert len(warnings(caplog)) == 1


def test_stopped_table_waits_for_its_time_or_for_resume(live):
    with live.running(apply={"interval": "10ms"}) as until:
        with failing_at("apply.write", UNKNOWN, of_table("a")) as attempts:
            live.db.sql("UPDATE a SET v = 1")
            until(lambda: live.status("a").state == "stopped")
            live.db.sql("UPDATE b SET v = 1")
            assert live.catches_up(until, "b")
        assert len(attempts) == failures.MAX_ERRORS
        assert live.pipeline().resume(f"{live.db.name}.a").stopped == ()
        assert live.catches_up(until)


def test_error_of_every_table_stops_none_for_good(live):
    change(live)
    with failing_at("lake.commit", UNKNOWN, of_table("a", "b")):
        assert len(live.pipeline().apply(once=True).stopped) == 2
    live.pipeline().apply(once=True)
    assert live.differences() == []


def test_outage_of_the_source_or_kafka_counts_against_no_table(live, caplog, monkeypatch):
    monkeypatch.setattr(failures, "MAX_ERRORS", 1)
    change(live)
    with failing_at("apply.write", TransientError("Kafka is away"), of_table("a"), times=1):
        live.pipeline().apply(once=True)
    assert live.differences() == []
    assert ["Apply failed, and keeps trying" in warning for warning in warnings(caplog)] == [True]


def test_row_that_reads_like_an_outage_holds_up_no_other_table(live, caplog, monkeypatch):
    monkeypatch.setattr(failures, "RETRYABLE_TIMEOUT_SECONDS", 0)
    change(live)
    with failing_at("apply.write", ValueError("cannot take 'Connection refused'"), of_table("a")):
        assert [table.state for table in live.pipeline().apply(once=True).tables] == ["stopped", "live"]
    assert "keeps trying" not in caplog.text


def test_table_that_kills_the_job_is_tried_alone_and_then_waits_for_resume(live, caplog):
    change(live)
    rounds = [die_beside(live, "a") for _ in range(failures.MAX_DEATHS)]
    assert rounds == [["a", "b"], ["a", "b"], ["a"], ["a"], ["a"]]
    for value in (2, 3):
        change(live, value)
        (stopped,) = live.pipeline().apply(once=True).stopped
        assert live.differences("b") == []
    assert "The job died 5 times in a row" in stopped.reason
    assert warnings(caplog) == [f"{live.db.name}.a is stopped. {stopped.reason}"]
    live.pipeline().resume(stopped.table)
    live.pipeline().apply(once=True)
    assert live.differences() == []


def test_kills_from_outside_stop_no_table(live, monkeypatch):
    """Each comes before the job has lived for long: in a step if one begins at once, and else while it waits."""
    monkeypatch.setattr(failures, "SURVIVAL_SECONDS", timedelta(hours=1).total_seconds())
    for value in range(1, 2 * failures.MAX_DEATHS + 1):
        change(live, value)
        with armed("apply.record", die), armed("apply.batch", partial(die_at, count(1), 2)), pytest.raises(Death):
            live.pipeline(apply={"interval": "10ms"}).run()
        assert live.pipeline().status().stopped == ()
    monkeypatch.setattr(failures, "SURVIVAL_SECONDS", 0)
    live.pipeline().run(once=True)
    assert live.differences() == []


def test_deaths_between_which_a_table_gets_on_do_not_add_up(live):
    for value in range(1, failures.MAX_DEATHS + 2):
        change(live, value)
        die_beside(live, "a")
        live.pipeline().apply(once=True)
    assert live.differences() == []


@pytest.fixture
def backlog(live, monkeypatch):
    """Eight transactions of `a` that one step would take."""
    monkeypatch.setattr(retries, "LARGE_BYTES", 0)
    for value in range(1, 9):
        change(live, value)
    return live


def values_after(rig, version):
    return [rig.landed("a", later)["v"][0].as_py() for later in rig.versions("a") if later > version]


def test_step_that_ran_out_of_memory_before_its_commit_is_taken_in_parts(backlog):
    before = backlog.versions("a")[-1]
    with failing_at("apply.write", MemoryError(), of_table("a"), times=1):
        backlog.pipeline().apply(once=True)
    values = values_after(backlog, before)
    assert len(values) >= 4
    assert values == sorted(values)
    assert backlog.differences() == []


def test_step_that_took_spark_down_twice_is_taken_in_parts(backlog):
    before = backlog.versions("a")[-1]
    for _ in range(failures.DEATHS_BEFORE_ALONE):
        with failing_at("apply.write", Py4JNetworkError("no answer"), of_table("a")), pytest.raises(LakeflowError):
            backlog.pipeline().apply(once=True)
    backlog.pipeline().apply(once=True)
    assert len(values_after(backlog, before)) >= 4
    assert backlog.differences() == []


def test_step_that_ran_out_of_memory_after_its_commit_is_repeated_whole(backlog):
    before = backlog.versions("a")[-1]
    with failing_at("apply.written", MemoryError(), of_table("a"), times=1):
        backlog.pipeline().apply(once=True)
    assert set(values_after(backlog, before)) == {8}
    assert backlog.differences() == []
