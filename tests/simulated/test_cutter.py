"""Which version of which target each cut gets, given where the tables stand when a batch begins and ends."""

from dataclasses import replace
from datetime import timedelta
from itertools import groupby

import pytest

from lakeflow_cdc.apply.cuts import target_versions
from lakeflow_cdc.apply.cuts.cutter import Cutter
from lakeflow_cdc.apply.cuts.target_versions import TargetVersions
from lakeflow_cdc.context import Context
from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.model.names import Route, SourceTable, TableName
from lakeflow_cdc.model.rules.table_rule import TableRule
from lakeflow_cdc.model.schema.layout import Layout
from lakeflow_cdc.model.state.progress import Applied, Halt
from lakeflow_cdc.model.state.route_state import RouteState
from lakeflow_cdc.pipeline_file import load
from lakeflow_cdc.telemetry.failpoints import armed
from tests.support.changes import SCHEMA, TIME, at, copy_of


class Tables:
    """`a` and `b`, which are live at 1 in their version 0."""

    def __init__(self, rig):
        self.rig, self.route_states = rig, {}
        self.cutter = Cutter(Context(load(rig.settings()), rig.lake, rig.control))
        for name in "ab":
            self.add(name)

    def add(self, name):
        self.rig.target(name).create(SCHEMA, name, Layout())
        copy = replace(copy_of((None, 1, 1)), route=self.route(name), id=name)
        self.route_states[copy.route] = RouteState(TableRule(), copy, Applied(name, at(1), 0, TIME))

    def route(self, name):
        table = TableName(self.rig.db.name, name)
        return Route(SourceTable("main", table), table)

    def set(self, name, **changed):
        route_state = self.route_states[self.route(name)]
        self.route_states[self.route(name)] = replace(route_state, applied=replace(route_state.applied, **changed))

    def merge(self, name, end):
        self.rig.target(name).delete()  # any commit will do
        self.set(name, position=at(end), changed=at(end), merging_to=None)

    def open(self, end, paced=""):
        self.cutter.open(self.route_states, {"main": (at(end), TIME)}, [self.route(name) for name in paced])

    def close(self, idle=""):
        awake = {route: state for route, state in self.route_states.items() if route.target.table not in idle}
        return self.cutter.close(awake, True, {str(self.route(name).target) for name in idle})

    def limits(self):
        return {route.target.table: limit.minor for route, limit in self.cutter.limits(self.route_states).items()}

    def cuts(self):
        """The position of each, with the versions of its targets."""
        rows = sorted(self.rig.cuts(), key=lambda row: row["cut"])
        return [
            (Position.of_sortable(position).minor, {row["target"][-1]: row["version"] for row in cut_rows})
            for (_, position), cut_rows in groupby(rows, lambda row: (row["cut"], row["position"]))
        ]


@pytest.fixture
def tables(rig):
    return Tables(rig)


def test_tables_that_keep_up_share_a_cut_and_a_batch_with_no_change_adds_none(tables):
    tables.open(2)
    tables.merge("a", 2)
    tables.set("b", position=at(2))
    tables.close()
    tables.open(3)
    for name in "ab":
        tables.set(name, position=at(3))
    tables.close()
    assert tables.cuts() == [(2, {"a": 1, "b": 0})]


def test_slow_table_must_stop_at_the_cut_that_it_missed_and_joins_it_there(tables):
    tables.open(2)
    tables.merge("a", 2)
    tables.close()
    assert tables.cuts() == [(2, {"a": 1})]
    tables.open(3)
    assert tables.limits() == {"b": 2}
    tables.merge("b", 2)
    assert tables.limits() == {}
    for name in "ab":
        tables.merge(name, 3)
    tables.close()
    assert tables.cuts() == [(2, {"a": 1, "b": 1}), (3, {"a": 2, "b": 2})]


def test_table_with_a_step_that_may_have_been_committed_is_in_no_cut(tables):
    tables.set("b", merging_to=at(2))
    tables.open(1)
    tables.close()
    assert tables.cuts() == [(1, {"a": 0})]


