"""Who may write a target: each outcome and each refusal of the decision, with no lake and no pipeline file."""

from dataclasses import replace
from datetime import timedelta

import pytest

from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.names import Route, SourceTable, TableName
from lakeflow_cdc.model.rules.masks import Mask
from lakeflow_cdc.model.rules.table_rule import TableRule, TargetSpec
from lakeflow_cdc.model.schema.table import Column, KeyPart
from lakeflow_cdc.model.state.copy import STAGING_DATABASE, RecopyHistory
from lakeflow_cdc.model.state.progress import Applied
from lakeflow_cdc.model.state.route_state import RouteState
from lakeflow_cdc.snapshot.begin.target_decision import (
    Candidate,
    Sibling,
    TargetInLake,
    decide_target,
    require_no_lost_history,
    require_no_unmasked_rename,
)
from tests.support.changes import NAME, SCHEMA, TIME, at, copy_of

MIRROR, HISTORY, HIDING = TableRule(), TableRule(mode="history"), TableRule(mask=Mask(exclude=("v",)))
OTHER_KEY = replace(SCHEMA, key=(KeyPart("v"),))
OTHER_TYPE = replace(SCHEMA, columns=(SCHEMA.columns[0], Column("v", "binary")))
YESTERDAY = TIME - timedelta(days=1)
NO_COPY = RouteState(MIRROR)


def route_of(table):
    return Route(SourceTable("main", TableName("shop", table)), NAME)


def old_copy(rule=MIRROR, table="t", schema=SCHEMA, **spec):
    finished = copy_of((None, 1, 1), schema=schema)
    return replace(
        finished, route=route_of(table), id="old", spec=TargetSpec(rule, target_created_at=YESTERDAY, **spec)
    )


def shard(table="s", **more):
    return old_copy(table=table, merged=True, target_id="shared", **more)


def live(copy):
    return RouteState(copy.rule, copy, Applied(copy.id, at(1), 0, TIME))


def staged(copy, **history):
    return RouteState(copy.rule, replace(copy, recopy_history=RecopyHistory(**history)))


def decide(state=NO_COPY, owner=None, rule=MIRROR, table="t", schema=SCHEMA, swapped=False, **facts):
    copy = replace(copy_of(schema=schema), route=route_of(table), id="new", began_at=TIME, spec=TargetSpec(rule))
    return decide_target(Candidate(copy, state, **facts), TargetInLake("/lake/t", owner, swapped), "unused")


def test_first_mirror_is_written_straight_into_its_target():
    copy = decide()
    assert copy.spec == TargetSpec(target_created_at=TIME)
    assert copy.recopy_history == RecopyHistory()
    assert copy.staging is None


@pytest.mark.parametrize(("rule", "shared"), [(HISTORY, False), (MIRROR, True)])
def test_target_that_outlives_its_copies_gets_an_id(rule, shared):
    spec = decide(rule=rule, may_be_shared=shared).spec
    assert spec == TargetSpec(rule, merged=shared, target_id="unused", target_created_at=TIME)


def test_new_copy_of_a_mirror_replaces_its_table():
    copy = decide(live(old_copy()), "old")
    assert copy.recopy_history == RecopyHistory(replaces=("old",))
    assert copy.spec.target_created_at == YESTERDAY


def test_copy_whose_target_was_removed_replaces_nothing():
    copy = decide(live(old_copy()), None, HIDING)
    assert copy.recopy_history == RecopyHistory()
    assert copy.spec.target_created_at == TIME


def test_either_owner_may_be_replaced_only_while_a_swap_may_be_under_way():
    swapping = staged(old_copy(), replaces=("older",))
    assert decide(swapping, "older").recopy_history.replaces == ("old", "older")
    assert decide(live(swapping.copy), "old").recopy_history.replaces == ("old",)


def test_history_continues_in_its_target():
    copy = decide(live(old_copy(HISTORY, target_id="kept", label="as before")), "kept", HISTORY)
    assert copy.recopy_history == RecopyHistory(continues=True)
    assert copy.spec == TargetSpec(HISTORY, target_id="kept", target_created_at=YESTERDAY, label="as before")


def test_history_continues_if_the_record_of_its_swap_was_lost():
    state = staged(old_copy(HISTORY, target_id="kept"))
    assert decide(state, "kept", HISTORY, swapped=True).recopy_history == RecopyHistory(continues=True)
    assert decide(state, "kept", HISTORY).recopy_history == RecopyHistory(replaces=("kept",))


