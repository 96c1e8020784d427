"""What becomes of a table whose copy has halted."""

from dataclasses import replace
from datetime import timedelta

import pytest

from lakeflow_cdc.model.names import Route, Selection, SourceTable, TableName
from lakeflow_cdc.model.rules.table_rule import TableRule
from lakeflow_cdc.model.state.copy import RecopyHistory
from lakeflow_cdc.model.state.deadline import deadline_note, deadline_of
from lakeflow_cdc.model.state.failures import Failures, Work
from lakeflow_cdc.model.state.progress import Applied, Copied, Halt, applied_to
from lakeflow_cdc.model.state.recopy_policy import MAX_RESTARTS, successor_of
from lakeflow_cdc.model.state.route_state import Pause, Requests, RouteState
from lakeflow_cdc.model.state.states import (
    AwaitingRecopy,
    CatchingUp,
    Copying,
    Dropped,
    Leaving,
    Live,
    New,
    Recopying,
    Stopped,
)
from lakeflow_cdc.ops.status.tables import retention_warning
from lakeflow_cdc.sources.mysql.config.keys import SCRATCH_TABLES
from tests.support.changes import TIME, at, copy_of

COPY, RULE, HOUR = copy_of((None, 10, 10)), TableRule(), timedelta(hours=1)
NOTHING = Requests()


def route_state(kind, copy=COPY, requests=NOTHING, resumes=0):
    applied = Applied("copy", at(20), 0, TIME, halt=Halt(kind, "Why.", TIME, resumes))
    return RouteState.of(RULE, Copied(copy), applied, requests)


@pytest.mark.parametrize(
    ("kind", "hours_ago", "state"),
    [
        ("recopy", (2, 1), "recopying"),
        ("recopy", (23, 2, 1), "stopped"),
        ("recopy", (25, 2, 1), "recopying"),
        ("replaced", (3, 2, 1), "recopying"),
    ],
)
def test_fourth_recopy_in_a_day_waits_for_a_person(kind, hours_ago, state):
    copy = replace(COPY, recopy_history=RecopyHistory(recopies=tuple(TIME - HOUR * hours for hours in hours_ago)))
    assert route_state(kind, copy).current.name == state
    asked = route_state(kind, copy, Requests(frozenset({"copy"})))
    assert (asked.needs_copy, successor_of(asked.copy, asked.halt, asked.recopy_request, "", TIME)[1].recopies) == (
        True,
        (),
    )


def test_copy_that_is_voided_again_and_again_stops_at_last():
    copy, tries = copy_of((5, 10, 10)), 0
    while (voided := RouteState.of(RULE, Copied(copy, Halt("recopy", "DDL.")), None, NOTHING)).needs_copy:
        number, recopy_history = successor_of(copy, voided.halt, voided.recopy_request, "", TIME)
        copy, tries = replace(copy, number=number, recopy_history=recopy_history), tries + 1
    assert (tries + 1, copy.number, copy.recopy_history.recopies) == (MAX_RESTARTS, 1, ())


def test_each_resume_lifts_one_stop():
    resumed = Requests(resumes={"copy": 1})
    states = [route_state("stop", COPY, *more).current.name for more in ((NOTHING,), (resumed,), (resumed, 1))]
    assert states == ["stopped", "live", "stopped"]


def test_staged_copy_shows_the_old_tables_time_and_must_pass_all_that_it_may_hold():
    staged = replace(COPY, id="new", recopy_history=RecopyHistory("Why.", ("copy",)))
    old = Applied("copy", at(20), 0, TIME, merging_to=at(30))
    assert applied_to(staged, old).replaces == at(30)
    for copy in (staged, replace(staged, chunks=())):
        found = RouteState.of(RULE, Copied(copy), old, NOTHING)
        assert (found.current, found.shown_through) == (Recopying(copy, "Why."), TIME)


@pytest.mark.parametrize(
    ("chunks", "configured", "warns"), [(5, None, False), (10, None, True), (10, 20 * HOUR, False)]
)
def test_warning_comes_as_soon_as_the_pace_shows_that_kafka_will_not_last(chunks, configured, warns):
    copy = replace(copy_of((5, 10, 10)), estimated_chunks=chunks, began_at=TIME, retention_seconds=8 * 3600)
    warning = retention_warning(copy, configured, TIME + HOUR)
    assert ("before 2025-01-01T08:00Z" in warning) if warns else warning is None


