"""The jobs with `freshness`, by a clock that only the test moves."""

from datetime import timedelta
from functools import partial
from itertools import groupby
from operator import itemgetter
from types import SimpleNamespace

import pytest

from lakeflow_cdc.apply import batch
from lakeflow_cdc.apply.cuts import writer
from lakeflow_cdc.apply.plan import pacing
from lakeflow_cdc.lake.metadata.cut_lookup import UNLISTED_TARGETS
from lakeflow_cdc.ops.status import tables
from tests.support.pipelines import started, wait_for

HOUR = 3600


@pytest.fixture
def clock(rig, monkeypatch):
    """`held` lands once an hour, and `fresh` in every batch."""
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(batch, "Pacer", partial(pacing.Pacer, clock=lambda: clock.now))
    monkeypatch.setattr(pacing, "POLL_SECONDS", 0.05)
    monkeypatch.setattr(writer, "MIN_PAUSE_SECONDS", 0)
    rig.usual, rig.rules = {"apply": {"interval": "50ms"}}, [{"match": "*.held", "freshness": "1h"}]
    for table in ("held", "fresh"):
        rig.db.fill(table, 1)
    rig.pipeline().run(once=True)
    return clock


def change_both(rig):
    rig.db.sql("BEGIN; UPDATE held SET v = v + 1; UPDATE fresh SET v = v + 1; COMMIT")


def hold_back(rig, until):
    change_both(rig)
    assert rig.catches_up(until)
    for _ in range(2):
        change_both(rig)
        assert rig.catches_up(until, "fresh")
    assert rig.differences("held") != []


def values_in_cuts(rig):
    """Of the cuts that hold both tables."""
    found, versions = set(), {}
    for _, rows in groupby(sorted(rig.cuts(), key=itemgetter("cut")), itemgetter("cut")):
        listed = {row["target"].rpartition(".")[2]: row["version"] for row in rows}
        goes_on = listed.pop(UNLISTED_TARGETS, None) or None in listed.values()
        versions = versions | listed if goes_on else listed
        if len(versions) == 2 and None not in versions.values():
            found.add(tuple(rig.landed(table, version)["v"][0].as_py() for table, version in versions.items()))
    return found


def test_held_changes_share_one_commit_and_a_cut_when_they_are_due(rig, clock, monkeypatch):
    [first], commits = rig.landed("held")["v"].to_pylist(), len(rig.versions("held"))
    monkeypatch.setattr(tables, "_USUAL_LAG", timedelta(minutes=-1))  # so that any lag is too much without `freshness`
    with rig.running() as until:
        hold_back(rig, until)
        assert (rig.status("held").held_up_by, rig.status("fresh").held_up_by is None) == (None, False)
        clock.now = HOUR
        assert rig.catches_up(until)
        until(lambda: (first + 3, first + 3) in values_in_cuts(rig))
    assert len(rig.versions("held")) == commits + 2
    assert values_in_cuts(rig) == {(value, value) for value in (first, first + 1, first + 3)}


def test_held_changes_land_although_capture_has_ended(rig, clock):
    def captured_until(condition):
        rig.pipeline().capture(once=True)
        return wait_for(condition)

    with started(rig.pipeline(), "apply"):
        hold_back(rig, captured_until)
        clock.now = HOUR
        wait_for(lambda: rig.differences() == [])


def test_once_has_a_running_apply_land_what_it_holds(rig, clock):
    with rig.running() as until:
        hold_back(rig, until)
        rig.pipeline().run(once=True)
        assert rig.differences() == []


def test_next_apply_lands_what_the_last_one_held(rig, clock):
    with rig.running() as until:
        hold_back(rig, until)
    rig.pipeline().apply(once=True)
    assert rig.differences() == []
