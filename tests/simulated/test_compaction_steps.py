"""When apply and maintenance compact, and what they leave alone."""

from dataclasses import replace
from functools import partial
from itertools import count
from threading import Event

import pytest

from lakeflow_cdc.apply.maintenance import compaction
from lakeflow_cdc.apply.schedule import retries
from lakeflow_cdc.lake.compaction.plan import STEADY
from lakeflow_cdc.maintain.tables import TableMaintenance
from lakeflow_cdc.model.state import failures
from lakeflow_cdc.telemetry.failpoints import armed
from tests.support.crashes import at, crash_at, failing_at, of_table
from tests.support.faults import warnings_about

_values = count(1)


class Death(BaseException):
    """The job records nothing more, as if its process had ended."""


@pytest.fixture(autouse=True)
def _look_after_each_merge(monkeypatch):
    monkeypatch.setattr(compaction, "MERGES", 0.25)  # the tables here are on Spark's path


def change(rig, until, *tables):
    for table in tables:
        rig.db.sql(f"UPDATE {table} SET v = {next(_values)}")
    assert rig.catches_up(until, *tables)


def compactions(rig, table):
    return sum(version.operation == "compact" for version in rig.target(table).history)


def landed(rig, *tables):
    for table in tables:
        rig.db.fill(table, 3)
    rig.pipeline().run(once=True)


def test_apply_compacts_the_table_that_changes_and_does_not_look_at_another(rig):
    landed(rig, "busy", "idle")
    with at("apply.compact", lambda **_: None) as looks, rig.running() as until:
        for _ in range(STEADY.min_files_to_fold):
            change(rig, until, "busy")
        until(lambda: compactions(rig, "busy"))
        change(rig, until, "busy")
    assert {look["table"].table for look in looks} == {"busy"}
    assert [table.copies for table in rig.pipeline().run(once=True).tables] == [1, 1]


def test_apply_does_not_compact_without_maintenance(rig):
    landed(rig, "t")
    looks = []
    with armed("apply.compact", lambda **facts: looks.append(facts)), rig.running(maintain={"every": "never"}) as until:
        for _ in range(3):
            change(rig, until, "t")
    assert looks == []


def test_slow_compaction_keeps_its_own_table_waiting_and_no_other(rig, monkeypatch):
    monkeypatch.setattr(compaction, "WAIT_SECONDS", 0)
    landed(rig, "slow", "other")
    may_go_on = Event()
    with at("apply.compact", lambda **_: may_go_on.wait(60), of_table("slow")) as looks, rig.running() as until:
        try:
            change(rig, until, "slow")
            until(lambda: looks)
            rig.db.sql("UPDATE slow SET v = -1")
            change(rig, until, "other")
            assert (-1,) not in rig.rows("slow", "v")
        finally:
            may_go_on.set()
        assert rig.catches_up(until)


def test_failing_compaction_is_tried_three_times_and_then_rests_while_its_table_goes_on(rig, caplog, monkeypatch):
    monkeypatch.setattr(failures, "RETRY_SECONDS", (0, 0))
    monkeypatch.setattr(failures, "STOPPED_RETRY_SECONDS", (1000, 1000))
    landed(rig, "t")
    with failing_at("apply.compact", ZeroDivisionError()) as looks, rig.running() as until:
        for _ in range(failures.MAX_ERRORS + 2):
            change(rig, until, "t")
    assert (len(looks), rig.status("t").state) == (failures.MAX_ERRORS, "live")
    [warning] = warnings_about(caplog, rig, "t")
    assert warning.startswith(f"The compaction of {rig.db.name}.t is stopped. It keeps failing: ZeroDivisionError")