@pytest.mark.parametrize(("owner", "created"), [("shared", True), (None, False)])
def test_shard_joins_the_target_that_a_sibling_has_or_will_have(owner, created):
    copy = decide(owner=owner, siblings=(Sibling(shard(), created),))
    assert copy.spec == TargetSpec(merged=True, target_id="shared", target_created_at=YESTERDAY)
    assert copy.recopy_history == RecopyHistory()


def test_shard_does_not_join_a_target_that_was_removed():
    assert decide(siblings=(Sibling(shard()),), may_be_shared=True).owner == "unused"


def test_shard_joins_a_sibling_that_is_converting_its_mirror():
    converting = replace(shard(), recopy_history=RecopyHistory(replaces=("mirror",)))
    copy = decide(owner="mirror", siblings=(Sibling(converting, target_was_created=False),))
    assert copy.owners == ("shared",)


def test_types_of_a_sibling_that_awaits_a_new_copy_are_not_compared():
    sibling = Sibling(shard(schema=OTHER_TYPE), awaits_recopy=True)
    assert decide(owner="shared", siblings=(sibling,)).owner == "shared"


def test_layout_of_a_sibling_that_the_source_has_lost_is_not_compared():
    assert decide(owner="shared", siblings=(Sibling(shard()),), arrangement="by day").owner == "shared"


@pytest.mark.parametrize("rule", [HIDING, TableRule(where="v > 0")])
def test_copy_that_hides_more_purges_the_earlier_versions(rule):
    copy = decide(live(old_copy()), "old", rule)
    assert copy.recopy_history.purges
    assert copy.spec.purged_at == TIME


def test_purge_stays_due_until_its_copy_is_in_the_target():
    purging = staged(old_copy(HIDING, purged_at=YESTERDAY), replaces=("older",), purges=True)
    assert decide(purging, "older", HIDING).recopy_history.purges
    later = decide(live(purging.copy), "old", HIDING)
    assert not later.recopy_history.purges
    assert later.spec.purged_at == YESTERDAY


def test_filtered_copy_is_staged_apart_from_its_target():
    assert decide(rule=TableRule(where="v > 0")).staging.database == STAGING_DATABASE


def test_name_with_a_dot_gets_a_quoted_label():
    assert decide(table="a.b").label == "main.shop.`a.b`"


def beside(sibling, owner="shared", **more):
    return {"owner": owner, "siblings": (Sibling(sibling, **more),)}


IN_HISTORY = {"state": live(old_copy(HISTORY, target_id="kept")), "owner": "kept"}
REFUSALS = [
    ("/lake/t already holds data that is not this pipeline's", {"owner": "a stranger"}),
    ("already holds data", {"state": live(old_copy()), "owner": "a stranger"}),
    ("already holds data", beside(shard(), "a stranger", target_was_created=False)),
    ("holds main.shop.s alone", beside(old_copy(table="s"), "old")),
    ("holds main.shop.s alone", beside(old_copy(HISTORY, "s", target_id="shared"))),
    ("because the keys are", beside(shard(schema=OTHER_KEY))),
    ("because no type holds v", beside(shard(schema=OTHER_TYPE))),
    ("because the modes are mirror and history", beside(shard(rule=HISTORY))),
    ("partition or cluster it differently", beside(shard(), arrangement="by day") | {"arrangement": "by hour"}),
    ("Its key is not the one", IN_HISTORY | {"rule": HISTORY, "schema": OTHER_KEY}),
    ("shows a column that its rules hide now", IN_HISTORY | {"rule": replace(HIDING, mode="history")}),
    ("the same `_cdc_source`", {"state": live(shard("t")), "owner": "shared", "shares_its_label": True}),
]


@pytest.mark.parametrize(("message", "case"), REFUSALS)
def test_refusal(message, case):
    with pytest.raises(TableError, match=message):
        decide(**case)


def test_lost_history_refuses_every_route_of_the_target_until_the_loss_is_accepted():
    state = IN_HISTORY["state"]
    require_no_lost_history([NO_COPY, state], TargetInLake("/lake/t", "kept"))
    with pytest.raises(TableError, match="/lake/t is gone"):
        require_no_lost_history([NO_COPY, state], TargetInLake("/lake/t"))
    require_no_lost_history([NO_COPY, replace(state, accepts_loss=True)], TargetInLake("/lake/t"))


def test_new_column_that_may_be_a_hidden_one_is_refused_until_a_rule_names_it():
    state = live(old_copy(HIDING))
    renamed = copy_of(schema=replace(SCHEMA, columns=(SCHEMA.columns[0], Column("w", "int"))))
    with pytest.raises(TableError, match="the new w may hold the same values"):
        require_no_unmasked_rename(state, renamed)
    require_no_unmasked_rename(replace(state, rule=TableRule(mask=Mask(exclude=("v", "w")))), renamed)
