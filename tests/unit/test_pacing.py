"""When each table commits, from the real pacer and planner and a clock that the test moves."""

import random
from dataclasses import replace
from datetime import timedelta
from itertools import pairwise

import pytest

from lakeflow_cdc.apply.plan import pacing
from lakeflow_cdc.apply.plan.foreign_keys import spans_of
from lakeflow_cdc.apply.plan.pacing import Pacer, longest_wait
from lakeflow_cdc.apply.plan.planner import next_step
from lakeflow_cdc.apply.read.header_index import HeaderIndex, Message
from lakeflow_cdc.control.hurry import HurryRequests
from lakeflow_cdc.model.errors import ConfigError
from lakeflow_cdc.model.log.cascades import ForeignKey
from lakeflow_cdc.model.names import SourceTable, TableName
from lakeflow_cdc.model.rules.table_rule import TableRule
from lakeflow_cdc.model.state.progress import Applied
from lakeflow_cdc.model.state.route_state import RouteState
from lakeflow_cdc.pipeline_file import load
from lakeflow_cdc.rules.routing import routes_of
from lakeflow_cdc.storage.folder import Folder
from tests.support.changes import SCHEMA, TIME, at, copy_of
from tests.support.headers import beat, parent_changes, rows


def named(table):
    return TableName("shop", table)


def config_of(folder, freshness="auto", rules=()):
    source = {"type": "mysql", "host": "127.0.0.1", "user": "u", "include": "*"}
    settings = {"version": 1, "name": "shop", "sources": {"main": source}, "sink": {"path": str(folder)}}
    return load(settings | {"apply": {"freshness": freshness}, "rules": list(rules)})


class Apply:
    """Live tables, and a source whose position is the time in seconds."""

    def __init__(self, folder, tables, freshness="auto", rules=(), keys=None):
        config, self.now, self.index = config_of(folder, freshness, rules), 0, HeaderIndex()
        self.hurry = HurryRequests(Folder.of(config, str(folder)))
        self.pacer, self.route_states = Pacer(config, self.hurry, lambda: self.now), {}
        self.commits, self.slow, self.sent_to = {table: [] for table in tables}, set(), 0
        for table in tables:
            [route] = routes_of(config, SourceTable("main", named(table)))
            schema = replace(SCHEMA, foreign_keys=(keys or {}).get(table, ()))
            copy = replace(copy_of((None, 0, 0), schema=schema), route=route, id=table)
            self.route_states[route] = RouteState(TableRule(), copy, Applied(table, at(0), 0, TIME))

    def batch(self, *changed, seconds=1, more=(), **options):
        """Some seconds later, a group with a change to each of those tables."""
        self.now += seconds
        makers = [*(rows(self.sent_to, table=named(table)) for table in changed), *more, beat(self.now)]
        first = len(self.index.messages)
        self.index.extend(Message(first + n, make(after=at(self.sent_to), index=n)) for n, make in enumerate(makers))
        self.sent_to = self.now
        self.tick(**options)

    def tick(self, **options):
        limits = self.pacer.open(self.route_states, {"main": self.index}, **options)
        while self.round(limits):
            pass

    def round(self, limits):
        spans, has_moved = spans_of((known.copy, known.applied) for known in self.route_states.values()), False
        for route, known in self.route_states.items():
            step = next_step(known.copy, known.applied, self.index, 10**9, spans, limits.get(route))
            if step and known.copy.id not in self.slow:
                assert not step.after.halt
                self.route_states[route], has_moved = replace(known, applied=step.after), True
                self.commits[known.copy.id] += [self.now] * bool(step.merge)
        return has_moved

    def position(self, table):
        return next(known.applied.position.minor for known in self.route_states.values() if known.copy.id == table)


def test_a_few_busy_tables_commit_in_every_batch(tmp_path):
    apply = Apply(tmp_path, "abcde")
    for _ in range(100):
        apply.batch(*"abcde")
        assert apply.pacer.seconds_left is None
    assert apply.commits["c"] == list(range(1, 101))


def test_bursts_over_many_tables_are_not_delayed(tmp_path):
    apply = Apply(tmp_path, tables := [f"t{n}" for n in range(200)])
    for _ in range(3):
        apply.batch(*tables[:150])
        apply.batch(*tables[150:])
    assert (apply.commits["t0"], apply.commits["t199"]) == ([1, 3, 5], [2, 4, 6])


def test_many_busy_tables_keep_to_the_budget_and_land_together(tmp_path, monkeypatch):
    """A twentieth of 1,000 tables that each change every 10 s, with a twentieth of the budget."""
    monkeypatch.setattr(pacing, "COMMITS_PER_SECOND", pacing.COMMITS_PER_SECOND / 20)
    monkeypatch.setattr(pacing, "BURST_COMMITS", pacing.BURST_COMMITS / 20)
    apply = Apply(tmp_path, tables := [f"t{n}" for n in range(50)])
    for second in range(200):
        apply.batch(*tables[second % 10 :: 10])
    [times] = {tuple(time for time in apply.commits[table] if time > 100) for table in tables}
    assert len(times) == 4
    assert {later - earlier for earlier, later in pairwise(times)} == {25}
    assert longest_wait("auto", 50) == timedelta(seconds=25)


