"""Idle targets are left out of a batch, and yet end where the planner would have taken them."""

import random
from dataclasses import replace
from datetime import timedelta

import pytest

from lakeflow_cdc.apply.plan.idle import IdleTargets
from lakeflow_cdc.apply.plan.planner import next_step
from lakeflow_cdc.apply.read import kept_headers
from lakeflow_cdc.apply.read.header_index import HeaderIndex, Message
from lakeflow_cdc.control.control import open_control
from lakeflow_cdc.model.log.cascades import ForeignKey
from lakeflow_cdc.model.log.position import MAJORS_PER_EPOCH, Position
from lakeflow_cdc.model.names import Route, Selection, SourceTable, TableName
from lakeflow_cdc.model.state.progress import Applied, Halt
from lakeflow_cdc.model.state.route_queries import live_targets
from lakeflow_cdc.pipeline_file import load
from lakeflow_cdc.rules.routing import rule_of
from lakeflow_cdc.topic.messages import CapturePeriod, Heartbeat
from tests.support.changes import PERIODS, SCHEMA, TIME, at, copy_of
from tests.support.headers import gap, parent_changes, rows

TABLES = ["a", "b", "child", "shard1", "shard2"]


def named(table):
    return TableName("shop", table)


def route_of(table):
    return Route(SourceTable("main", named(table)), named(table.rstrip("12")))


def copy_for(table):
    keys = (ForeignKey(named("child"), ("v",), named("parent"), ("k",), "cascade", None),) * (table == "child")
    return replace(copy_of((None, 0, 0), schema=replace(SCHEMA, foreign_keys=keys)), route=route_of(table), id=table)


class Apply:
    """Runs batches as apply does, with the real planner and control tables, beside a planner that skips no route."""

    def __init__(self, folder):
        source = {"type": "mysql", "host": "127.0.0.1", "user": "u", "include": "*"}
        rules = [{"match": "shop.shard*", "target": "shop.shard"}]
        settings = {"version": 1, "name": "shop", "sources": {"main": source}, "sink": {"path": str(folder)}}
        self.config = load(settings | {"rules": rules})
        self.control, copies = self.reader(), list(map(copy_for, TABLES))
        self.control.copies.record(begun=copies, chunks=[(copy, copy.chunks[0]) for copy in copies])
        self.expected = {copy.route: Applied(copy.id, at(0), 0) for copy in copies}
        self.control.applied.write(self.expected)
        self.idle, self.index, self.whole = IdleTargets(self.control), HeaderIndex(), HeaderIndex()
        self.position, self.says = at(0), {"timeline": "server", "periods": PERIODS, "complete_through": TIME}

    def reader(self):
        return open_control(self.config, None, rule_of)

    def group(self, *makers, to=None, lost=None, **says):
        """Adds a group to the topic. `lost` is the number of a message that never arrives."""
        self.says |= says
        after, self.position = self.position, to or Position(self.position.major, self.position.minor + 1)
        headers = [make(after=after, index=index) for index, make in enumerate(makers)]
        headers.append(Heartbeat(after=after, index=len(makers), position=self.position, **self.says))
        kept = [header for number, header in enumerate(headers) if number != lost]
        messages = [Message(offset, header) for offset, header in enumerate(kept, len(self.whole.messages))]
        for index in (self.index, self.whole):
            index.extend(messages)

    def change(self, table):
        return rows(self.position.minor, table=named(table))

    def batch(self):
        """Returns the tables that it planned."""
        self.idle.other_route_states()
        self.idle.follow({"main": self.index})
        awake = self.idle.other_route_states()
        changed = {route: _planned(state, state.applied, self.index) for route, state in awake.items()}
        self.control.applied.update(changed, self.idle.take_advances(), self.control.copies.read())
        route_states = self.idle.other_route_states()
        self.idle.add(route_states, live_targets(route_states))
        self.index = kept_headers.trimmed(self.index, [], 1000)
        for route, route_state in self.control.route_states().items():
            self.expected[route] = _planned(route_state, self.expected[route], self.whole)
        assert self.control.applied.read() == self.expected
        return {route.table.name.table for route in awake}


