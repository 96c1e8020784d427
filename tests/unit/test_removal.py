"""A route's rows leave its target: the snapshot job asks, apply answers, and the snapshot job forgets the route."""

from dataclasses import replace

import pytest

from lakeflow_cdc.apply.plan.grouping import groups_of
from lakeflow_cdc.apply.plan.removals import removals
from lakeflow_cdc.apply.steps import Step, Swap
from lakeflow_cdc.apply.write.removal import failure
from lakeflow_cdc.model.rules.table_rule import TableRule
from lakeflow_cdc.model.state.progress import Applied, Copied, Halt
from lakeflow_cdc.model.state.route_queries import contents
from lakeflow_cdc.model.state.route_state import Requests, RouteState
from lakeflow_cdc.model.state.states import Dropped, Leaving
from tests.support.changes import ROUTE, TIME, at, copy_of

FINISHED = copy_of((None, 10, 10))
STOPPED = Applied("copy", at(20), 0, TIME, halt=Halt("stop", "Why.", TIME))
NOTHING = Requests()


def route_states(copy, recorded, requests=NOTHING):
    return {ROUTE: RouteState.of(TableRule(), Copied(copy, Halt("remove", "Gone.", TIME)), recorded, requests)}


@pytest.mark.parametrize(
    ("copy", "recorded"),
    [(FINISHED, STOPPED), (FINISHED, None), (replace(FINISHED, chunks=()), replace(STOPPED, copy_id="earlier"))],
)
def test_route_waits_for_apply_and_then_for_the_snapshot_job(copy, recorded):
    asked = route_states(copy, recorded, Requests(frozenset(["copy"])))
    [step] = removals(asked)
    done = route_states(copy, step.after)
    assert [
        (route_states[ROUTE].needs_copy, route_states[ROUTE].awaits_snapshot) for route_states in (asked, done)
    ] == [
        (False, False),
        (False, True),
    ]
    assert (asked[ROUTE].current, asked[ROUTE].is_active, removals(done)) == (Leaving("Gone."), False, [])
    assert contents(asked) != contents(done)


def test_removal_that_fails_stops_the_route_until_it_is_resumed():
    failed = replace(STOPPED, halt=failure("No."))
    stopped = route_states(FINISHED, failed)
    assert (stopped[ROUTE].current.name, isinstance(stopped[ROUTE].current, Dropped), removals(stopped)) == (
        "stopped",
        False,
        [],
    )
    assert len(removals(route_states(FINISHED, failed, Requests(resumes={"copy": 1})))) == 1


def test_old_rows_leave_before_a_copy_goes_in():
    [removal] = removals(route_states(FINISHED, None))
    assert groups_of([Step(FINISHED, STOPPED, STOPPED, Swap()), removal], (), ()) == [[removal]]