def test_first_change_lands_at_once_and_the_next_when_due_without_another_message(tmp_path):
    apply = Apply(tmp_path, ["t", "idle"], "10s")
    apply.batch("t")
    apply.batch("t", seconds=2)
    assert (apply.commits["t"], apply.position("t"), apply.position("idle")) == ([1], 1, 3)
    while apply.pacer.seconds_left is not None:
        apply.now += apply.pacer.seconds_left
        apply.tick()
    apply.batch("t", seconds=60)
    assert apply.commits == {"t": [1, 11, 71], "idle": []}


@pytest.mark.parametrize("seed", range(3))
def test_no_change_waits_too_long_and_a_release_brings_all_fresher_tables_to_its_position(tmp_path, seed):
    seconds, dice = {"a": 0, "b": 7, "c": 7, "d": 30}, random.Random(seed)
    apply = Apply(tmp_path, "abcd", rules=[{"match": f"*.{t}", "freshness": f"{s}s"} for t, s in seconds.items()])
    for _ in range(200):
        apply.batch(*(table for table in "abcd" if dice.random() < 0.4))
        for table, most in seconds.items():
            assert apply.now - apply.position(table) <= most
            if apply.commits[table][-1:] == [apply.now]:
                assert {apply.position(other) for other in seconds if seconds[other] <= most} == {apply.now}
    assert min(later - earlier for earlier, later in pairwise(apply.commits["d"])) == 30
    assert len(apply.commits["b"]) <= 200 // 7 + 200 // 30 + 1 < len(apply.commits["a"])


def test_slow_table_goes_to_where_the_others_were_released_and_no_further(tmp_path):
    apply = Apply(tmp_path, "ab", "1m")
    apply.slow = {"b"}
    apply.batch("a", "b")
    apply.slow = set()
    apply.batch("a", "b")
    assert (apply.position("a"), apply.position("b"), apply.commits["b"]) == (1, 1, [2])


def test_backlog_of_a_slow_table_hurries_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr(pacing, "MAX_PENDING_MESSAGES", 5)
    apply = Apply(tmp_path, "ab", "1m")
    apply.slow = {"b"}
    apply.batch("a", "b", "b", "b", "b", "b")
    apply.batch("a")
    assert apply.commits["a"] == [1]


def test_shards_of_a_target_share_the_freshness_of_the_freshest(tmp_path):
    rules = [{"match": "shop.*", "target": "all.shards"}, {"match": "shop.a", "freshness": "3s"}]
    apply = Apply(tmp_path, "ab", "1m", rules)
    for _ in range(7):
        apply.batch("b")
    assert apply.commits["b"] == [1, 4, 7]


def test_cascade_to_a_fresher_table_takes_the_middle_table_along(tmp_path):
    above = ForeignKey(named("middle"), ("v",), named("top"), ("k",), "cascade", None)
    below = ForeignKey(named("leaf"), ("v",), named("middle"), ("k",), "cascade", None)
    rules = [{"match": "shop.leaf", "freshness": "0s"}]
    apply = Apply(tmp_path, ["leaf", "middle"], "1m", rules, {"middle": (above,), "leaf": (below, above)})
    apply.batch("middle")
    apply.batch("middle", "leaf")
    apply.batch(more=[parent_changes(2, named("top"))])
    assert apply.commits == {"middle": [1, 3], "leaf": [2, 3]}


@pytest.mark.parametrize("why", ["once", "asked", "messages", "not live"])
def test_nothing_is_delayed(tmp_path, monkeypatch, why):
    apply = Apply(tmp_path, "t", "1h")
    apply.batch("t")
    apply.batch("t")
    if why == "asked":
        apply.hurry.ask()
    elif why == "messages":
        monkeypatch.setattr(pacing, "MAX_PENDING_MESSAGES", 3)
    elif why == "not live":
        [(route, known)] = apply.route_states.items()
        apply.route_states[route] = replace(known, applied=replace(known.applied, complete_through=None))
    apply.batch("t", release_all=why == "once")
    apply.batch("t")
    assert apply.commits["t"] == [1, 3]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (30, "no freshness"),
        ("soon", "no freshness"),
        (True, "no freshness"),
        ("-1s", "no freshness"),
        ("2h", "0s and 1h"),
    ],
)
def test_freshness_that_is_refused(tmp_path, value, message):
    with pytest.raises(ConfigError, match=message):
        config_of(tmp_path, value)
    with pytest.raises(ConfigError, match=message):
        config_of(tmp_path, rules=[{"match": "*", "freshness": value}])


def test_auto_is_spelled_in_any_case(tmp_path):
    assert config_of(tmp_path, "AUTO").apply.freshness == "auto"