def _planned(route_state, applied, index):
    is_stopped = route_state.halt and not route_state.applied.halt  # by the snapshot job
    while not (applied.halt or is_stopped) and (step := next_step(route_state.copy, applied, index, 10**9, {})):
        applied = replace(step.after, held_back=None) if step.after.halt else step.after
    return applied


@pytest.fixture
def apply(tmp_path):
    apply = Apply(tmp_path)
    apply.group()
    assert apply.batch() == set(TABLES)
    return apply


def test_only_the_targets_that_a_message_bears_on_are_planned(apply):
    for make, planned in [
        (list, set()),
        (lambda: [apply.change("a"), apply.change("unknown")], {"a"}),
        (lambda: [apply.change("shard1")], {"shard1", "shard2"}),
        (lambda: [parent_changes(apply.position.minor, named("parent"))], {"child"}),
        (lambda: [gap(apply.position.minor, "unknown")], set()),
        (lambda: [gap(apply.position.minor, "b")], {"b"}),
    ]:
        apply.group(*make())
        assert apply.batch() == planned
    assert apply.reader().applied.read() == apply.expected
    assert {route.target.table for route, applied in apply.expected.items() if applied.halt} == {"b"}


def test_route_that_the_snapshot_job_halts_stays_where_it_is_and_wakes_no_other(apply):
    apply.control.copies.record(halted=[(route_of("a"), Halt("recopy", "Why."))])
    apply.group()
    assert apply.batch() == {"a"}
    assert [apply.expected[route_of(table)].position for table in "ab"] == [at(1), at(2)]


def test_new_shard_wakes_its_target(apply):
    apply.control.copies.record(begun=[replace(copy_for("shard12"), chunks=())])
    assert {route.target.table for route in apply.idle.other_route_states()} == {"shard"}


def test_table_that_another_writer_has_replaced_is_planned_from_what_it_says(apply):
    earlier = dict(apply.expected)
    apply.group(apply.change("a"))
    apply.batch()
    apply.reader().applied.write(earlier)
    apply.index, apply.expected = HeaderIndex(apply.whole.messages), earlier
    apply.group()
    assert apply.batch() == set(TABLES)


def test_route_that_capture_does_not_carry_is_halted_although_it_stood_at_the_heartbeat(apply):
    without_a = (CapturePeriod(since=at(0), selection=Selection(("*",), ("shop.a",))),)
    apply.group(to=apply.position, periods=without_a)
    apply.batch()
    apply.group()
    assert apply.batch() == {"a"}
    assert apply.expected[route_of("a")].halt


@pytest.mark.parametrize("seed", range(12))
def test_every_route_ends_where_the_planner_would_take_it(apply, seed):
    dice, planned = random.Random(seed), 0
    for number in range(12):
        for _ in range(dice.randint(1, 3)):
            here, table = apply.position, dice.choice(TABLES)
            makers = [apply.change(name) for name in TABLES if dice.random() < 0.1]
            makers += [parent_changes(here.minor, named("parent"))] * (dice.random() < 0.1)
            makers += [gap(here.minor, dice.choice([table, "parent"]))] * (dice.random() < 0.05)
            others = Selection(("*",), (f"shop.{table}",))
            events = [
                {"to": here},
                {"held_back": {"Why.": [named(table)]}},
                {"held_back": {}},
                {"periods": (*apply.says["periods"], CapturePeriod(since=here, selection=others))},
                {"to": Position(here.major + MAJORS_PER_EPOCH, here.minor)},
            ]
            endings = [{"timeline": "restored"}, {"lost": 0}, {"to": replace(here, minor=here.minor - 1)}]
            event = dice.choice(endings if number > 8 else events) if dice.random() < 0.2 else {}
            apply.group(*makers, complete_through=TIME + timedelta(seconds=number + dice.randint(-2, 2)), **event)
        planned += len(apply.batch())
    assert planned < 12 * len(TABLES)
    assert apply.reader().applied.read() == apply.expected