def test_compaction_that_kills_apply_is_left_out_and_the_tables_go_on(rig, caplog, monkeypatch):
    monkeypatch.setattr(failures, "SURVIVAL_SECONDS", 0)
    monkeypatch.setattr(compaction, "STEADY", replace(STEADY, min_files_to_fold=2))
    landed(rig, "killer", "other")
    for _ in range(failures.MAX_DEATHS):
        rig.db.sql(f"UPDATE killer SET v = {next(_values)}; UPDATE other SET v = {next(_values)}")
        with failing_at("compaction.rewrite", Death(), of_table("killer")), pytest.raises(Death):
            rig.pipeline().run()
    before = compactions(rig, "other")
    with at("apply.compact", lambda **_: None) as looks, rig.running() as until:
        change(rig, until, "killer", "other")
        until(lambda: compactions(rig, "other") > before)
    assert {look["table"].table for look in looks} == {"other"}
    [warning] = warnings_about(caplog, rig, "killer")
    assert warning.startswith(f"The compaction of {rig.db.name}.killer is stopped. The job died 5 times in a row")
    assert rig.differences() == []


def test_death_in_the_job_that_small_tables_share_has_the_next_pass_take_them_one_by_one(rig, monkeypatch):
    def die(*_):
        raise Death

    landed(rig, "t")
    monkeypatch.setattr(TableMaintenance, "compact_small_pieces", die)
    with pytest.raises(Death):
        rig.pipeline().maintain()
    with at("maintain.expire", lambda **_: None):
        rig.pipeline().maintain()


def test_maintenance_leaves_the_version_that_lets_a_step_be_split(rig, monkeypatch):
    monkeypatch.setattr(retries, "LARGE_BYTES", 0)
    monkeypatch.setattr(failures, "RETRY_SECONDS", (0, 0))
    landed(rig, "t")
    for _ in range(2):
        rig.db.sql(f"UPDATE t SET v = {next(_values)}")
        rig.pipeline().run(once=True)
    rig.db.sql("UPDATE t SET v = -1")
    with failing_at("apply.write", MemoryError()):
        rig.pipeline().run(once=True)
    rig.pipeline().maintain()
    assert compactions(rig, "t") == 0
    rig.pipeline().run(once=True)
    rig.pipeline().maintain()
    assert compactions(rig, "t") == 1


def test_pass_sees_a_step_that_apply_has_left_unfinished_since_the_pass_began(rig):
    def leave_a_step(**_):
        with crash_at("apply.written"):
            rig.pipeline().apply(once=True)

    rig.rules = [{"match": "*.past", "mode": "history"}]
    landed(rig, "first", "past")
    rig.db.sql("UPDATE past SET v = 1")
    rig.pipeline().capture(once=True)
    with at("maintain.visit", leave_a_step, of_table("past")), at("maintain.expire", lambda **_: None) as expired:
        rig.pipeline().maintain()
    assert [facts["table"].table for facts in expired] == ["first"]


def test_round_passes_over_a_table_that_has_not_changed_and_expires_none_twice(rig):
    landed(rig, "busy", "idle")
    with (
        at("maintain.compact", lambda **_: None) as reached,
        at("maintain.expire", lambda **_: None) as expired,
        rig.running(maintain={"every": "100ms"}) as until,
    ):

        def rounds(table):
            return sum(facts["table"].table == table for facts in reached)

        def has_more_rounds(than):
            return rounds("busy") > than

        until(lambda: len(expired) == 2)
        for _ in range(2):
            before = rounds("busy")
            change(rig, until, "busy")
            until(partial(has_more_rounds, before))
    assert (rounds("idle"), len(expired)) == (1, 2)


def test_versions_stay_while_a_step_must_read_one_again(rig):
    rig.rules = [{"match": "*.past", "mode": "history"}]
    landed(rig, "past", "other")
    rig.db.sql("UPDATE past SET v = 1")
    rig.pipeline().capture(once=True)
    with crash_at("apply.written"):
        rig.pipeline().apply(once=True)
    with at("maintain.expire", lambda **_: None) as reached:
        rig.pipeline().maintain()
    assert [facts["table"].table for facts in reached] == ["other"]
    rig.pipeline().apply(once=True)
    with at("maintain.expire", lambda **_: None, of_table("past")):
        rig.pipeline().maintain()
