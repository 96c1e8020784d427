"""Which edits rewrite a target's rows, which are refused, and what is left to do after a crash."""

from dataclasses import replace

import pytest

from lakeflow_cdc.apply.merge.rehide import newly_hidden
from lakeflow_cdc.apply.plan.rewrites import with_rewrites
from lakeflow_cdc.apply.steps import Merge, MessageRefs, Step, Swap
from lakeflow_cdc.model.names import Route, SourceTable, TableName
from lakeflow_cdc.model.rules.masks import Mask
from lakeflow_cdc.model.rules.table_rule import TableRule, TargetSpec
from lakeflow_cdc.model.schema.table import Column
from lakeflow_cdc.model.state.copy import RecopyHistory
from lakeflow_cdc.model.state.progress import Applied, Halt
from lakeflow_cdc.model.state.recopy_policy import is_rewritable
from lakeflow_cdc.model.state.rewrite_policy import CANNOT_REWRITE, before_rewrite, left_to_do, with_rewrite
from lakeflow_cdc.model.state.route_state import RouteState
from tests.support.changes import SCHEMA, TIME, at, copy_of

HASHING, EXCLUDING = Mask(exclude=("w",), hash=("v",), key_id="k"), Mask(exclude=("v", "w"))
HISTORY = TableRule(mode="history", mask=Mask(exclude=("w",)), derive=(("of_v", "v + 1"), ("one", "1")))
COPY = replace(
    copy_of((None, 1, 1), schema=replace(SCHEMA, columns=(*SCHEMA.columns, Column("w", "int")))),
    spec=TargetSpec(HISTORY, (Column("of_v", "int"), Column("one", "int")), target_id="home"),
)
APPLIED = Applied(COPY.id, at(2), 0, TIME)


def edited(copy=COPY, applied=APPLIED, **edits):
    return RouteState(replace(copy.rule, **edits), copy, applied)


def begun(mask, copy=COPY, rewrite_id="first"):
    spec = replace(copy.spec, rule=replace(copy.rule, mask=mask))
    return with_rewrite(copy, spec, bool(copy.spec.rewrites), rewrite_id, TIME)


@pytest.mark.parametrize(
    "edits",
    [{"mask": HASHING}, {"mask": EXCLUDING, "derive": ()}, {"history_from": "beginning"}],
    ids=["hash", "exclude", "history_from"],
)
def test_edit_is_a_rewrite_that_needs_no_approval(edits):
    state = edited(**edits)
    assert (is_rewritable(state.recopy_case()), state.is_active, state.current.name) == (True, False, "recopying")


@pytest.mark.parametrize(
    ("state", "reason"),
    [
        (edited(mask=Mask(hash=("v", "w"))), "Only a new copy can show more of w"),
        (edited(mask=HASHING, where="TRUE"), "The edit to `where` needs a new copy"),
        (edited(mask=HASHING, mode="append"), "do not follow them"),
        (edited(COPY.with_rule(replace(HISTORY, where="v > 1")), mask=HASHING), "Its `where` may use v"),
        (edited(replace(COPY, recopy_history=RecopyHistory(continues=True)), None, mask=HASHING), "being copied again"),
        (edited(begun(HASHING), mask=replace(HASHING, key_id="other")), "The edit to `hash_key`"),
        (edited(COPY.with_rule(TableRule()), history_from="beginning"), "is for `mode: history`"),
    ],
)
def test_edit_that_no_rewrite_carries_out_stops_the_table(state, reason):
    assert (is_rewritable(state.recopy_case()), state.current.kind) == (False, "rules_conflict")
    assert reason in state.current.reason


def test_edit_to_derive_is_left_to_a_new_copy_that_is_due_and_hiding_more_is_not():
    mirror = COPY.with_rule(replace(HISTORY, mode="mirror", rejects_bad_rows=True))
    mended = edited(replace(mirror, spec=replace(mirror.spec, target_id=None)), derive=(("of_v", "renamed + 1"),))
    assert is_rewritable(mended.recopy_case())
    for facts in ({"asked": True}, {"halt": Halt("recopy", "DDL.")}):
        state = replace(mended, **facts)
        assert (is_rewritable(state.recopy_case()), state.needs_copy) == (False, True)
        assert is_rewritable(replace(edited(mask=HASHING), **facts).recopy_case())


def test_history_from_does_not_void_a_copy_in_staging():
    assert edited(applied=None, history_from="beginning").is_active


def test_edit_can_be_taken_back_only_until_its_rewrite_is_done():
    copy = begun(HASHING)
    assert is_rewritable(edited(copy, mask=HISTORY.mask).recopy_case())
    done = edited(copy, replace(APPLIED, rewritten="first"), mask=HISTORY.mask)
    assert done.current.kind == "needs_approval"


def test_rewrite_that_the_target_shows_as_done_is_not_done_again():
    copy = begun(EXCLUDING, begun(HASHING), "second")
    assert left_to_do(copy, APPLIED) == (HISTORY.mask, {"of_v"})
    assert left_to_do(copy, replace(APPLIED, mask=HISTORY.mask), {"first"}) == (HASHING, {"of_v"})
    assert left_to_do(copy, APPLIED, {"first", "second"}) == (EXCLUDING, set())


def test_step_that_was_cut_short_is_finished_first_under_the_earlier_mask_and_a_swap_waits():
    copy, cut_short = begun(HASHING), replace(APPLIED, merging_to=at(3))
    earlier = before_rewrite(copy, cut_short)
    assert (earlier.rule.mask, [column.name for column in earlier.spec.derived]) == (HISTORY.mask, ["one"])
    shard = replace(COPY, route=Route(SourceTable("main", TableName("shop", "other")), COPY.route.target))
    planned = [Step(earlier, APPLIED, APPLIED, Merge(MessageRefs((), 0), {})), Step(shard, APPLIED, APPLIED, Swap())]

    def kinds(applied, **facts):
        states = {copy.route: RouteState(copy.rule, copy, applied, **facts)}
        return [step.kind for step in with_rewrites(planned, states, states, ())]

    assert [kinds(cut_short), kinds(APPLIED)] == [["merge"], ["rewrite"]]
    assert kinds(cut_short, halt=Halt("recopy", "A gap.")) == ["rewrite"]
    assert kinds(APPLIED, halt=Halt("stop", CANNOT_REWRITE)) == []
    assert kinds(replace(APPLIED, rewritten="first")) == ["merge", "swap"]


def test_dropped_and_text_columns_are_hidden_with_their_column():
    names = [
        "v",
        "_cdc_text_v",
        "_cdc_dropped_v",
        "_cdc_dropped_v_2",
        "_cdc_dropped__cdc_text_v",
        "_cdc_dropped_w_2",
        "x",
    ]
    assert newly_hidden(names, [Mask()], [HASHING]) == dict(
        zip(names, ["hash", "exclude", "hash", "hash", "exclude"], strict=False)
    )