def test_cut_lies_where_the_furthest_table_is_if_that_is_past_the_batch(tables):
    tables.merge("a", 5)
    tables.open(2)
    tables.merge("b", 2)
    tables.close()
    assert tables.cuts() == [(5, {"a": 1})]


def test_stopped_table_is_in_no_cut_and_holds_none_open(tables):
    route = tables.route("b")
    tables.route_states[route] = replace(tables.route_states[route], halt=Halt("stop", "It failed."))
    for end in (2, 3):
        tables.open(end)
        assert tables.limits() == {}
        tables.merge("a", end)
        tables.close()
    assert tables.cuts() == [(2, {"a": 1}), (3, {"a": 2})]


def test_table_that_is_gone_from_the_lake_is_in_no_cut(tables):
    tables.rig.target("b").drop()
    tables.open(1)
    tables.close()
    assert tables.cuts() == [(1, {"a": 0})]


def test_table_that_is_paused_is_not_waited_for_and_joins_the_cut_of_its_release(tables):
    tables.open(2, paced="b")
    tables.merge("a", 2)
    tables.close()
    tables.open(3)
    assert tables.limits() == {}
    for name in "ab":
        tables.merge(name, 3)
    tables.close()
    assert tables.cuts() == [(2, {"a": 1}), (3, {"a": 2, "b": 1})]


def test_batch_in_which_all_changes_are_paused_adds_no_cut(tables):
    tables.open(1)
    tables.close()
    tables.open(2, paced="b")
    tables.set("a", position=at(2))
    tables.close()
    assert tables.cuts() == [(1, {"a": 0, "b": 0})]


def test_cut_after_that_of_a_command_is_full_so_that_it_inherits_no_target(tables):
    tables.add("c")
    tables.open(1)
    tables.close()
    command = Cutter(Context(load(tables.rig.settings()), tables.rig.lake, tables.rig.control))
    command.open(tables.route_states, {})
    command.close(tables.route_states, at_once=True)
    tables.open(2, paced="b")
    tables.merge("a", 2)
    tables.set("c", position=at(2))
    tables.cutter.close(tables.route_states, at_once=False)
    tables.open(2, paced="b")
    tables.close()
    assert tables.cuts()[2:] == [(2, {"a": 1, "c": 0})]


def test_full_cut_lists_the_idle_targets_at_its_own_position(tables):
    tables.open(1)
    assert {target.table for target in tables.close()} == {"a", "b"}
    tables.open(2)
    tables.merge("a", 2)
    tables.close(idle="b")
    assert tables.cuts() == [(1, {"a": 0, "b": 0}), (2, {"a": 1, "b": 0})]


def test_target_that_was_idle_in_a_missed_cut_does_not_join_that_again(tables):
    tables.open(1)
    tables.close()
    tables.open(2)
    tables.set("b", position=at(2))
    tables.close(idle="b")
    tables.open(2)
    tables.merge("a", 2)
    tables.close()
    listed = [(row["cut"], row["target"]) for row in tables.rig.cuts()]
    assert len(listed) == len(set(listed))
    assert tables.cuts()[-1] == (2, {"a": 1, "b": 0})


def test_idle_target_is_looked_at_ever_more_rarely_and_only_a_few_in_one_batch(tables, monkeypatch):
    monkeypatch.setattr(target_versions, "RENEWALS_AT_A_TIME", 1)
    now, looks = 0, []
    versions = TargetVersions(tables.rig.lake, timedelta(days=7), lambda: now)
    a, b = (tables.route(name).target for name in "ab")
    with armed("apply.version", lambda table: looks.append((now, table.table))):
        assert versions.of({a: "first", b: "first"}) == {a: 0, b: 0}
        tables.rig.target("b").delete()  # as maintenance would make a version
        for now in range(100, 2000, 100):
            versions.expire()
            found = versions.of({a: "first", b: "first"})
            assert found == {a: 0, b: int(now >= 700)}
        versions.of({a: "second", b: "first"})
    assert looks[2:] == [(600, "a"), (700, "b"), (1800, "a"), (1900, "b"), (1900, "a")]