def test_scratch_table_lands_only_if_it_is_named():
    names = [TableName("d", table) for table in ("_t_gho", "__t_new", "_t_20250101_del", "t_new", "_new", "_mine_old")]
    selection = Selection(("d.*", "d._mine_old"), scratch=SCRATCH_TABLES)
    assert [name.table for name in names if name in selection] == ["t_new", "_new", "_mine_old"]


UNFINISHED, BEHIND, CAUGHT_UP = copy_of((5, 10, 10)), Applied("copy", at(5), 0), Applied("copy", at(20), 0, TIME)


@pytest.mark.parametrize(
    ("copied", "applied", "state"),
    [
        (Copied(None), None, New()),
        (Copied(None, refused="Why."), None, Stopped("refused", "Why.")),
        (Copied(UNFINISHED), None, Copying(UNFINISHED)),
        (Copied(COPY), BEHIND, CatchingUp(COPY, BEHIND)),
        (Copied(COPY), CAUGHT_UP, Live(COPY, CAUGHT_UP)),
        (Copied(COPY), replace(CAUGHT_UP, halt=Halt("recopy", "Why.")), AwaitingRecopy("Why.")),
        (Copied(COPY), replace(CAUGHT_UP, halt=Halt("stop", "Why.")), Stopped("error", "Why.")),
        (Copied(COPY), replace(CAUGHT_UP, held_back="Why."), Stopped("held_back", "Why.")),
        (Copied(COPY), replace(CAUGHT_UP, halt=Halt("dropped", "Why.")), Dropped()),
        (Copied(COPY, Halt("remove", "Why.")), CAUGHT_UP, Leaving("Why.")),
        (Copied(COPY, Halt("remove", "Why.")), replace(CAUGHT_UP, halt=Halt("removed", "Why.")), Dropped()),
    ],
)
def test_control_tables_give_the_state(copied, applied, state):
    assert RouteState.of(RULE, copied, applied, NOTHING).current == state


def paused(applied, copy=COPY):
    return RouteState.of(RULE, Copied(copy), applied, Requests(pauses={"pause": Pause("pause", copy.route, TIME)}))


def test_pause_lets_a_begun_step_end_unless_that_fails():
    begun = paused(replace(CAUGHT_UP, merging_to=at(30)))
    failing = replace(begun, failures=Failures(Work("It"), TIME, errors=1))
    assert [state.is_active for state in (paused(CAUGHT_UP), begun, failing)] == [False, True, False]
    assert begun.current.name == failing.current.name == "paused"


def test_child_is_paused_for_as_long_as_the_pause_that_it_waits_for():
    parent = Route(SourceTable("main", TableName("shop", "parent")), TableName("shop", "parent"))
    waiting, requests = replace(CAUGHT_UP, waits_for="pause"), Requests(pauses={"pause": Pause("pause", parent, TIME)})
    assert "through shop.parent" in RouteState.of(RULE, Copied(COPY), waiting, requests).current.reason
    assert RouteState.of(RULE, Copied(COPY), waiting, NOTHING).current.name == "live"


def test_deadline_follows_the_first_change_that_a_waiting_route_needs():
    copy = replace(COPY, began_at=TIME - HOUR, retention_seconds=7200)
    assert deadline_of(paused(CAUGHT_UP, copy), None) == TIME + 2 * HOUR
    assert deadline_of(paused(CAUGHT_UP, copy), 5 * HOUR) == TIME + 5 * HOUR
    assert deadline_of(paused(None, copy), None) == TIME + HOUR
    assert deadline_of(paused(CAUGHT_UP), None) is None
    assert deadline_of(RouteState.of(RULE, Copied(copy), CAUGHT_UP, NOTHING), HOUR) is None


@pytest.mark.parametrize(
    ("hours", "words"),
    [(72, "another 3.0 days"), (3, "another 3.0 hours"), (1, "another 60.0 minutes"), (-1, "ran out")],
)
def test_deadline_is_put_into_words(hours, words):
    assert words in deadline_note(TIME + hours * HOUR, TIME)
